import gc
import os
import sys
import tempfile

import postgres_server
import pytest
from hypothesis import HealthCheck, settings

# Read when the frameworks are imported, which is before any fixture runs.
os.environ.update(
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_STORAGE_DIR=(_storage := tempfile.TemporaryDirectory()).name,
    CREWAI_TESTING="true",
    CREWAI_TRACING_ENABLED="false",
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OTEL_SDK_DISABLED="true",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_home_and_folder(tmp_path, monkeypatch):
    """No test sees the developer's settings, or writes outside its own folder."""
    for name in [name for name in os.environ if name.startswith("KV_") or name == "COLUMNS"]:
        monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def postgres():
    """A real server of the tests' own. In CI it must be there."""
    if not postgres_server.BINARIES:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "PostgreSQL's initdb is not installed"
        )
    with postgres_server.running() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    """The `log_location` of an empty journal, of each sort in turn."""
    if request.param == "sqlite":
        return str(tmp_path / "journal.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture(autouse=True)
def _no_listener_outlives_its_test():
    """An open one governs every crew in the process."""
    yield
    for listener in list(getattr(sys.modules.get("kyvvu_crewai.kickoff"), "listeners", ())):
        listener.close()


def pytest_collection_modifyitems(items):
    """CrewAI warns itself of its own deprecations, thousands of times."""
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("ignore::DeprecationWarning:crewai"))


@pytest.fixture
def small_heap():
    """One collection over all that the frameworks have loaded can use up a search's time limit."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(params=["none", "sqlite", "postgresql"])
def anywhere(request, tmp_path):
    """The same as `store`, and a journal in memory too."""
    if request.param == "postgresql":
        return request.getfixturevalue("postgres").new_database()
    return "none" if request.param == "none" else str(tmp_path / "journal.db")
