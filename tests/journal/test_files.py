"""SQLite and file sinks, among other programs that touch their files."""

import errno
import fcntl
import json
import os
import shutil
import sqlite3
import stat
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from journal_support import exported
from support import EXEC_NEEDS_GATE, client

from kyvvu_core import JournalError, KyvvuConfigError
from kyvvu_core.journal import disk, sqlite, sqlite_files

WRITTEN = {"journal.db": "journal.db-wal", "log.jsonl": "log.jsonl"}


def started(location="journal.db"):
    kv = client(EXEC_NEEDS_GATE, log_location=location)
    kv.start_task()
    a_moment_later()
    return kv


def a_moment_later():
    disk._syncer._sync()
    time.sleep(sqlite_files.WriteAheadLog.check_seconds)


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout


@pytest.mark.parametrize("location", WRITTEN)
def test_a_write_is_soon_synced_by_another_thread(location, monkeypatch):
    kv, synced, threads = started(location), threading.Event(), set()
    written = os.stat(WRITTEN[location])

    def fsync(descriptor):
        if os.path.samestat(os.fstat(descriptor), written):
            threads.add(threading.current_thread())
            synced.set()

    monkeypatch.setattr(os, "fsync", fsync)
    for _ in range(2):
        synced.clear()
        kv.add_step("step.model")
        assert synced.wait(60)
    assert threading.current_thread() not in threads


