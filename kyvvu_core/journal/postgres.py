"""PostgreSQL: workers on many machines."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from kyvvu_core.journal.database import LOCK_SECONDS, Database, Execute, ResultT
from kyvvu_core.process import forks
from kyvvu_core.vocabulary.errors import KyvvuConfigError

MAX_CONNECTIONS = 8
RETRY_SECONDS = 3.0
ANSWER_SECONDS = 30.0
# The URL's own win.
_DEFAULTS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "15000",
    "keepalives_idle": "15",
    "application_name": "kyvvu",
    "client_encoding": "UTF8",
}
# A worker that vanishes must not keep its locks, and a commit must outlive the server's crash.
_SETTINGS = f"""SELECT set_config(name, value, ?) FROM (VALUES
    ('lock_timeout', '{LOCK_SECONDS}s'),
    ('idle_in_transaction_session_timeout', '60s'),
    ('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'))
    ) AS wanted (name, value)"""


class _Connection(psycopg.Connection[Any]):
    is_pooled = False
    """Behind a pooler, each transaction may get another session."""
    answer_seconds = math.inf

    def run(self, sql: str, values: Sequence[Any]) -> Any:
        # As text, a time would be rounded by the server's `extra_float_digits`.
        return self.execute(sql.replace("?", "%s"), values or None, binary=True)

    def wait(self, gen: PQGen[ResultT], *arguments: Any, **options: Any) -> ResultT:
        return super().wait(self._in_time(gen), *arguments, **options)

    def _in_time(self, exchange: PQGen[ResultT]) -> PQGen[ResultT]:
        """TCP's time-outs miss a server or proxy that hangs while its machine still answers."""
        deadline = time.monotonic() + self.answer_seconds
        try:
            waiting_for = next(exchange)
            while time.monotonic() < deadline:
                waiting_for = exchange.send((yield waiting_for))
        except StopIteration as finished:
            result: ResultT = finished.value
            return result
        self.close()
        raise psycopg.OperationalError(f"no answer in {self.answer_seconds:g} seconds")


class PostgreSQL(Database):
    is_remote = True
    types = {"serial": "BIGINT GENERATED ALWAYS AS IDENTITY", "bytes": "BYTEA", "clustered": ""}
    has_table = """SELECT 1 FROM pg_tables
        WHERE tablename = ? AND schemaname = ANY (current_schemas(false))"""
    errors = (psycopg.Error, UnicodeError)
    pause = 0.2

    def __init__(self, url: str, create: bool) -> None:
        try:
            self._options: dict[str, Any] = {**_DEFAULTS, **conninfo_to_dict(url)}
        except self.errors:
            raise KyvvuConfigError("log_location is not a valid postgresql:// URL") from None
        if create:
            self._options.setdefault("target_session_attrs", "read-write")
        host, port, name = (self._options.get(key, "") for key in ("host", "port", "dbname"))
        if "@" in host + port + name:
            # Part of the password was taken for the address, and errors would show it.
            raise KyvvuConfigError("log_location: percent-encode the '@' or '/' in its password")
        super().__init__(f"postgresql://{host}{f':{port}' if port else ''}/{name}", create)
        self._idle: list[_Connection] = []
        self._slots = threading.BoundedSemaphore(MAX_CONNECTIONS)
        weakref.finalize(self, _close, self._idle)
        forks.watch(self)

    def attempt(self, work: Callable[[Execute], ResultT], atomic: bool) -> ResultT:
        with self._slots:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._connect()
            try:
                if atomic or connection.is_pooled:
                    with connection.transaction():
                        if connection.is_pooled:
                            connection.run(_SETTINGS, (True,))
                        result = work(connection.run)
                else:
                    result = work(connection.run)
            except BaseException:
                # After a restart or a failover, the others are no better.
                connection.close()
                _close(self._idle)
                raise
            self._idle.append(connection)
            return result

    def patience(self, error: Exception) -> float:
        state = getattr(error, "sqlstate", None) or "08"
        # A lost connection, a rolled-back transaction, or a server that is restarting.
        may_pass = state.startswith(("08", "40", "57P"))
        return RETRY_SECONDS if may_pass and isinstance(error, psycopg.OperationalError) else 0

    def _connect(self) -> _Connection:
        connection = _Connection.connect(autocommit=True, **self._options)
        execute = connection.run
        try:
            if self.creates:  # A command that reads a whole journal may take long.
                connection.answer_seconds = ANSWER_SECONDS
            # Whoever waited for a lock must then see what its holder did.
            connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
            with connection.transaction():
                # A pooler makes up the process id that it gives a client.
                if list(execute("SELECT pg_backend_pid()", ())) != [(connection.info.backend_pid,)]:
                    connection.is_pooled, connection.prepare_threshold = True, None
                execute(_SETTINGS, (connection.is_pooled,))
                self.check_schema(execute)
        except BaseException:
            connection.close()
            raise
        return connection

    def after_fork(self) -> None:
        # They are the parent's. psycopg closes a connection only in the process that made it.
        self._inherited = self._idle.copy()
        self._idle.clear()
        self._slots = threading.BoundedSemaphore(MAX_CONNECTIONS)


def _close(connections: list[_Connection]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()
