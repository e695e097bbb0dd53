"""The interface of a storage, and its implementation on a local disk.

A file's location begins with its content's hash.
"""

import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, Self

_BLOCK_BYTES = 2**20
# Hashing a large dataset takes as long as an epoch, so one that is unchanged is hashed at most once a day.
_TRUSTED_FROM_BYTES = 2**24
_TRUSTED_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Content:
    """A file's content, identified by its hash and its size."""

    sha256: str
    size_bytes: int

    @classmethod
    def of(cls, file: Path, meanwhile: Callable[[], None] = lambda: None) -> Self:
        """Hash a file. `meanwhile` is called between blocks, and may raise."""
        digest = hashlib.sha256()
        for block in read_blocks(file):
            digest.update(block)
            meanwhile()
        return cls(digest.hexdigest(), file.stat().st_size)


@dataclass(frozen=True)
class StoredFile(Content):
    """Content that is in the storage."""

    location: str  # its name in the storage


@dataclass(frozen=True)
class FileUse:
    """The options for fetching a stored file."""

    meanwhile: Callable[[], None] = lambda: None  # is called between blocks, and may raise
    keep_copy: bool = True  # whether this machine may need it again
    by_size_alone: bool = False  # if the file is on this machine already, check its size and skip the hash


class Storage(Protocol):
    """Where stored files are kept: `LocalStorage` or `ObjectStorage`."""

    is_remote: bool
    id_place: str  # the path or URL of its id, for messages

    def read_id(self) -> str | None: ...

    def offer_id(self, id: str) -> None:
        """Write the storage's id, unless it has one already."""

    def path(self, location: str) -> Path | str:
        """The file's path or URL, for messages."""

    def has_files(self) -> bool: ...

    def put(self, file: Path, stored: StoredFile, keep_copy: bool) -> None:
        """Move `file` in from the scratch folder. Even after a power cut it is there whole or not at all."""

    def blocks(self, file: StoredFile) -> Iterator[bytes]:
        """Read a file from the storage itself, never from a cached copy, and without checking its hash."""

    def fetch(self, file: StoredFile, folder: Path, use: FileUse) -> Path | None:
        """Get a checked local path, valid while the scratch folder `folder` lasts.

        None if the file is damaged or missing.
        """

    def remove(self, location: str) -> None: ...


class HashChecker:
    """Checks local files against their hashes. A large file that has passed is trusted for a day, unless it changes."""

    def __init__(self, changed_at: Callable[[os.stat_result], int]) -> None:
        self._changed_at = changed_at
        self._trusted: dict[tuple[str, int, int], float] = {}  # until when

    def is_intact(self, path: Path, content: Content, use: FileUse) -> bool:
        digest = hashlib.sha256()
        try:
            with path.open("rb", buffering=0) as stream:
                status = os.fstat(stream.fileno())
                if status.st_size != content.size_bytes:
                    return False
                if use.by_size_alone or time.monotonic() < self._trusted.get(self._identity(status, content), 0):
                    return True
                while block := stream.read(_BLOCK_BYTES):
                    digest.update(block)
                    use.meanwhile()
        except FileNotFoundError:
            return False
        is_intact = digest.hexdigest() == content.sha256
        if is_intact:
            self.trust(status, content)
        return is_intact

    def trust(self, status: os.stat_result, content: Content) -> None:
        """Note that a file has this content, so that it need not be hashed again soon."""
        if content.size_bytes >= _TRUSTED_FROM_BYTES:
            now = time.monotonic()
            lasting = {identity: until for identity, until in self._trusted.copy().items() if now < until}
            self._trusted = lasting | {self._identity(status, content): now + _TRUSTED_SECONDS}

    def _identity(self, status: os.stat_result, content: Content) -> tuple[str, int, int]:
        return content.sha256, status.st_ino, self._changed_at(status)


class LocalStorage:
    """A storage in a folder, which may be a network share. Its files are read in place."""

    is_remote = False

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "files"
        self._id_file = folder / "id"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._checker = HashChecker(changed_at=lambda status: status.st_ctime_ns)
        self.id_place = str(self._id_file)

    def read_id(self) -> str | None:
        try:
            return self._id_file.read_text(errors="replace").strip()
        except FileNotFoundError:
            return None

    def offer_id(self, id: str) -> None:
        with self._id_file.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not self.read_id():
                file.write(f"{id}\n")
        sync(self._id_file)
        sync(self._id_file.parent)

    def path(self, location: str) -> Path:
        return self._folder / location[:2] / location

    def has_files(self) -> bool:
        return any(path.is_file() for path in self._folder.rglob("*"))

    def put(self, file: Path, stored: StoredFile, keep_copy: bool) -> None:
        target = self.path(stored.location)
        if not target.parent.exists():
            target.parent.mkdir(exist_ok=True)
            sync(self._folder)
        if file.exists() or not target.exists():  # else an earlier call failed only after the move
            sync(file)
            file.replace(target)
            self._checker.trust(target.stat(), stored)  # its hash has just been taken
        sync(target.parent)

    def blocks(self, file: StoredFile) -> Iterator[bytes]:
        return read_blocks(self.path(file.location))

    def fetch(self, file: StoredFile, folder: Path, use: FileUse) -> Path | None:
        path = self.path(file.location)
        return path if self._checker.is_intact(path, file, use) else None

    def remove(self, location: str) -> None:
        self.path(location).unlink(missing_ok=True)


def read_blocks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            yield block


def write_blocks(blocks: Iterable[bytes], target: Path) -> Content:
    """Write blocks to a new file that other users cannot read, and return its hash and size."""
    digest = hashlib.sha256()
    with open(target, "xb", opener=partial(os.open, mode=0o600)) as stream:
        for block in blocks:
            digest.update(block)
            stream.write(block)
        return Content(digest.hexdigest(), stream.tell())


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
