"""Files that are ready to be sent, and the multipart parts that stream them."""

import hashlib
import io
import os
import shutil
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import IO, Any

from onnxfit.errors import InvalidInput

FileSource = str | os.PathLike[str] | bytes | IO[bytes]
_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Staged:
    """A file that is ready to upload. It is a regular file, so that it can be read again for a retry."""

    name: str
    path: Path
    companions: tuple[tuple[str, "Staged"], ...] = ()  # the files that go with a model, each with its part's name
    following: tuple["Staged", ...] = ()  # the data files whose rows come after this one's

    def __fspath__(self) -> str:
        return str(self.path)

    def parts(self, field: str) -> list[tuple[str, "Staged"]]:
        """List the multipart parts to send: this file and the following ones under `field`, then its companions."""
        return [(field, self), *((field, staged) for staged in self.following), *self.companions]

    def digest(self) -> str:
        """Hash the file's content, and that of the files that go with it."""
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        for field, staged in self.parts("data")[1:]:
            digest.update(f"{field} {staged.digest()}".encode())
        return digest.hexdigest()


def is_file_source(source: object) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read")


def stage_file(source: Any, what: str, default_name: str, scratch: Path) -> Staged:
    """Stage a path, bytes or an open file. All but a regular file's path is copied into `scratch`."""
    if isinstance(source, str | os.PathLike):
        return _stage_path(Path(source).expanduser(), what, scratch)
    staged = new_file(default_name, scratch)
    try:
        with staged.path.open("wb") as copy:
            shutil.copyfileobj(source if hasattr(source, "read") else io.BytesIO(source), copy)
    except TypeError:
        raise InvalidInput(f"The {what} must be a path, bytes, or a file that is open in binary mode.") from None
    return staged


def new_file(name: str, scratch: Path) -> Staged:
    """Reserve a path in `scratch` for a file that will be uploaded as `name`."""
    return Staged(name, Path(mkdtemp(dir=scratch), "content"))


def _stage_path(path: Path, what: str, scratch: Path) -> Staged:
    name = os.fsencode(path.name).decode(errors="replace")
    try:
        with path.open("rb") as file:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                return Staged(name, path)
            return stage_file(file, what, name, scratch)  # a pipe can be read only once
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInput(f"The {what} {str(path)[:300]!r} cannot be read: {cause}.", "unreadable_file") from None


class MultipartFiles:
    """The file parts of one request. `on_progress` gets the bytes sent so far, and the total."""

    def __init__(self, parts: Iterable[tuple[str, Staged]], on_progress: Callable[[int, int], None]) -> None:
        self._on_progress = on_progress
        self._readers = [(field, staged.name, _Reader(staged.path, self._advance)) for field, staged in parts]
        self._sent = 0
        self._size = sum(reader.size for _, _, reader in self._readers)

    @property
    def files(self) -> list[tuple[str, tuple[str | None, Any, str]]]:
        return [(field, (name, reader, "application/octet-stream")) for field, name, reader in self._readers]

    def _advance(self, count: int) -> None:
        if self._sent >= self._size:  # a retry sends everything again
            self._sent = 0
        self._sent += count
        self._on_progress(min(self._sent, self._size), self._size)


class _Reader(io.RawIOBase):
    """Reads a file without keeping it open between reads, since a model may have thousands of data files."""

    def __init__(self, path: Path, advance: Callable[[int], None]) -> None:
        self._path, self._advance = path, advance
        self.size = path.stat().st_size
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        """Read the next block. It may be larger than `size`, since httpx asks for little and sends whatever it gets."""
        left = self.size - self._position
        wanted = left if size < 0 else min(max(size, _BLOCK_BYTES), left)
        with self._path.open("rb") as file:
            if os.fstat(file.fileno()).st_size != self.size:
                raise InvalidInput(f"The file {str(self._path)!r} changed while it was being sent.", "unreadable_file")
            file.seek(self._position)
            block = file.read(wanted)
        self._position += len(block)
        if block:
            self._advance(len(block))
        return block
