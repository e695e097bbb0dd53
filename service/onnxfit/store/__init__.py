"""All lasting state: rows in SQLite or PostgreSQL, and files by content hash.

The functions of this package's modules take a transaction, so that a caller can join several into one.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import sqlalchemy as sa

from onnxfit.errors import StorageUnreachable, Unavailable, first_line
from onnxfit.settings import Settings
from onnxfit.store.blobs.bucket import Bucket
from onnxfit.store.blobs.file_cache import FileCache
from onnxfit.store.blobs.object_storage import ObjectStorage
from onnxfit.store.blobs.references import Files, release_holds_of
from onnxfit.store.blobs.reserve import Reserve
from onnxfit.store.blobs.scratch import Scratch
from onnxfit.store.blobs.storage import LocalStorage, Storage
from onnxfit.store.blobs.wakeups import Wakeups
from onnxfit.store.db.database import Database, draw_on_reserve
from onnxfit.store.db.migrate import migrate
from onnxfit.store.jobs.queue import recover_from_dead
from onnxfit.store.misplaced import move_misplaced_home

log = logging.getLogger(__name__)

_LEASES_BETWEEN_SWEEPS = 2


def open_database(settings: Settings) -> Database:
    """Open and migrate the database, without its storage."""
    with _explaining_failures():
        Reserve(_scratch_root(settings)).draw()  # SQLite makes files as it opens, even on a full disk
        move_misplaced_home(settings)
        if not (settings.database_url and settings.storage_url):
            settings.data_dir.expanduser().mkdir(mode=0o700, parents=True, exist_ok=True)
        database = Database(settings.database, settings.lease_seconds)
        migrate(database)
        return database


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except sa.exc.DBAPIError as error:
        raise Unavailable(f"The database cannot be opened: {first_line(error)}") from error
    except OSError as error:
        raise Unavailable(f"The data directory or the storage cannot be used: {error}") from error


def _scratch_root(settings: Settings) -> Path:
    return settings.storage_folder / "scratch"


def _open_storage(settings: Settings, scratch: Scratch) -> Storage:
    if not settings.bucket_url:
        return LocalStorage(settings.storage_folder)
    bucket = Bucket(settings.bucket_url, settings.storage_seconds)
    cache = FileCache(settings.storage_folder / "cache", int(settings.file_cache_size), settings.storage_seconds)
    scratch.make_room = cache.drop_unused
    return ObjectStorage(bucket, cache, scratch)


class Store:
    """The database, the stored files and this process's scratch space.

    Opening it migrates the database. While it is open, a thread clears away what dead processes leave.
    """

    def __init__(self, settings: Settings) -> None:
        self.database = open_database(settings)
        self._retries = settings.retries
        with _explaining_failures():
            settings.storage_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.scratch = Scratch(_scratch_root(settings))
            self._reserve = Reserve(_scratch_root(settings))
            self.files = Files(self.database, _open_storage(settings, self.scratch), self.scratch.share.name)
            self.database.draw_on_reserve = self._reserve.draw
            self.sweep()
            self._wakeups = Wakeups(self.scratch.share, self.database.notify_listeners)
            self.database.notify_others = self._wakeups.notify_others
        log.info("The database is %s", self.database.version)
        self._closing = threading.Event()
        seconds = _LEASES_BETWEEN_SWEEPS * settings.lease_seconds
        self._sweeper = threading.Thread(target=self._keep_sweeping, args=(seconds,), name="sweeper", daemon=True)
        self._sweeper.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._sweeper.join()
        self._wakeups.close()
        self.scratch.close()
        self.database.engine.dispose()

    def sweep(self) -> None:
        """Free what dead processes on this machine left, and all that has been released."""
        try:
            self.scratch.sweep(self._clear_up_after)
            if self.database.engine.dialect.name == "sqlite":  # with it, even deleting needs room on this disk
                self._reserve.fill()
            self.files.collect_late_arrivals()
        except (sa.exc.SQLAlchemyError, OSError, StorageUnreachable) as error:
            log.warning("Leftovers could not be removed, and will be later: %s", first_line(error))
        self.files.collect()

    def check(self) -> None:
        """Raise unless the database answers and the storage has room."""
        with self.database.read() as tx:
            tx.execute(sa.select(1))
        self.files.require_storage()
        self.scratch.probe()

    def _clear_up_after(self, processes: list[str]) -> None:
        with self.database.write() as tx:
            draw_on_reserve(tx)
            release_holds_of(tx, processes)
            recover_from_dead(tx, processes, self._retries)

    def _keep_sweeping(self, seconds: float) -> None:
        while not self._closing.wait(min(seconds, threading.TIMEOUT_MAX)):
            self.sweep()
