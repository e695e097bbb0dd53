"""Transactions, locks and the clock: all that differs between SQLite and PostgreSQL."""

import copy
import hashlib
import os
import re
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from onnxfit.errors import InvalidInput, missing_extra
from onnxfit.store.db import counters

DEFAULT_PROJECT = "default"  # that of requests without a key

# Enough for the API's 40 threads, its tasks and the embedded workers, so that none waits for a connection.
_POOL = {"pool_size": 10, "max_overflow": 50}
_SQLITE_WAIT_SECONDS = 30  # for the write lock, unless the URL has a `timeout`
_OLDEST_SQLITE = (3, 35)  # for RETURNING
_SQLITE_OPTIONS = re.compile(r"(\w+=[^/&]*&?)*")


class Now(FunctionElement[float]):
    """Seconds since 1970 on the database's clock, the only one that all machines share."""

    type = sa.Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _now_in_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"  # 2440587.5 is the Julian day of 1970-01-01


@compiles(Now, "postgresql")
def _now_in_postgresql(*_: Any, **__: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


class Database:
    """A pool of connections to SQLite or PostgreSQL, used through `read` and `write`."""

    def __init__(self, place: str | Path, lease_seconds: float = 30) -> None:
        """Prepare to connect to `place`, which is a URL or the path of a SQLite file."""
        self.engine = _engine_for(url_of(place), lease_seconds)
        # SQLite's own wait for the write lock sleeps and retries, which can starve a heartbeat.
        self._write_lock = threading.Lock() if self.engine.dialect.name == "sqlite" else None
        self._listeners: dict[str, list[Callable[[], object]]] = {}
        self._listeners_lock = threading.Lock()
        self.project: str | None = None
        # `Store` sets these two: one passes an announcement to other processes, and one frees space on a full disk.
        self.notify_others: Callable[[str], None] = lambda topic: None
        self.draw_on_reserve: Callable[[], None] = lambda: None

    @property
    def version(self) -> str:
        dialect = self.engine.dialect
        number = ".".join(map(str, dialect.server_version_info or ()))
        product = "SQLite" if dialect.name == "sqlite" else "PostgreSQL"
        return f"{product} {number}"

    def of(self, project: str) -> Self:
        """A view whose transactions find only this project's resources, and make them for it."""
        view = copy.copy(self)
        view.project = project
        return view

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """A transaction that only reads."""
        with self.engine.connect() as tx, tx.execution_options(project=self.project).begin():
            yield tx

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """A transaction that may write. It commits on leaving, and then makes its announcements.

        Keep it short, and never nest it: SQLite has one writer at a time.
        """
        topics: list[str] = []
        counts: dict[counters.CounterKey, float] = {}
        options: dict[str, Any] = {"writes": True, "project": self.project, "topics": topics, "counts": counts}
        options["draw_on_reserve"] = self.draw_on_reserve
        with self._holding_write_lock(), self.engine.connect() as tx, tx.execution_options(**options).begin():
            yield tx
            if counts:
                counters.flush(tx, counts)
        for topic in topics:
            self.notify_listeners(topic)
            self.notify_others(topic)

    @contextmanager
    def _holding_write_lock(self) -> Iterator[None]:
        if self._write_lock and not self._write_lock.acquire(timeout=_lock_timeout(self.engine.url)):
            raise sa.exc.TimeoutError("The database is locked.")
        try:
            yield
        finally:
            if self._write_lock:
                self._write_lock.release()

    def notify_listeners(self, topic: str) -> None:
        """Call this process's listeners for a topic."""
        with self._listeners_lock:
            for callback in self._listeners.get(topic, []):
                callback()

    @contextmanager
    def listening(self, topic: str, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` whenever a process on this machine announces `topic`.

        Other machines' announcements do not arrive, so this only shortens a polling wait.
        """
        with self._listeners_lock:
            self._listeners.setdefault(topic, []).append(callback)
        try:
            yield
        finally:
            with self._listeners_lock:
                self._listeners[topic].remove(callback)
                if not self._listeners[topic]:
                    del self._listeners[topic]


def viewing_project(tx: sa.Connection) -> str | None:
    """The project whose resources this transaction sees. It is None for the service's own, which see all."""
    return tx.get_execution_options().get("project")


def owning_project(tx: sa.Connection) -> str:
    """The project that gets what this transaction makes."""
    return viewing_project(tx) or DEFAULT_PROJECT


def visible(tx: sa.Connection, table: sa.FromClause) -> sa.ColumnElement[bool]:
    """The rows that this transaction may see: its project's, or all if it is the service's own."""
    project = viewing_project(tx)
    return table.c.project == project if project else sa.true()


def announce(tx: sa.Connection, topic: str) -> None:
    """Call the topic's listeners once the transaction has committed."""
    tx.get_execution_options()["topics"].append(topic)


def draw_on_reserve(tx: sa.Connection) -> None:
    """Let this write through on a full disk. It is for writes that free space, or that report the lack of it."""
    tx.get_execution_options()["draw_on_reserve"]()


def lock(tx: sa.Connection, *names: str) -> None:
    """Take named locks until the transaction ends. On SQLite it does nothing, as writers take turns anyway."""
    if tx.dialect.name == "postgresql":
        for name in sorted(names):  # in one order, so that two callers cannot deadlock
            key = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], signed=True)
            tx.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.literal(key, sa.BigInteger))))


def url_of(place: str | Path) -> sa.URL:
    """Check a database URL, or make one for a SQLite file.

    A path is never parsed as a URL's text, where `?` and `%` have a meaning.
    """
    if isinstance(place, Path):
        return sa.URL.create("sqlite", database=str(place.resolve()))
    try:
        url = sa.make_url(place)
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("unknown")
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername != "sqlite" or url.database in (None, "", ":memory:"):
        raise InvalidInput("ONNXFIT_DATABASE_URL must be sqlite:///PATH or postgresql://USER:PASSWORD@HOST/DATABASE.")
    if not _SQLITE_OPTIONS.fullmatch(place.partition("?")[2]):
        raise InvalidInput(
            f"ONNXFIT_DATABASE_URL has a ? in its path, and so names the file {url.database!r}. Give a path without "
            "one, or leave the variable out and use --data-dir."
        )
    return url


def _engine_for(url: sa.URL, lease_seconds: float) -> sa.Engine:
    if url.drivername == "sqlite":
        return _sqlite_engine(url)
    return _postgresql_engine(url, lease_seconds)


def _postgresql_engine(url: sa.URL, lease_seconds: float) -> sa.Engine:
    # A process that freezes inside a transaction would keep its rows locked, and its job out of every worker's reach.
    idle_milliseconds = min(round(max(lease_seconds, 1) * 1000), 2**31 - 1)
    # A machine that loses its power or its network closes no connection, so each side gives up on a silent one.
    # Keepalives probe only an idle connection; with data on its way, the system alone would try for 15 minutes.
    silence = min(max(round(lease_seconds), 6), 30)
    probes = {"keepalives_idle": silence // 3, "keepalives_interval": silence // 6, "keepalives_count": 4}
    on_server = {f"tcp_{name}": value for name, value in probes.items()}
    on_server |= {"tcp_user_timeout": silence * 1000, "idle_in_transaction_session_timeout": idle_milliseconds}
    limits = {name: str(value) for name, value in probes.items()}
    limits |= {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT") or "10", "tcp_user_timeout": str(silence * 1000)}
    # The driver would take only one source of options. Of two values for one name, the server takes the later.
    options = [f"-c {name}={value}" for name, value in on_server.items()]
    options += [os.environ.get("PGOPTIONS", ""), *url.normalized_query.get("options", ())]
    # Without an encoding, the driver gives the text of an SQL_ASCII database as bytes.
    url = url.set(query={**limits, **url.query, "options": " ".join(options), "client_encoding": "utf8"})
    try:
        return sa.create_engine(url, pool_pre_ping=True, **_POOL)
    except ImportError:
        raise missing_extra("PostgreSQL", "postgres") from None


def _lock_timeout(url: sa.URL) -> float:
    return float(str(url.query.get("timeout", _SQLITE_WAIT_SECONDS)))


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise InvalidInput(
            f"onnxfit needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}. Use a Python that "
            "brings its own, as those of uv and conda do, or give a service PostgreSQL in ONNXFIT_DATABASE_URL.",
            "old_sqlite",
        )
    Path(str(url.database)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The connection that was used last has the statements prepared and the pages cached.
    engine = sa.create_engine(url, connect_args={"timeout": _lock_timeout(url)}, pool_use_lifo=True, **_POOL)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.isolation_level = None  # the driver's own BEGIN leaves out SELECT and DDL
        connection.execute("PRAGMA foreign_keys = ON")

    @sa.event.listens_for(engine, "begin")
    def begin(tx: sa.Connection) -> None:
        # A deferred transaction that turns to writing fails at once where an immediate one waits.
        tx.exec_driver_sql("BEGIN IMMEDIATE" if tx.get_execution_options().get("writes") else "BEGIN")

    return engine
