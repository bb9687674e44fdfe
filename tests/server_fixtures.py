"""The servers that the tests in `server/` and `remote/` share."""

import itertools

import pytest
import yaml
from server_support import serving
from support import EXEC_NEEDS_GATE, policy

POLICIES = [
    EXEC_NEEDS_GATE,
    policy(
        "step_requires_dedicated_predecessor",
        "Each payment needs its own approval",
        required_kind="step.gate",
        target_kinds=["step.resource"],
        target_verb="POST",
    ),
    policy("execution_max_steps", "three model calls", kind="step.model", max_steps=3),
    policy(
        "usage_budget", "token budget", kind="step.model", property_path="usage.tokens", budget=100
    ),
    policy(
        "tainted_path_block",
        "no deleting after a secret",
        taint_kind="step.credential",
        target_kinds=["step.resource"],
        target_verb="DELETE",
    ),
    policy(
        "step_name_in_allowlist",
        "declared memory tools",
        "medium",
        agent_field="declared_tools",
        target_kinds=["step.self"],
    ),
    policy(
        "step_forbidden_for_classification",
        "high risk runs nothing unknown",
        forbidden_kind="step.unknown",
        agent_risk_classifications=["high"],
    ),
    policy("field_matches_regex", "no bad boundary", field="step_name", pattern="^[^!]"),
    policy(
        "argument_provenance",
        "Write only to known people",
        sinks={"send_email": {"args": {"to": "email"}}},
        sources={"contacts": {"email": "email"}},
    ),
    policy("field_not_empty", "has a name", point="agent_registration", field="name"),
]
_numbers = itertools.count()


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    path = tmp_path_factory.mktemp("manifest") / "fleet.yaml"
    path.write_text(yaml.safe_dump({"name": "fleet", "policies": POLICIES}))
    return path


@pytest.fixture(scope="session")
def sqlite_server(manifest, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server") / "journal.db", "-m", manifest) as server:
        yield server


@pytest.fixture(scope="session")
def postgres_pair(manifest, postgres):
    """Two server processes on one database."""
    store = postgres.new_database()
    with serving(store, "-m", manifest) as one, serving(store, "-m", manifest) as two:
        yield one, two


@pytest.fixture(params=["sqlite", "postgresql"])
def server(request):
    """Shared by the tests, each of which has agents of its own."""
    if request.param == "sqlite":
        return request.getfixturevalue("sqlite_server")
    return request.getfixturevalue("postgres_pair")[0]


@pytest.fixture
def name():
    return f"bot-{next(_numbers)}"


@pytest.fixture
def bot(server, name):
    return server.caller(name)
