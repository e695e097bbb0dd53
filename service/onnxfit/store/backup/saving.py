"""Makes a backup beside a running service.

The files are copied first, with nothing held, so that the service frees space as ever. Then one short transaction
takes the snapshot of the rows, and puts a hold on the few files of that snapshot that are not copied yet.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import sqlalchemy as sa

from onnxfit.errors import Conflict, InvalidInput, NotFound, listed
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.backup import copying, layout
from onnxfit.store.backup.copying import OWNED, PLAIN_TABLES
from onnxfit.store.blobs.references import hold, release
from onnxfit.store.blobs.storage import Content, StoredFile, sync, write_blocks
from onnxfit.store.db import tables
from onnxfit.store.db.database import url_of
from onnxfit.store.db.migrate import known_revisions, migrate, revision_of
from onnxfit.store.db.queries import new_id
from onnxfit.store.db.tables import file_references as references
from onnxfit.store.misplaced import find_misplaced

_HOLD_SECONDS = 7 * 24 * 3600  # matters only if the backup dies, and no process on its machine notices


def back_up(settings: Settings, destination: Path) -> layout.Contents:
    """Write a backup to the new folder `destination`. The folder appears whole or not at all."""
    with copying.explaining_failures("No backup was made."):
        if os.path.lexists(destination):
            raise Conflict(f"{destination} exists already. Name a new folder, so that no earlier backup is lost.")
        revision = _current_revision(settings)
        with Store(settings) as store, _atomic_folder(destination) as folder:
            contents = _write_backup(folder, store)
            manifest = layout.Manifest(
                format=layout.FORMAT,
                schema_revision=revision,
                onnxfit_version=version("onnxfit"),
                created_at=datetime.now(UTC),
                database=Content.of(folder / layout.DATABASE),
                contents=contents,
            )
            (folder / layout.MANIFEST).write_text(manifest.model_dump_json(indent=2))
    return contents


def _current_revision(settings: Settings) -> str:
    """The database's schema revision, which must be this release's.

    It is checked first, since opening the store would make a missing database, or migrate one that an older service
    uses.
    """
    place = find_misplaced(settings) or settings.database
    url = url_of(place)
    revision = None
    if url.drivername != "sqlite" or Path(str(url.database)).exists():
        with copying.opened(place) as database, database.read() as tx:
            revision = revision_of(tx)
    if revision is None:
        raise NotFound(
            f"There is no onnxfit database in {url.database!r}. Give the service's --data-dir or ONNXFIT_DATABASE_URL."
        )
    if revision != known_revisions()[0]:
        raise Conflict(
            f"The database has schema {revision!r}, from an older onnxfit. Back it up with that release, whose backups "
            "this one restores; or start `onnxfit serve`, which migrates it."
        )
    return revision


@contextmanager
def _atomic_folder(destination: Path) -> Iterator[Path]:
    """Yield a private temporary folder, and rename it to `destination` once all in it is on the disk."""
    destination = destination.absolute()
    destination.parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f".{destination.name[:100]}.partial-", dir=destination.parent))
    try:
        yield folder
        for path in [*folder.rglob("*"), folder]:
            path.chmod(0o700 if path.is_dir() else 0o600)
            sync(path)
        folder.rename(destination)
        sync(destination.parent)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _write_backup(folder: Path, store: Store) -> layout.Contents:
    """Copy the stored files and the rows into `folder`."""
    copies = folder / layout.FILES
    copies.mkdir()
    with store.database.read() as tx:
        present = _owned_files(tx)
    copied = set()
    for file in present:
        if _copy_file(store, file, copies):  # one that fails may just have been deleted; the snapshot will tell
            copied.add(file.sha256)

    with _snapshot(store, copied) as (snapshot, wanted), copying.opened(folder / layout.DATABASE) as database:
        migrate(database)
        with snapshot, database.write() as tx:
            for table in PLAIN_TABLES:
                copying.copy_rows(snapshot, tx, table)
            copying.copy_rows(snapshot, tx, references, OWNED)
        with database.read() as tx:
            for file in wanted:
                if file.sha256 not in copied and not _copy_file(store, file, copies):
                    raise _lost_file_error(tx, store, file)
            counts = {
                table.name: tx.execute(sa.select(sa.func.count()).select_from(table)).scalar_one()
                for table in (tables.models, tables.datasets, tables.jobs)
            }
    for sha256 in copied - {file.sha256 for file in wanted}:
        (copies / sha256).unlink()
    return layout.Contents(**counts, files=len(wanted), file_bytes=sum(file.size_bytes for file in wanted))


@contextmanager
def _snapshot(store: Store, copied: set[str]) -> Iterator[tuple[sa.Connection, list[StoredFile]]]:
    """Yield a transaction that sees one moment, and the files of that moment.

    Those that are not `copied` yet are held until the block ends.
    """
    with ExitStack() as stack:
        snapshot = stack.enter_context(store.database.engine.connect())
        holders: list[str] = []
        stack.callback(_release, store, holders)
        # While this lasts no reference can change, so the snapshot names no other files than those found here.
        with store.database.write() as tx:
            if tx.dialect.name == "postgresql":
                snapshot.execution_options(isolation_level="REPEATABLE READ")
                tx.exec_driver_sql("SET LOCAL lock_timeout = '5s'")  # the service's writes wait behind it
                tx.exec_driver_sql(f"LOCK TABLE {references.name} IN SHARE ROW EXCLUSIVE MODE")
            copying.allow_a_long_transaction(snapshot)
            wanted = _owned_files(snapshot)
            for file in wanted:
                if file.sha256 not in copied:
                    holders.append(new_id("hold"))
                    hold(tx, file, holders[-1], store.scratch.share.name, _HOLD_SECONDS)
        yield snapshot, wanted


def _release(store: Store, holders: list[str]) -> None:
    with store.database.write() as tx:
        for holder in holders:
            release(tx, holder)
    store.files.collect()


def _owned_files(tx: sa.Connection) -> list[StoredFile]:
    """The files that models, datasets and jobs own, with each content once."""
    rows = tx.execute(sa.select(references.c.sha256, references.c.size_bytes, references.c.location).where(OWNED))
    return list({row.sha256: StoredFile(*row) for row in rows}.values())


def _copy_file(store: Store, file: StoredFile, copies: Path) -> bool:
    """Copy a stored file into the backup. Returns False if it is missing or damaged."""
    with suppress(FileNotFoundError):
        if write_blocks(store.files.blocks(file), copies / file.sha256).sha256 == file.sha256:
            return True
    (copies / file.sha256).unlink(missing_ok=True)
    return False


def _lost_file_error(tx: sa.Connection, store: Store, file: StoredFile) -> InvalidInput:
    """The error for a file that the backup needs and cannot copy. It names the file's owners."""
    owners = tx.execute(sa.select(references.c.owner, references.c.name).filter_by(sha256=file.sha256)).all()
    store.files.require_storage()
    path = store.files.path(file)
    fault = "does not have its hash"
    try:
        next(store.files.blocks(file), None)
    except FileNotFoundError:
        fault = "is missing (is ONNXFIT_STORAGE_URL the service's?)"
    return InvalidInput(
        f"No backup was made: {path} {fault}. It is the {owners[0].name} of {listed(row.owner for row in owners)}. "
        "Put the file back from an earlier backup, or delete what uses it.",
        "file_damaged",
    )
