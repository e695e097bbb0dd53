"""Transactions, locks and the clock: all that differs between SQLite and PostgreSQL."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from onnxfit.errors import InvalidInput

# Enough for the API's 40 threads, its tasks and the embedded workers, so that none waits for a connection.
_POOL = {"pool_size": 10, "max_overflow": 50}


class Now(FunctionElement[float]):
    """Seconds since 1970 on the database's clock, the only one that all machines share."""

    type = sa.Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _now_in_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _now_in_postgresql(*_: Any, **__: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


class Database:
    def __init__(self, url: str) -> None:
        self.engine = _engine_for(url)
        # SQLite's own wait for the write lock sleeps and retries, which can starve a heartbeat.
        is_sqlite = self.engine.dialect.name == "sqlite"
        self._writer: AbstractContextManager[Any] = threading.Lock() if is_sqlite else nullcontext()
        self._listeners: dict[str, list[Callable[[], object]]] = {}
        self._listeners_lock = threading.Lock()
        self.pass_on: Callable[[str], None] = lambda topic: None  # an announcement, to other processes

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        with self.engine.begin() as tx:
            yield tx

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """A transaction that may write. Keep it short, and never nest it: SQLite has one writer at a time."""
        topics: list[str] = []
        with self._writer, self.engine.connect() as tx, tx.execution_options(writes=True, topics=topics).begin():
            yield tx
        for topic in topics:
            self.hear(topic)
            self.pass_on(topic)

    def hear(self, topic: str) -> None:
        with self._listeners_lock:
            for callback in self._listeners.get(topic, []):
                callback()

    @contextmanager
    def listening(self, topic: str, callback: Callable[[], object]) -> Iterator[None]:
        """Hear of `announce` on this machine. Others' changes go unheard, so this only shortens a polling wait."""
        with self._listeners_lock:
            self._listeners.setdefault(topic, []).append(callback)
        try:
            yield
        finally:
            with self._listeners_lock:
                self._listeners[topic].remove(callback)
                if not self._listeners[topic]:
                    del self._listeners[topic]


def announce(tx: sa.Connection, topic: str) -> None:
    """Call the topic's listeners once the transaction has committed."""
    tx.get_execution_options()["topics"].append(topic)


def lock(tx: sa.Connection, *names: str) -> None:
    """Keep other holders of these names waiting until the transaction ends. SQLite's writers take turns anyway."""
    if tx.dialect.name == "postgresql":
        for name in sorted(names):
            key = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], signed=True)
            tx.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.literal(key, sa.BigInteger))))


def _engine_for(text: str) -> sa.Engine:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("unknown")
    if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
        return _sqlite_engine(url)
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return _postgresql_engine(url)
    raise InvalidInput("ONNXFIT_DATABASE_URL must be sqlite:///PATH or postgresql://USER:PASSWORD@HOST/DATABASE.")


def _postgresql_engine(url: sa.URL) -> sa.Engine:
    # A process that freezes inside a transaction would keep its rows locked, and its job out of every worker's reach.
    limits = {"connect_timeout": "10", "options": "-c idle_in_transaction_session_timeout=30s"}
    url = url.set(drivername="postgresql+psycopg", query={**limits, **url.query})
    try:
        return sa.create_engine(url, pool_pre_ping=True, **_POOL)
    except ImportError:
        raise InvalidInput("PostgreSQL needs its driver: pip install 'onnxfit[postgres]'") from None


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    Path(str(url.database)).parent.mkdir(parents=True, exist_ok=True)
    engine = sa.create_engine(url, connect_args={"timeout": 30}, **_POOL)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.isolation_level = None  # the driver's own BEGIN leaves out SELECT and DDL
        connection.execute("PRAGMA foreign_keys = ON")

    @sa.event.listens_for(engine, "begin")
    def begin(tx: sa.Connection) -> None:
        # A deferred transaction that turns to writing fails at once where an immediate one waits.
        tx.exec_driver_sql("BEGIN IMMEDIATE" if tx.get_execution_options().get("writes") else "BEGIN")

    return engine
