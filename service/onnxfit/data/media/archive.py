"""Opens a zip or a tar, checks its entries, and reads its files in any order.

Nothing is ever written to disk under a name from the archive.
"""

import gzip
import re
import stat
import tarfile
import tempfile
import threading
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, cast

from onnxfit.archives import ENTRY_BYTES, ZIP_DAMAGE, check_unpacked_size, open_zip
from onnxfit.data.tables.text_file import GZIP, decoded, head_of
from onnxfit.errors import InvalidDataset, TooLarge, first_line

_DAMAGE = (*ZIP_DAMAGE, tarfile.TarError, gzip.BadGzipFile)
_JUNK = ("__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir", "$recycle.bin")
_LARGEST_READ = 2**30
_LONGEST_PADDING = 2**24
_LONGEST_PATH = 1024
_LONGEST_TAR_HEADERS = 2**16
_CHUNK_BYTES = 2**20
_UTF8_FLAG = 0x800


@dataclass(frozen=True)
class ArchiveMember:
    """A regular file in an archive."""

    path: str
    size: int
    open: Callable[[], IO[bytes]]


class Archive:
    """An open zip or tar. `members` are its regular files by path, without the junk that operating systems add."""

    def __init__(self, most_bytes: int) -> None:
        self.members: dict[str, ArchiveMember] = {}
        self.most_bytes = most_bytes
        self._unpacked = 0
        self._lock = threading.Lock()  # the members share one file

    def read(self, path: str, most: int | None = None) -> bytes:
        """Read a member, or at `most` that many of its first bytes."""
        member = self.members[path]
        size = member.size if most is None else min(most, member.size)
        if size > _LARGEST_READ:
            raise TooLarge(f"The file {path!r} has {size:,} bytes. One in an archive may have {_LARGEST_READ:,}.")
        try:
            with self._lock, member.open() as file:
                content = file.read(size)
        except _DAMAGE as error:
            raise InvalidDataset(f"The file {path!r} cannot be unpacked: {first_line(error)}.") from None
        if len(content) != size:
            raise InvalidDataset(f"The file {path!r} is shorter than the archive says.")
        return content

    def text(self, path: str, largest: int) -> str:
        """Read a member as text, in whichever encoding it has. Refuses one of more than `largest` bytes."""
        size = self.members[path].size
        if size > largest:
            raise TooLarge(f"The file {path!r} has {size:,} bytes. One of its kind may have {largest:,}.")
        try:
            return decoded(self.read(path))
        except UnicodeError:
            raise InvalidDataset(f"The file {path!r} is not valid text. Save it as UTF-8.", "bad_annotation") from None

    def admit(self, name: str, size: int, is_folder: bool, is_file: bool) -> str | None:
        """Check an entry before its content is read. Returns its path, or None if it is to be skipped."""
        if len(name) > _LONGEST_PATH:
            raise InvalidDataset(
                f"The archive's path that begins {name[:100]!r} has over {_LONGEST_PATH:,} characters."
            )
        path = clean_path(name)
        if re.match(r"[/\\]|[A-Za-z]:[/\\]", name) or ".." in path.split("/"):
            raise InvalidDataset(f"The archive's entry {name!r} names a path outside the archive.", "unsafe_archive")
        if not (is_folder or is_file):
            raise InvalidDataset(
                f"The archive's entry {name!r} is a link or a special file. Pack the file itself, as `tar -h "
                "--hard-dereference` does.",
                "unsafe_archive",
            )
        self.count(max(size, ENTRY_BYTES))
        if is_folder or is_junk(path):
            return None
        if path in self.members:
            raise InvalidDataset(f"The archive holds two files called {path!r}.")
        return path

    def add(self, path: str, content: bytes, scratch: Path) -> None:
        """Add a member that was made of others, or taken out of another file. It is kept in the folder `scratch`."""
        self.count(max(len(content), ENTRY_BYTES))
        spool = scratch / "added"
        with spool.open("ab") as file:
            self.members[path] = ArchiveMember(path, len(content), partial(_open_at, spool, file.tell()))
            file.write(content)

    def count(self, size: int) -> None:
        """Count unpacked bytes against the limit, which the whole archive shares."""
        self._unpacked += size
        check_unpacked_size(self._unpacked, self.most_bytes, "The archive")


class _TarSource:
    """A tar file that limits the size of each entry's headers.

    tarfile reads an entry's extended headers whole, however many and however long they claim to be.
    """

    def __init__(self, file: IO[bytes] | gzip.GzipFile) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell
        self.header_bytes = 0

    def read(self, size: int) -> bytes:
        self.header_bytes += size
        if size < 0 or self.header_bytes > _LONGEST_TAR_HEADERS:
            raise tarfile.ReadError(f"an entry's headers take more than {_LONGEST_TAR_HEADERS:,} bytes")
        return self._file.read(size)


