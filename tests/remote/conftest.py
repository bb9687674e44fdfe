import pytest
from server_fixtures import *  # noqa: F403

from kyvvu_core import Kyvvu


@pytest.fixture
def connect():
    """Makes clients of a server, whose threads end with the test."""
    clients = []

    def connected(server, name, key=None, **settings):
        clients.append(Kyvvu(server.url, key or server.key(name), name, name, **settings))
        return clients[-1]

    yield connected
    for each in clients:
        each._link._stop()
