"""Counts the references to stored files. Equal content is stored once, and is removed with its last reference.

A reference is either owned, by a model, a dataset or a job, or it is a hold: a temporary one that keeps a file while it
is being added or backed up. The transaction that gives a new file its owner turns the hold into that owner's reference.

A reference is made before its file is written, and a file is listed as dead before it is removed. So a crash leaves no
file that a later `collect` misses. Content that is added again after its death gets a new location, so a removal that
comes late, as from a process that was frozen, cannot take it.
"""

import logging
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from onnxfit.errors import Conflict, NotFound, StorageUnreachable, Unavailable, first_line
from onnxfit.store.blobs.storage import Content, FileUse, Storage, StoredFile
from onnxfit.store.blobs.storage_id import link_storage
from onnxfit.store.db.database import Database, Now, draw_on_reserve, lock, owning_project
from onnxfit.store.db.queries import new_id
from onnxfit.store.db.tables import dead_files
from onnxfit.store.db.tables import file_references as references

log = logging.getLogger(__name__)

# The names under which an owner has its files.
FILE = "file"
CHECKPOINT = "checkpoint"
EARLIER_CHECKPOINT = "earlier checkpoint"
_HOLD_SECONDS = 24 * 3600  # matters only if the holder dies, and no process on its machine notices
_MOST_BYTES_HASHED_FOR_A_REQUEST = 2**28
_LATE_ARRIVAL_SECONDS = 15 * 60  # for so long, S3 honours a signed request
# A released reference has no owner and has expired, so the next `collect` drops it.
_RELEASED = {"owner": None, "name": None, "project": None, "expires_at": 0}
_FILES = sa.select(references.c.sha256, references.c.size_bytes, references.c.location)

# These are built once, since building a statement takes longer than running it.
_OF_OWNER = references.c.owner == sa.bindparam("of_owner")
_OF_NAME = references.c.name == sa.bindparam("of_name")
_OF_CONTENT = references.c.sha256 == sa.bindparam("of_sha256")
_IS_EXPIRED = references.c.expires_at < Now()
_FIND = _FILES.where(_OF_OWNER, _OF_NAME)
_OWNED = _FILES.add_columns(references.c.name).where(_OF_OWNER)
_LOCATION = sa.select(references.c.location).where(_OF_CONTENT).limit(1)
_HOLD = sa.insert(references).values(expires_at=Now() + sa.bindparam("seconds"))
_CHANGE_ALL = sa.update(references).where(_OF_OWNER)
_CHANGE_ONE = _CHANGE_ALL.where(_OF_NAME)
_BYTES = sa.select(sa.func.sum(references.c.size_bytes)).where(references.c.project == sa.bindparam("project"))
_HAS_GARBAGE = sa.select(sa.or_(sa.exists().where(_IS_EXPIRED), sa.exists().select_from(dead_files)))


@dataclass(frozen=True)
class HeldContent(Content):
    """Content that is being added to the storage."""

    holder: str  # the owner of its hold


