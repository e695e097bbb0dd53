"""Folders for work in progress, on the storage's file system so that results can be moved into it."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Scratch:
    """One process's share of `root`. It keeps that locked, so an unlocked share is what a dead process left."""

    def __init__(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True)
        with (root / "lock").open("a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)  # or another's sweep could take this share before it is locked
            for share in root.glob("process-*"):
                _remove_if_abandoned(share)
            self.share = Path(tempfile.mkdtemp(prefix="process-", dir=root))
            self._lock = (self.share / "lock").open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX)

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
        folder = Path(tempfile.mkdtemp(dir=self.share))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self.share, ignore_errors=True)
        self._lock.close()


def _remove_if_abandoned(share: Path) -> None:
    with suppress(OSError), (share / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(share)
