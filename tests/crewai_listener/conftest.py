import socket

import pytest
from crew_support import Tools
from support import client

from kyvvu_crewai import KyvvuCrewAIListener


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    """A provider's client that ignores the scripted address fails, and reaches nobody."""
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise socket.gaierror(f"{host} is not the scripted server")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)


@pytest.fixture
def govern():
    """Builds listeners, whose records are in `listener.records`, and closes them afterwards."""
    built = []

    def build(*policies, cls=KyvvuCrewAIListener, kv=None, settings=(), **options):
        kv = kv or client(*policies, **{"log_payloads": "full", **dict(settings)})
        built.append(listener := cls(kv, **options))
        listener.records = kv.records
        listener.names = lambda: [each["step_name"] for each in kv.records]
        listener.named = lambda name: [each for each in kv.records if each["step_name"] == name]
        listener.kinds = lambda kind: [each for each in kv.records if each["kind"] == kind]
        return listener

    yield build
    for listener in built:
        listener.close()
    assert [listener.kyvvu.active_task_ids for listener in built] == [[]] * len(built)


@pytest.fixture
def tools():
    return Tools()


@pytest.fixture
def other_hook():
    """Registers a hook of the user's own."""
    from crewai.hooks import register_hook, unregister_hook

    registered = []
    yield lambda *pair: (registered.append(pair), register_hook(*pair))
    for pair in registered:
        unregister_hook(*pair)