class Files:
    """The stored files: adds them, fetches them, and removes those that have no reference left."""

    def __init__(self, database: Database, storage: Storage, process: str) -> None:
        self._database = database
        self._storage = storage
        self._storage_id = link_storage(database, storage)
        self._process = process
        self._unreleased: set[str] = set()  # holds that could not be dropped, as the database was away
        self._in_doubt: dict[str, float] = {}  # where an upload that was given up may yet arrive, and until when

    def path(self, file: StoredFile) -> Path | str:
        """The file's path or URL, for messages. To read the file, `fetch` it."""
        return self._storage.path(file.location)

    def is_empty(self) -> bool:
        return not self._storage.has_files()

    def blocks(self, file: StoredFile) -> Iterator[bytes]:
        """Read a file as the storage has it, without checking its hash."""
        return self._storage.blocks(file)

    def fetch(self, file: StoredFile, folder: Path, use: FileUse) -> Path | None:
        """Get a checked local path, valid while the scratch folder `folder` lasts.

        None if the file is damaged or missing.
        """
        return self._storage.fetch(file, folder, use)

    def checked_path(self, file: StoredFile, id: str, folder: Path) -> Path:
        """Fetch the file of the resource `id` for a request, or raise the error that explains why it is gone.

        A request cannot wait for the hash of a large file, so of that only the size is checked.
        """
        use = FileUse(by_size_alone=file.size_bytes > _MOST_BYTES_HASHED_FOR_A_REQUEST)
        if path := self.fetch(file, folder, use):
            return path
        self.require_storage()
        with self._database.read() as tx:
            owned = sa.exists().where(references.c.sha256 == file.sha256, references.c.expires_at.is_(None))
            if tx.scalar(sa.select(owned)):
                raise damaged(id)
        raise NotFound(f"{id} has just been deleted.")

    def paths(self, files: Mapping[str, StoredFile], folder: Path) -> dict[str, Path]:
        """Call `checked_path` for each of these files, by id."""
        return {id: self.checked_path(file, id, folder) for id, file in files.items()}

    def has_storage(self) -> bool:
        """Whether the storage can be reached."""
        try:
            self.require_storage()
        except StorageUnreachable:
            return False
        return True

    def require_storage(self) -> None:
        """Raise `StorageUnreachable` unless the storage answers with this database's id.

        Call it before taking a file for lost.
        """
        with suppress(OSError):
            if self._storage.read_id() == self._storage_id:
                return
        raise StorageUnreachable("The storage cannot be reached, or is no longer mounted. Try again shortly.")

    @contextmanager
    def adding(
        self,
        file: Path,
        content: Content | None = None,
        retrying: Callable[[Callable[[], Any]], Any] = lambda do: do(),
        keep_copy: bool = True,
    ) -> Iterator[HeldContent]:
        """Move `file` into the storage. It stays only if a transaction within the block calls `attach`.

        Each step is run through `retrying`, which may run it again if it fails.
        """
        content = content or Content.of(file)
        holder = new_id("hold")
        stored = None
        try:
            stored = retrying(partial(self._hold, holder, content))
            retrying(partial(self._put, file, stored, keep_copy))
            yield HeldContent(content.sha256, content.size_bytes, holder)
        finally:
            if not (stored and self._drop_hold(holder, stored)):
                self._unreleased.add(holder)

    def collect(self) -> None:
        """Drop released and expired references, and remove the files that then have none.

        What is left goes next time, so a failure is no concern of the caller's.
        """
        try:
            self._collect()
        except (sa.exc.SQLAlchemyError, OSError) as error:
            log.warning("Unused files could not be removed, and will be later: %s", first_line(error))

    def collect_late_arrivals(self) -> None:
        """Remove uploads that timed out, yet reached the storage after their location had died.

        Nothing else would know of them.
        """
        for location, until in self._in_doubt.copy().items():
            is_last_check = time.monotonic() > until
            with self._database.read() as tx:
                is_used = tx.scalar(sa.select(sa.exists().where(_at(location.partition("-")[0], location))))
            if not is_used:
                self._storage.remove(location)
            if is_last_check:
                self._in_doubt.pop(location, None)

    def _put(self, file: Path, stored: StoredFile, keep_copy: bool) -> None:
        if self._storage.is_remote:  # some stores make a bucket anew for whoever writes to it
            self.require_storage()
        try:
            self._storage.put(file, stored, keep_copy)
        except StorageUnreachable:
            self._in_doubt[stored.location] = time.monotonic() + _LATE_ARRIVAL_SECONDS
            raise

    def _hold(self, holder: str, content: Content) -> StoredFile:
        with self._database.write() as tx:
            return hold_content(tx, content, holder, self._process)

    def _drop_hold(self, holder: str, stored: StoredFile) -> bool:
        """Drop a hold that no owner has taken over, and collect what is free. Returns False if the database failed."""
        try:
            with self._database.read() as tx:
                is_left = find(tx, holder, self._process)
            if is_left:
                with self._database.write() as tx:
                    _drop(tx, stored.sha256, stored.location, references.c.owner == holder)
        except sa.exc.SQLAlchemyError:
            return False
        self.collect()
        return True

    def _collect(self) -> None:
        for holder in self._unreleased.copy():
            with self._database.write() as tx:
                draw_on_reserve(tx)
                release(tx, holder)
            self._unreleased.discard(holder)
        with self._database.read() as tx:
            if not has_garbage(tx):
                return
            unwanted = set(tx.execute(sa.select(references.c.sha256, references.c.location).where(_IS_EXPIRED)))
        for sha256, location in unwanted:
            with self._database.write() as tx:
                _drop(tx, sha256, location, _IS_EXPIRED)
        self._remove_dead_files()

    def _remove_dead_files(self) -> None:
        with self._database.read() as tx:
            dead = tx.execute(sa.select(dead_files)).all()
        if not dead or not self.has_storage():
            return
        for seq, location in dead:
            try:
                self._storage.remove(location)
            except (OSError, StorageUnreachable) as error:
                log.warning("An unused file could not be removed: %s", error)
                if self.has_storage():  # only this file fails, which must not hold up the others
                    continue
                return
            with self._database.write() as tx:
                tx.execute(sa.delete(dead_files).where(dead_files.c.seq == seq, dead_files.c.location == location))


def damaged(id: str) -> Conflict:
    """The error for a model, dataset or job whose stored file is damaged or missing."""
    if id.startswith("job_"):
        detail = (
            f"The stored checkpoint of {id} is damaged or missing. Restore it from a backup, or run that job again."
        )
    else:
        detail = f"The stored file of {id} is damaged or missing. Upload it again, or restore it from a backup."
    return Conflict(detail, "file_damaged")


