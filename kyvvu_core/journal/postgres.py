"""PostgreSQL: workers on many machines."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool

from kyvvu_core.journal.database import LOCK_SECONDS, Database, Execute, ResultT
from kyvvu_core.process import Lock, forks, greenlets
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
    is_behind_pooler = False
    """Behind PgBouncer or the like, each transaction may get another session."""
    answer_seconds = math.inf

    def set_up(self, answer_seconds: float) -> None:
        self.answer_seconds = answer_seconds
        # Whoever waited for a lock must then see what its holder did.
        self.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        with self.transaction():
            # A pooler makes up the process id that it gives a client.
            if list(self.run("SELECT pg_backend_pid()", ())) != [(self.info.backend_pid,)]:
                self.is_behind_pooler, self.prepare_threshold = True, None
            self.run(_SETTINGS, (self.is_behind_pooler,))

    def do(self, work: Callable[[Execute], ResultT], atomic: bool) -> ResultT:
        if not (atomic or self.is_behind_pooler):
            return work(self.run)
        with self.transaction():
            if self.is_behind_pooler:
                self.run(_SETTINGS, (True,))
            return work(self.run)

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


class _Pool(ConnectionPool[_Connection]):
    def __del__(self) -> None:
        """Does nothing. psycopg's waits for threads, which are gone at exit and after a fork."""


class PostgreSQL(Database):
    is_remote = True
    types = {"serial": "BIGINT GENERATED ALWAYS AS IDENTITY", "bytes": "BYTEA", "clustered": ""}
    has_table = """SELECT 1 FROM pg_tables
        WHERE tablename = ? AND schemaname = ANY (current_schemas(false))"""
    body_contains = "position(? IN body) > 0"
    errors = (psycopg.Error, UnicodeError)
    retry_pause = 0.2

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
        self._pools: list[_Pool] = []
        """The one in use, if any. A list, so that the finaliser can hold it."""
        # Not at exit, when other handlers may still record steps.
        weakref.finalize(self, _close_dropped, self._pools).atexit = False
        self._opening = Lock(reentrant=True)
        forks.watch(self)
        greenlets.watch(self)

    def attempt(self, work: Callable[[Execute], ResultT], atomic: bool) -> ResultT:
        pool, connection = self._open_pool(), None
        try:
            connection = pool.getconn(LOCK_SECONDS)
            return connection.do(work, atomic)
        except psycopg.Error:
            pool.close()  # After a restart or a failover, its other connections are no better.
            raise
        finally:
            if connection:
                pool.putconn(connection)

    def retry_seconds(self, error: Exception) -> float:
        state = getattr(error, "sqlstate", None) or "08"
        # A lost connection, a rolled-back transaction, or a server that is restarting.
        may_pass = state.startswith(("08", "40", "57P"))
        return RETRY_SECONDS if may_pass and isinstance(error, psycopg.OperationalError) else 0

    def _open_pool(self) -> _Pool:
        if not self._opening.acquire(timeout=LOCK_SECONDS):
            raise psycopg.OperationalError(f"no connection in {LOCK_SECONDS} seconds")
        try:
            if not self._pools or self._pools[0].closed:
                self._pools[:] = [self._new_pool()]
            return self._pools[0]
        finally:
            self._opening.release()

    def _new_pool(self) -> _Pool:
        options = {**self._options, "autocommit": True}
        # A command that reads a whole journal may take long.
        seconds = ANSWER_SECONDS if self.creates else math.inf
        # A pool connects in its own threads, and would not tell a step why that failed.
        with _Connection.connect(**options) as first:
            first.set_up(seconds)
            first.do(self.check_schema, atomic=True)
        pool = _Pool(
            connection_class=_Connection,
            kwargs=options,
            configure=partial(_Connection.set_up, answer_seconds=seconds),
            min_size=1,
            max_size=MAX_CONNECTIONS,
            max_lifetime=math.inf,
            num_workers=1,
            open=True,
        )
        pool.wait(LOCK_SECONDS)
        return pool

    def after_fork(self) -> None:
        # Its connections are the parent's. Dropping them, unlike closing them, leaves them open.
        self._pools.clear()

    def before_patch(self) -> None:
        for pool in self._pools:
            pool.close()

    def after_patch(self) -> None:
        """The next step opens a new pool."""


def _close_dropped(pools: list[_Pool]) -> None:
    """Closing waits for the pool's threads, and a finaliser may be running in one of them."""
    for pool in pools:
        threading.Thread(target=pool.close, daemon=True).start()
