"""Folders for work in progress, on the storage's file system so that results can be moved into it."""

import errno
import fcntl
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnxfit.errors import StorageFull
from onnxfit.store.blobs.reserve import KEPT_FREE


class Scratch:
    """This process's scratch space: its own folder under `root`, called its share.

    The process keeps its share locked, so an unlocked one is what a dead process left.
    """

    def __init__(self, root: Path) -> None:
        self.make_room: Callable[[], None] = lambda: None  # with a bucket, `Store` makes this drop unused cached files
        self.share = root / f"process-{secrets.token_hex(6)}"
        self._locks = ExitStack()
        self._ensure_share()

    def sweep(self, forget: Callable[[list[str]], object]) -> None:
        """Remove the shares of dead processes, and pass their names to `forget`.

        A share is emptied at once, but stays until `forget` has returned, so that a later sweep can try again.
        """
        with (self.share.parent / "lock").open("a") as root_lock:
            try:
                fcntl.flock(root_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # another process is sweeping, or is about to
                return
            others = [share for share in self.share.parent.glob("process-*") if share != self.share]
            dead = [share for share in others if _empty_if_abandoned(share)]
        if dead:
            forget([share.name for share in dead])
        for share in dead:
            shutil.rmtree(share, ignore_errors=True)

    def free_bytes(self) -> int:
        self._ensure_share()
        return shutil.disk_usage(self.share).free

    def require_room(self, size: int) -> None:
        """Raise `StorageFull` unless `size` more bytes fit, after dropping cached files if need be.

        Some space is kept free, since deleting takes a write to the database, which may be on this disk.
        """
        if self.free_bytes() < size + KEPT_FREE:
            self.make_room()
        if (free := self.free_bytes()) < size + KEPT_FREE:
            raise StorageFull(f"{StorageFull.advice} It has {free:,} bytes free, and keeps {KEPT_FREE:,} in reserve.")

    def probe(self) -> None:
        """Raise unless a file can be written. It tries one, since a quota does not show in the free space."""
        self.require_room(0)
        with tempfile.TemporaryFile(dir=self.share, buffering=0) as file:
            file.write(b"probe")

    def has_room(self) -> bool:
        """Whether the disk has room. Other faults do not count as a lack of it."""
        try:
            self.probe()
        except StorageFull:
            return False
        except OSError as error:
            return error.errno not in (errno.ENOSPC, errno.EDQUOT)
        return True

    def is_in_use(self, name: str) -> bool:
        """Whether the process with the share of that name lives, even if in another container."""
        with suppress(OSError), (self.share.parent / name / "lock").open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """An empty private folder, removed on leaving."""
        self._ensure_share()
        with self.place() as folder:
            folder.mkdir(mode=0o700)
            yield folder

    @contextmanager
    def place(self) -> Iterator[Path]:
        """A path for a folder that is not made yet, and is removed on leaving.

        Unlike `folder`, it works on a full disk.
        """
        folder = self.share / f"tmp{secrets.token_hex(6)}"
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self.share, ignore_errors=True)
        self._locks.close()

    def _ensure_share(self) -> None:
        """Make and lock the share, unless it exists. A cleaner, or a user in need of room, may have removed it."""
        if (self.share / "lock").exists():
            return
        self.share.parent.mkdir(parents=True, exist_ok=True)
        with (self.share.parent / "lock").open("a") as root_lock:
            fcntl.flock(root_lock, fcntl.LOCK_EX)  # or another's sweep could take this share before it is locked
            if not (self.share / "lock").exists():
                self.share.mkdir(mode=0o700, exist_ok=True)
                fcntl.flock(self._locks.enter_context((self.share / "lock").open("a")), fcntl.LOCK_EX)


def _empty_if_abandoned(share: Path) -> bool:
    """Empty a share if its process is dead, and return whether it was.

    That frees its space even while the database is away, or full.
    """
    with suppress(OSError), (share / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for entry in share.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        return True
    return False