def hold(tx: sa.Connection, file: StoredFile, holder: str, process: str, seconds: float) -> None:
    """Keep a file until `holder` releases it, its process is found dead, or `seconds` have passed."""
    tx.execute(_HOLD, vars(file) | {"owner": holder, "name": process, "seconds": seconds})


def hold_content(tx: sa.Connection, content: Content, holder: str, process: str) -> StoredFile:
    """Hold the content's location, which is new unless the content is stored already. It is safe to repeat."""
    lock(tx, content.sha256)
    if held := find(tx, holder, process):
        return held
    known = tx.scalar(_LOCATION, {"of_sha256": content.sha256})
    stored = StoredFile(content.sha256, content.size_bytes, known or f"{content.sha256}-{secrets.token_hex(4)}")
    hold(tx, stored, holder, process, _HOLD_SECONDS)
    return stored


def has_garbage(tx: sa.Connection) -> bool:
    """Whether any reference has expired, or any dead file is still to be removed."""
    return bool(tx.scalar(_HAS_GARBAGE))


def attach(tx: sa.Connection, owner: str, name: str, content: Content) -> None:
    """Make `content`, which is being added, the owner's file of that name, in place of any earlier one."""
    release(tx, owner, name)
    if isinstance(content, HeldContent):
        taken_over = {"owner": owner, "name": name, "project": owning_project(tx), "expires_at": None}
        if tx.execute(_CHANGE_ALL, {"of_owner": content.holder, **taken_over}).rowcount:
            return
    refer(tx, owner, name, content.sha256)


def refer(tx: sa.Connection, owner: str, name: str, sha256: str, counts: bool = True) -> None:
    """Give a new owner a file that is being added, or whose other owner outlasts this transaction.

    `counts` says whether it is part of what the project holds, for its quota.
    """
    # Lock one of the file's references, so that it cannot die meanwhile. Prefer a hold, which keeps no owner waiting.
    holds_first = sa.func.coalesce(references.c.expires_at, 1).desc()
    other = _FILES.where(references.c.sha256 == sha256).order_by(holds_first).limit(1)
    if not (file := tx.execute(other.with_for_update(read=True, key_share=True)).mappings().first()):
        raise Unavailable("Storing a file took so long that it was taken for a leftover. Try again.")
    project = owning_project(tx) if counts else None
    tx.execute(sa.insert(references).values(**file, owner=owner, name=name, project=project))


def rename(tx: sa.Connection, owner: str, name: str, new_name: str) -> None:
    """Rename one of the owner's files. It gives up any file that had the new name."""
    release(tx, owner, new_name)
    tx.execute(_CHANGE_ONE, {"of_owner": owner, "of_name": name, "name": new_name})


def release(tx: sa.Connection, owner: str, name: str | None = None) -> None:
    """Give up one of the owner's files, or all. The next `collect` frees them."""
    if name:
        tx.execute(_CHANGE_ONE, {"of_owner": owner, "of_name": name, **_RELEASED})
    else:
        tx.execute(_CHANGE_ALL, {"of_owner": owner, **_RELEASED})


def release_holds_of(tx: sa.Connection, processes: Collection[str]) -> None:
    """Give up what these dead processes were adding."""
    held = sa.update(references).where(references.c.expires_at > 0, references.c.name.in_(processes))
    tx.execute(held.values(_RELEASED))


def owned_by(tx: sa.Connection, owner: str) -> dict[str, StoredFile]:
    """All files of one model, dataset or job, by name."""
    rows = tx.execute(_OWNED, {"of_owner": owner})
    return {name: StoredFile(*file) for *file, name in rows}


def find(tx: sa.Connection, owner: str, name: str) -> StoredFile | None:
    """The owner's file of that name, if it has one."""
    row = tx.execute(_FIND, {"of_owner": owner, "of_name": name}).first()
    return StoredFile(*row) if row else None


def bytes_of(tx: sa.Connection, project: str) -> int:
    """The size of a project's files.

    Shared content counts for each owner, so the sum reveals nothing of other projects.
    """
    return int(tx.scalar(_BYTES, {"project": project}) or 0)


def _at(sha256: str, location: str) -> sa.ColumnElement[bool]:
    return sa.and_(references.c.sha256 == sha256, references.c.location == location)


def _drop(tx: sa.Connection, sha256: str, location: str, which: sa.ColumnElement[bool]) -> None:
    """Drop some of a file's references. With its last, the file is dead."""
    of_this_file = _at(sha256, location)
    draw_on_reserve(tx)
    lock(tx, sha256)
    tx.execute(sa.delete(references).where(of_this_file, which))
    if not tx.scalar(sa.select(sa.exists().where(of_this_file))):
        tx.execute(sa.insert(dead_files).values(location=location))
