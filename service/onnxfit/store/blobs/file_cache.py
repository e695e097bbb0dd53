"""One machine's copies of stored files, by content hash and within a bound. The least recently used go first.

Whoever uses a copy has a hard link to it in a scratch folder. So the count of links tells which are in use, also
after a crash, and nothing that happens here can take a file from its user.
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
    def __init__(self, folder: Path, most_bytes: int, stall_seconds: float) -> None:
        self._copies, self._locks = folder / "copies", folder / "locks"
        self._most_bytes, self._stall_seconds = most_bytes, stall_seconds
        for each in (self._copies, self._locks):
            each.mkdir(parents=True, exist_ok=True)

    def link(self, sha256: str, target: Path) -> bool:
        """False if there is no copy."""
        try:
            os.link(self._copies / sha256, target)
        except FileNotFoundError:
            return False
        _note_use(target)
        return True

    def admit(self, file: Path, content: Content) -> None:
        """Keep a link to `file`, if it fits beside the copies that are in use."""
        if content.size_bytes > self._most_bytes:
            return
        with suppress(OSError):  # as on a full disk, or one without hard links
            sync(file)
            with self._turn("admission", lambda: None):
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
        """Wait for any other download of this content. Yields what to call for each block of one's own."""
        if content.size_bytes > self._most_bytes:
            yield lambda: None
            return
        with self._turn(content.sha256, meanwhile) as show_progress:
            try:
                yield show_progress
            finally:  # at worst, one who comes now downloads beside one who has waited
                (self._locks / content.sha256).unlink(missing_ok=True)

    @contextmanager
    def _turn(self, name: str, meanwhile: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Goes ahead without the lock once its holder has stalled, since that one may be frozen."""
        with (self._locks / name).open("a") as lock:
            seen, give_up_at = None, float("inf")
            while time.monotonic() < give_up_at:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if seen != (seen := os.fstat(lock.fileno()).st_mtime_ns):
                    give_up_at = time.monotonic() + self._stall_seconds
                meanwhile()
                time.sleep(_PAUSE_SECONDS)
            yield lambda: os.utime(lock.fileno())

    def _shrink_to(self, size: int) -> bool:
        """Removes nothing if that cannot be reached."""
        listing = self._listing()
        unused = [(copy, status) for copy, status in listing if status.st_nlink == 1]
        excess = sum(status.st_size for _, status in listing) - size
        if excess > sum(status.st_size for _, status in unused):
            return False
        for copy, status in sorted(unused, key=lambda each: each[1].st_atime_ns):
            if excess > 0:
                self.discard(copy.name)
                excess -= status.st_size
        return True

    def _listing(self) -> list[tuple[Path, os.stat_result]]:
        found = []
        for copy in self._copies.iterdir():
            with suppress(FileNotFoundError):
                found.append((copy, copy.stat()))
        return found


def _note_use(file: Path) -> None:
    """In the time of access, since that of modification tells whether it must be hashed again."""
    os.utime(file, ns=(time.time_ns(), file.stat().st_mtime_ns))
