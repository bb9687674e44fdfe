"""A throwaway PostgreSQL server on loopback."""

import glob
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import psycopg

_FOUND = [shutil.which("initdb"), *sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))]
BINARIES = next((Path(each).resolve().parent for each in _FOUND if each), None)
# PostgreSQL refuses to run as root.
_USER = "postgres" if hasattr(os, "geteuid") and os.geteuid() == 0 else None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, folder, options):
        self.folder, self.port, self._names = folder, free_port(), itertools.count()
        self._options = f"-p {self.port} -k {folder} -h 127.0.0.1 {options}"
        if _USER:
            shutil.chown(folder, _USER)
        self._run("initdb", "-D", "data", "-U", "kyvvu", "-A", "trust", "-E", "UTF8", "--no-sync")

    def _run(self, program, *arguments):
        command = [BINARIES / program, *arguments]
        subprocess.run(command, cwd=self.folder, user=_USER, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        self._run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", self._options)

    def stop(self):
        """As in a crash: nothing is shut down cleanly."""
        self._run("pg_ctl", "stop", "-D", "data", "-m", "immediate")

    def execute(self, sql):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(sql)

    def url(self, database="postgres"):
        return f"postgresql://kyvvu:pa55word@127.0.0.1:{self.port}/{database}"

    def new_database(self, **settings):
        """A schema of its own, which is far quicker to make than a database."""
        name = f"journal_{next(self._names)}"
        self.execute(f"CREATE SCHEMA {name}")
        options = " ".join(f"-c{key}={value}" for key, value in settings.items())
        return f"{self.url()}?options={quote(f'-csearch_path={name} {options}'.strip())}"


@contextmanager
def running(options="-c fsync=off -c max_connections=500"):
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder, options)
        server.start()
        try:
            yield server
        finally:
            server.stop()