def clean_path(name: str) -> str:
    """Normalise a path, so that it has one spelling whichever system wrote it."""
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", "."))


def is_junk(path: str) -> bool:
    """Whether a path is hidden, or junk from an operating system, such as `Thumbs.db`."""
    return any(part.startswith(".") or part.casefold() in _JUNK for part in path.split("/"))


def is_tar(path: Path) -> bool:
    with suppress(*_DAMAGE), _unzipped(path) as file:
        return file.read(tarfile.BLOCKSIZE)[257:265] in (tarfile.POSIX_MAGIC, tarfile.GNU_MAGIC)
    return False


@contextmanager
def open_archive(source: Path, scratch: Path, most_bytes: int) -> Iterator[Archive]:
    """Open a zip or a tar, which may be gzipped. A tar's files are copied into the folder `scratch`."""
    archive = Archive(most_bytes)
    with ExitStack() as stack:
        try:
            if is_tar(source):
                _list_tar(archive, source, stack.enter_context(tempfile.NamedTemporaryFile(dir=scratch)))
            else:
                _list_zip(archive, stack.enter_context(open_zip(source, most_bytes, "The archive")))
        except _DAMAGE as error:
            raise InvalidDataset(f"The archive is damaged or cut short: {first_line(error)}.") from None
        yield archive


def _list_zip(archive: Archive, packed: zipfile.ZipFile) -> None:
    for entry in packed.infolist():
        name = entry.filename
        if not entry.flag_bits & _UTF8_FLAG:
            with suppress(UnicodeError):  # macOS and Info-ZIP write UTF-8 without saying so
                name = name.encode("cp437").decode()
        is_file = stat.S_IFMT(entry.external_attr >> 16) in (0, stat.S_IFREG)
        if path := archive.admit(name, entry.file_size, name.endswith(("/", "\\")), is_file):
            archive.members[path] = ArchiveMember(path, entry.file_size, partial(packed.open, entry))


def _list_tar(archive: Archive, source: Path, spool: IO[bytes]) -> None:
    """Add a tar's files to `archive`. A gzipped tar reads only front to back, so they are copied into `spool`."""
    with _unzipped(source) as file:
        for entry, header_bytes in _tar_entries(file):
            archive.count(max(0, header_bytes - ENTRY_BYTES))
            if path := archive.admit(entry.name, entry.size, entry.isdir(), entry.isfile() and not entry.issparse()):
                archive.members[path] = ArchiveMember(
                    path, entry.size, partial(_open_at, Path(spool.name), spool.tell())
                )
                for start in range(0, entry.size, _CHUNK_BYTES):
                    size = min(_CHUNK_BYTES, entry.size - start)
                    chunk = file.read(size)
                    spool.write(chunk)
                    if len(chunk) < size:
                        raise tarfile.ReadError(f"it ends inside {path!r}")
        # tarfile takes a missing or spoilt header for the end. A true end is followed by zeros alone.
        if not (rest := file.read(_LONGEST_PADDING)) or rest.strip(b"\0"):
            raise tarfile.ReadError("it does not end as a tar does")
    spool.flush()


def _tar_entries(file: IO[bytes] | gzip.GzipFile) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Yield each entry and the size of its headers, with `file` at the start of the entry's content."""
    source = _TarSource(file)
    end = 0  # of the previous entry
    try:
        with tarfile.TarFile(fileobj=cast(IO[bytes], source), encoding="utf-8", errors="replace") as packed:
            while entry := packed.next():
                # Else tarfile would go round in circles, or skip more than was counted.
                start = file.tell()
                if entry.size < 0 or not start <= packed.offset <= start + entry.size + tarfile.BLOCKSIZE:
                    raise ValueError(f"the size of {entry.name[:200]!r} is impossible")
                yield entry, start - end
                source.header_bytes = 0
                end = packed.offset
                packed.members.clear()  # type: ignore[attr-defined]  # it would keep them all
    except (ValueError, IndexError, OverflowError) as error:
        raise tarfile.ReadError(first_line(error)) from None


def _open_at(path: Path, offset: int) -> IO[bytes]:
    file = path.open("rb")
    file.seek(offset)
    return file


def _unzipped(path: Path) -> IO[bytes] | gzip.GzipFile:
    if head_of(path).startswith(GZIP):
        return gzip.open(path)
    return path.open("rb")
