"""PostgreSQL: workers on many machines."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from kyvvu_core.errors import KyvvuConfigError
from kyvvu_core.journal.database import Database, Execute, ResultT

MAX_CONNECTIONS = 8
_SCHEMA_LOCK = int.from_bytes(b"kyvvu", "big")
# So that a server that has gone silent fails a step instead of hanging it. The URL's own win.
_DEFAULTS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "15000",
    "keepalives_idle": "15",
    "application_name": "kyvvu",
}
_HAS_SCHEMA = """SELECT 1 FROM pg_tables
    WHERE tablename = 'kyvvu_schema' AND schemaname = ANY (current_schemas(false))"""


class PostgreSQL(Database):
    is_remote = True
    types = {"serial": "BIGINT GENERATED ALWAYS AS IDENTITY", "bytes": "BYTEA", "clustered": ""}
    errors = (psycopg.Error,)

    def __init__(self, url: str, create: bool) -> None:
        try:
            self._options: dict[str, Any] = {**_DEFAULTS, **conninfo_to_dict(url)}
        except psycopg.Error:
            raise KyvvuConfigError("log_location is not a valid postgresql:// URL") from None
        host, port = self._options.get("host", ""), self._options.get("port", "")
        if "@" in host + port + self._options.get("dbname", ""):
            # Part of the password was taken for the address, and errors would show it.
            raise KyvvuConfigError("log_location: percent-encode the '@' or '/' in its password")
        self._idle: list[psycopg.Connection[Any]] = []
        self._slots = threading.BoundedSemaphore(MAX_CONNECTIONS)
        weakref.finalize(self, _close, self._idle)
        place = f"{host}{f':{port}' if port else ''}/{self._options.get('dbname', '')}"
        super().__init__(f"postgresql://{place}", create)

    def attempt(self, work: Callable[[Execute], ResultT], atomic: bool) -> ResultT:
        with self._slots:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._connect()
            try:
                with connection.transaction() if atomic else nullcontext():
                    return work(_executor(connection))
            finally:
                if connection.closed:
                    # The others most likely went with it.
                    _close(self._idle)
                elif connection.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE:
                    self._idle.append(connection)
                else:
                    connection.close()

    def may_pass(self, error: Exception) -> bool:
        state = getattr(error, "sqlstate", None) or "08"
        # A lost connection, a rolled-back transaction, or a server that is restarting.
        return isinstance(error, psycopg.OperationalError) and state.startswith(("08", "40", "57P"))

    def _connect(self) -> psycopg.Connection[Any]:
        connection = psycopg.connect(autocommit=True, **self._options)
        execute = _executor(connection)
        try:
            execute("SET lock_timeout = '10s'", ())
            with connection.transaction():
                if not execute(_HAS_SCHEMA, ()).fetchone():
                    execute("SELECT pg_advisory_xact_lock(?)", (_SCHEMA_LOCK,))
                self.check_schema(execute, bool(execute(_HAS_SCHEMA, ()).fetchone()))
        except BaseException:
            connection.close()
            raise
        return connection

    def before_fork(self) -> None: ...

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            # They are the parent's. psycopg closes a connection only in the process that made it.
            _inherited.extend(self._idle)
            self._idle.clear()
            self._slots = threading.BoundedSemaphore(MAX_CONNECTIONS)


_inherited: list[psycopg.Connection[Any]] = []


def _executor(connection: psycopg.Connection[Any]) -> Execute:
    def execute(sql: str, values: Sequence[Any]) -> Any:
        return connection.execute(sql.replace("?", "%s"), values or None)

    return execute


def _close(connections: list[psycopg.Connection[Any]]) -> None:
    try:
        while True:
            connections.pop().close()
    except IndexError:
        pass
