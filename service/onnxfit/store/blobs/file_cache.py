"""This machine's cache of stored files, by content hash and within a size limit. The least recently used go first.

Whoever uses a copy has a hard link to it in a scratch folder. So the count of links tells which are in use, also after
a crash, and nothing that happens here can take a file from its user.
"""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxfit.store.blobs.storage import Content, sync

_PAUSE_SECONDS = 0.02


class FileCache:
    """A folder of copies that the processes of one machine share."""

    def __init__(self, folder: Path, most_bytes: int, stall_seconds: float) -> None:
        self._copies = folder / "copies"
        self._locks = folder / "locks"
        self._most_bytes = most_bytes
        self._stall_seconds = stall_seconds
        self._copies.mkdir(parents=True, exist_ok=True)
        self._locks.mkdir(parents=True, exist_ok=True)

    def link(self, sha256: str, target: Path) -> bool:
        """Make `target` a hard link to the cached copy. Returns False if there is none."""
        try:
            os.link(self._copies / sha256, target)
        except FileNotFoundError:
            return False
        _note_use(target)
        return True

    def admit(self, file: Path, content: Content) -> None:
        """Add `file` to the cache as a hard link, if it fits beside the copies that are in use."""
        if content.size_bytes > self._most_bytes:
            return
        with suppress(OSError):  # as on a full disk, or one without hard links
            sync(file)
            with self._locked("admission", lambda: None):
                self.discard(content.sha256)
                if self._shrink_to(self._most_bytes - content.size_bytes):
                    _note_use(file)
                    os.link(file, self._copies / content.sha256)

    def discard(self, sha256: str) -> None:
        (self._copies / sha256).unlink(missing_ok=True)

    def drop_unused(self) -> None:
        for copy, status in self._listing():
            if status.st_nlink == 1:
                self.discard(copy.name)

    @contextmanager
    def filling(self, content: Content, meanwhile: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Wait for any other download of this content, and keep later ones waiting while the block lasts.

        It yields a function to call after each downloaded block, which shows the waiters that this one has not stalled.
        """
        if content.size_bytes > self._most_bytes:
            yield lambda: None
            return
        with self._locked(content.sha256, meanwhile) as show_progress:
            try:
                yield show_progress
            finally:  # at worst, a newcomer and a waiter then both download the file
                (self._locks / content.sha256).unlink(missing_ok=True)

    @contextmanager
    def _locked(self, name: str, meanwhile: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Hold the lock of that name, and yield a function that shows progress by touching its file.

        It goes ahead without the lock once the holder has shown no progress for a while, since that may be frozen.
        """
        with (self._locks / name).open("a") as lock:
            last_progress = None
            give_up_at = float("inf")
            while time.monotonic() < give_up_at:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                progress = os.fstat(lock.fileno()).st_mtime_ns
                if progress != last_progress:
                    last_progress = progress
                    give_up_at = time.monotonic() + self._stall_seconds
                meanwhile()
                time.sleep(_PAUSE_SECONDS)
            yield lambda: os.utime(lock.fileno())

    def _shrink_to(self, size: int) -> bool:
        """Evict unused copies until the cache holds at most `size` bytes.

        If that cannot be, evict none and return False.
        """
        listing = self._listing()
        unused = [(copy, status) for copy, status in listing if status.st_nlink == 1]
        excess = sum(status.st_size for _, status in listing) - size
        if excess > sum(status.st_size for _, status in unused):
            return False
        for copy, status in sorted(unused, key=lambda entry: entry[1].st_atime_ns):
            if excess > 0:
                self.discard(copy.name)
                excess -= status.st_size
        return True

    def _listing(self) -> list[tuple[Path, os.stat_result]]:
        listing = []
        for copy in self._copies.iterdir():
            with suppress(FileNotFoundError):
                listing.append((copy, copy.stat()))
        return listing


def _note_use(file: Path) -> None:
    """Mark a copy as just used.

    That goes in its access time, since a new modification time would have it hashed again.
    """
    os.utime(file, ns=(time.time_ns(), file.stat().st_mtime_ns))