def test_what_is_written_before_or_during_exit_is_synced():
    printed = python("""if True:
        import atexit, os
        atexit.register(lambda: kv.end_task("t"))
        from kyvvu_core import Kyvvu
        from kyvvu_core.journal import disk
        disk.SYNC_SECONDS = 1000
        os.fsync = lambda descriptor: print(len(open("log.jsonl").readlines()))
        kv = Kyvvu(agent_id="a", log_location="log.jsonl")
        kv.start_task("t")""")
    assert printed.split() == [b"1", b"2"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_syncs_its_own_writes():
    kv, synced = started("log.jsonl"), threading.Event()
    kv.add_step("step.model")
    if not (child := os.fork()):
        try:
            os.fsync = lambda descriptor: synced.set()
            kv.add_step("step.model")
            synced.wait(60)
        finally:
            os._exit(not synced.is_set())
    assert os.waitpid(child, 0)[1] == 0


def test_a_failed_sync_stops_the_next_step(mocker):
    kv = started()
    mocker.patch("os.fsync", side_effect=OSError(5, "Input/output error"))
    kv.add_step("step.model", output={"status": "success"})
    a_moment_later()
    with pytest.raises(JournalError, match="Input/output error"):
        kv.add_step("step.model")


@pytest.mark.parametrize("name", ["journal.db", "journal.db-wal"])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_no_step_is_recorded_in_a_file_that_is_gone(name, is_replaced):
    kv, ran = started(), []
    os.rename(name, "moved")
    if is_replaced:
        shutil.copy("moved", name)
    for _ in range(2):
        with pytest.raises(JournalError, match="deleted or replaced"):
            kv.step("step.model")(ran.append)(1)
    assert not ran


def test_a_busy_sink_follows_the_rotation_of_its_file(monkeypatch):
    monkeypatch.setattr(disk.OpenFile, "check_seconds", 0)
    kv = started("log.jsonl")
    kv.add_step("step.model", output={"status": "success"})
    os.rename("log.jsonl", "log.1")
    kv.end_task()
    assert json.loads(Path("log.jsonl").read_text())["kind"] == "task.end"


def test_a_task_that_a_finaliser_ends_during_a_write_gets_its_line_once():
    kv = started("log.jsonl")
    first, ending = kv.current_task_id, [kv.start_task("other")]
    [sink] = kv.agent.journal.sinks

    def interrupted(line, write=sink.write):
        while ending:
            kv.end_task(ending.pop())
        return write(line)

    sink.write = interrupted
    kv.end_task(first)
    lines = Path("log.jsonl").read_text().splitlines()
    assert [json.loads(line)["task_id"] for line in lines] == [first, "other", first, "other"]


COUNT = """if True:
    import sqlite3
    connection = sqlite3.connect("journal.db")
    print(*connection.execute("SELECT count(*) FROM kyvvu_records").fetchone())
    connection.close()"""


@pytest.fixture(params=["this system", "macOS, played by Linux"])
def system(request, monkeypatch):
    def as_macos(file, command, lock, real=fcntl.fcntl):
        assert command == 90  # F_OFD_SETLK and `struct flock`, as in its sys/fcntl.h.
        start, length, pid, sort, whence = struct.unpack("qqihh", lock)
        real(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi", sort, whence, start, length, pid))

    if request.param != "this system":
        if sys.platform != "linux":
            pytest.skip("this is not Linux")
        monkeypatch.setattr(sqlite_files, "sys", SimpleNamespace(platform="darwin"))
        monkeypatch.setattr(fcntl, "fcntl", as_macos)


@pytest.mark.parametrize("while_it_opens", [False, True])
def test_reading_the_file_in_the_agents_process_loses_no_record(
    while_it_opens, system, monkeypatch
):
    def prepare(*arguments, prepare=sqlite.SQLite._prepare):
        mode = prepare(*arguments)
        Path("journal.db").read_bytes()
        python(COUNT)
        return mode

    if while_it_opens:
        python("import kyvvu_core; kyvvu_core.Kyvvu(log_location='journal.db')")
        monkeypatch.setattr(sqlite.SQLite, "_prepare", prepare)
    kv = started()
    Path("journal.db").read_bytes()
    assert int(python(COUNT)) == 1
    kv.end_task()
    assert int(python(COUNT)) == 2


def test_with_only_sqlites_locks_a_client_that_leaves_loses_no_record_of_another(mocker):
    mocker.patch("fcntl.fcntl", side_effect=OSError(errno.EINVAL, "Invalid argument"))
    mocker.patch.object(sqlite_files, "_never_closed", [])
    leaving, staying, later = started(), started(), started()
    for each in (leaving, later):
        each.agent.journal.store.database._handles.close()
    assert len(exported("journal.db")) == int(python(COUNT)) == 3
    staying.end_task()
    assert int(python(COUNT)) == 4


@pytest.mark.parametrize("another_empties_it", [False, True])
def test_the_log_shrinks_again_after_a_long_reader(another_empties_it, monkeypatch):
    monkeypatch.setattr(sqlite_files, "WAL_BYTES", limit := 200_000)
    kv = started()

    def size_after(steps):
        for _ in range(steps):
            kv.add_step("step.model")
            disk._unsynced.clear()
        return os.path.getsize("journal.db-wal")

    with closing(sqlite3.connect("journal.db", isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM kyvvu_records").fetchall()
        assert size_after(200) > 4 * limit
        if another_empties_it:
            reader.execute("COMMIT")
            reader.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert size_after(150) < 1.2 * limit
    assert len(exported("journal.db")) == 351


def test_a_held_lock_fails_each_thread_and_is_then_forgotten(monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_SECONDS", 0.1)
    kv = started()
    with closing(sqlite3.connect("journal.db")) as holder, ThreadPoolExecutor() as pool:
        holder.execute("BEGIN IMMEDIATE")
        for waiting in [pool.submit(kv.start_task) for _ in range(3)]:
            with pytest.raises(JournalError, match="locked"):
                waiting.result()
    kv.end_task()


def test_a_task_that_a_finaliser_ends_spoils_no_transaction():
    kv = started()
    other = kv.start_task()

    def interrupted(execute):
        execute("UPDATE kyvvu_tasks SET open_key = 'k' WHERE number = 1", ())
        kv.end_task(other)

    (database := kv.agent.journal.store.database).run(interrupted, atomic=True)
    found = database.rows("SELECT open_key, ended_by FROM kyvvu_tasks ORDER BY number")
    assert found == [("k", None), (None, "task.end")]


def test_a_restored_backup_goes_back_to_wal():
    started().agent.journal.store.database.rows("VACUUM INTO 'backup.db'")
    assert len(exported("backup.db")) == 1
    assert started("backup.db").agent.journal.store.database.rows("PRAGMA journal_mode") == [
        ("wal",)
    ]


def test_a_journal_behind_a_link_is_private_too():
    os.symlink("target.db", "journal.db")
    started()
    assert stat.S_IMODE(os.stat("target.db").st_mode) == 0o600


def test_a_network_file_system_is_refused(monkeypatch):
    here = Path.cwd()
    Path("mounts").write_text(
        f"a / ext4 rw 0 0\nb {here}/my\\040home nfs4 rw 0 0\nc {here}/my\\040home/x xfs rw 0 0\n"
    )
    monkeypatch.setattr(sqlite_files, "_MOUNTS", here / "mounts")
    with pytest.raises(KyvvuConfigError, match=r"network file system \(nfs4\)"):
        started("my home/a/journal.db")
    started("my home/x/journal.db")
