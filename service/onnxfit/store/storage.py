"""Files on a local disk, named by the hash of their content."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Content:
    sha256: str
    size_bytes: int

    @classmethod
    def of(cls, file: Path) -> Self:
        with file.open("rb") as stream:
            return cls(hashlib.file_digest(stream, "sha256").hexdigest(), file.stat().st_size)


class LocalStorage:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def path(self, sha256: str) -> Path:
        return self._folder / sha256[:2] / sha256

    def put(self, file: Path, sha256: str) -> None:
        """Move `file` in from the same file system. Even after a power cut it is there whole or not at all."""
        target = self.path(sha256)
        if not target.parent.exists():
            target.parent.mkdir(exist_ok=True)
            _sync(self._folder)
        _sync(file)
        file.replace(target)
        _sync(target.parent)

    def remove(self, sha256: str) -> None:
        self.path(sha256).unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
