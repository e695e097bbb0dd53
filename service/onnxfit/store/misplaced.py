"""Finds a database that an earlier release put outside its data directory, and moves it in.

That release read the directory's path as a URL. So `why? one` had its database in the file `why` beside it, and
`My%20Data` in the folder `My Data`, which may as well be a data directory with a database of its own.
"""

import fcntl
import glob
import logging
import os
import shlex
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from onnxfit.errors import Conflict
from onnxfit.settings import Settings
from onnxfit.store.blobs.storage import sync

log = logging.getLogger(__name__)

_LOCK_SECONDS = 1  # enough for a process that only looks at the file
_NOT_A_DATABASE_OF_OURS = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CANTOPEN)


def find_misplaced(settings: Settings) -> Path | None:
    """Find the data directory's database if it lies outside.

    Raises `Conflict` where only a person can tell which it is.
    """
    home = settings.database
    # The earlier release always made the data directory, so a new one has no database anywhere.
    if not isinstance(home, Path) or not home.parent.is_dir():
        return None
    databases = [file for file in _misread_paths(home) if _belongs_to(settings, home, file)]
    if databases and home.exists():
        databases.append(home)
    if len(databases) > 1:
        raise Conflict(
            f"Both {_quoted(databases[0])} and {_quoted(databases[1])} are databases of the data directory "
            f"{_quoted(home.parent)}, since an earlier onnxfit misread its name. Stop every onnxfit that uses them, "
            "and move the one that you do not want away, with its -wal and -shm files.",
            "ambiguous_database",
        )
    return databases[0] if databases else None


def move_misplaced_home(settings: Settings) -> None:
    """Move a misplaced database into its data directory. Any number of processes may try at once."""
    home = settings.database
    if not isinstance(home, Path) or not home.parent.is_dir() or not _misread_paths(home):
        return
    with _locked_folder(home.parent):
        if file := find_misplaced(settings):
            _move(file, home)
            log.warning("The database was moved from %s, where an earlier onnxfit had put it, to %s", file, home)


def _misread_paths(home: Path) -> list[Path]:
    """The existing files that the earlier release may have used in place of `home`.

    SQLAlchemy cut the path at `?`, decoded `%` from its version 2.1 on, and dropped `..` without following links.
    """
    cut = str(home).partition("?")[0]
    places = {os.path.realpath(os.path.normpath(text)) for text in (cut, unquote(cut)) if "\0" not in text}
    places.discard(os.path.realpath(home))
    return [Path(place) for place in sorted(places) if os.path.isfile(place)]  # noqa: PTH113 - it may be unreadable


def _belongs_to(settings: Settings, home: Path, file: Path) -> bool:
    """Whether `file` is this data directory's database. Raises `Conflict` if it could as well be another's.

    A database that a service has run on has its storage's id, which is proof if that storage lies in the data
    directory.
    """
    storage_ids = _storage_ids_in(file)
    if storage_ids is None:
        return False
    if storage_ids and not settings.bucket_url and _id_of(settings.storage_folder) not in storage_ids:
        return False
    others = _other_owners(file, home)
    is_proven = bool(storage_ids) and not settings.storage_url
    if is_proven:
        others = [other for other in others if _id_of(other / "storage") in storage_ids]
    if home.exists():
        return is_proven and not others
    if others:
        raise Conflict(
            f"The database {_quoted(file)} may be that of {_quoted(home.parent)}, whose name an earlier onnxfit "
            f"misread, or that of {_quoted(others[0])}. If it is the first's, stop every onnxfit that uses it, and "
            f"move it to {_quoted(home)}, and its -wal file, if any, to {home.name}-wal beside that. If not, start a "
            f"new one: touch {_quoted(home)}",
            "ambiguous_database",
        )
    return True


def _other_owners(file: Path, home: Path) -> list[Path]:
    """Other folders that may be, or hold, a data directory whose database is `file`."""
    others = sorted(file.parent.glob(f"{glob.escape(file.name)}[?]*"))
    if file.name == home.name:
        others.append(file.parent)
    return [other for other in others if other.is_dir() and not other.samefile(home.parent)]


def _storage_ids_in(file: Path) -> list[str] | None:
    """The storage ids in a SQLite file, or None if it is not a database of onnxfit's."""
    try:
        with _connected(file) as database:
            return [id for (id,) in database.execute("SELECT id FROM storage_ids")]
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode in _NOT_A_DATABASE_OF_OURS:
            return None
        raise Conflict(
            f"{_quoted(file)} may be this data directory's database, where an earlier onnxfit put it, but it cannot be "
            f"read: {error}."
        ) from error


def _id_of(storage: Path) -> str | None:
    with suppress(OSError):
        return (storage / "id").read_text(errors="replace").strip()
    return None


def _move(file: Path, home: Path) -> None:
    """Move a database by copying it, which takes in the WAL and may cross file systems.

    The original is removed once the copy is on the disk.
    """
    draft = home.with_name(f"{home.name}.moving")
    try:
        with _connected(file) as original:
            # Even an idle connection keeps a lock on a database with a WAL, so this fails while any other is open.
            original.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
            _remove(draft)
            draft.touch(mode=0o600)
            with _connected(draft) as copy:
                original.backup(copy)
            sync(draft)
            draft.rename(home)
            sync(home.parent)
            _remove(file)
    except sqlite3.DatabaseError as error:
        _remove(draft)
        cause = str(error)
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            cause = "another process has it open. Stop that one, and try again"
        raise Conflict(
            f"An earlier onnxfit put this data directory's database in {_quoted(file)}. It cannot be moved to "
            f"{_quoted(home)}: {cause}."
        ) from error


def _remove(database: Path) -> None:
    for suffix in ("", "-wal", "-shm", "-journal"):
        Path(f"{database}{suffix}").unlink(missing_ok=True)


def _connected(file: Path) -> AbstractContextManager[sqlite3.Connection]:
    """Connect to a SQLite file, without creating it if it is missing."""
    return closing(sqlite3.connect(f"{file.resolve().as_uri()}?mode=rw", timeout=_LOCK_SECONDS, uri=True))


@contextmanager
def _locked_folder(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))
