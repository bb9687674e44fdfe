"""A child must not inherit an SQLite connection, whatever the other threads are doing."""

import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from kyvvu_core.journal import Locations
from kyvvu_core.process import forks

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
# Long enough for a thread that nothing holds back to get ahead.
HEAD_START = 0.3


def opened():
    database = Locations.read(["journal.db"]).database(create=True)
    database.rows("SELECT 1")
    return database


def a_child_inherits_the_journal():
    if not (child := os.fork()):
        files = {each.resolve() for each in Path("/proc/self/fd").iterdir()}
        os._exit(Path("journal.db").resolve() in files)
    return os.waitpid(child, 0)[1] != 0


def test_a_journal_that_is_opened_while_a_fork_waits():
    databases = []
    opener = threading.Thread(target=lambda: databases.append(opened()))

    class Busy:
        def before_fork(self):
            if not opener.ident:
                opener.start()
                opener.join(HEAD_START)

        def resume(self): ...

    forks.pause(_busy := Busy())
    assert not a_child_inherits_the_journal()
    opener.join()
    assert databases[0].rows("SELECT count(*) FROM kyvvu_tasks") == [(0,)]


def test_a_dropped_journal_that_is_still_being_closed():
    databases, closing, forked = [opened()], threading.Event(), threading.Event()
    slow = SimpleNamespace(close=lambda: (closing.set(), forked.wait(HEAD_START)))
    databases[0]._handles.open.append(slow)
    threading.Thread(target=databases.clear).start()
    assert closing.wait(60)
    assert not a_child_inherits_the_journal()
    forked.set()
