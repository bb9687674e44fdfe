import os
import tempfile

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
    OTEL_SDK_DISABLED="true",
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
