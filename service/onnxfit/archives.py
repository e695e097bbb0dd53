"""Opens compressed uploads within the limit on what they may unpack to.

The members of a zip give no more than their headers say, and the headers no more than the limit.
"""

import copy
import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

from onnxfit.errors import InvalidInput, TooLarge

ENTRY_BYTES = 512  # the least that an archive's entry counts for, so that empty ones cannot go on for ever


def is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def check_unpacked_size(size: int, most_bytes: int, what: str) -> None:
    """Refuse an upload that unpacks past the limit. `size` is the total so far, so call it as you read."""
    if size > most_bytes:
        raise TooLarge(
            f"{what} unpacks to more than {most_bytes:,} bytes, the limit that ONNXFIT_MAX_UNPACKED_SIZE sets."
        )


# RuntimeError is for encryption and other features that zipfile lacks.
ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, UnicodeError, RuntimeError)
_LARGEST_DIRECTORY = 2**29
_ENTRY_MARK = b"PK\x01\x02"
_LOCAL_HEADER_BYTES = 30
_CHUNK_BYTES = 2**20


class _ZipSource(io.BufferedReader):
    """A zip file that limits the size of its own directory.

    zipfile takes the directory in one read, and makes an object of each entry before they can be counted.
    """

    def __init__(self, path: Path, most_bytes: int) -> None:
        super().__init__(io.FileIO(path))
        self.most_bytes = most_bytes
        self.is_listed = False  # whether the directory has been read

    def read(self, size: int | None = -1, /) -> bytes:
        if self.is_listed:
            return super().read(size)
        if size and size > _LARGEST_DIRECTORY:
            raise TooLarge(f"The zip's list of files is longer than {_LARGEST_DIRECTORY:,} bytes. Pack fewer files.")
        content = super().read(size)
        entries = content.count(_ENTRY_MARK)
        check_unpacked_size(entries * ENTRY_BYTES, self.most_bytes, f"With {entries:,} entries, the zip")
        return content


@contextmanager
def open_zip(path: Path, most_bytes: int, what: str) -> Iterator[zipfile.ZipFile]:
    """Open a zip whose members are sure to unpack within the limit. Raises one of `ZIP_DAMAGE` if it is damaged."""
    with _ZipSource(path, most_bytes) as source, _read_directory(source) as packed:
        source.is_listed = True
        entries = sorted(packed.infolist(), key=lambda entry: entry.header_offset)
        check_unpacked_size(sum(entry.file_size for entry in entries), most_bytes, what)
        for entry in entries:
            # zipfile unpacks bzip2 and LZMA without a bound, whatever the header says.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InvalidInput(
                    f"The zip's member {entry.filename[:200]!r} is compressed by a method other than Deflate. Pack "
                    "it again with Deflate, which is the default of most zip tools.",
                    "unsupported_format",
                )
        starts = [*(entry.header_offset for entry in entries), path.stat().st_size]
        for entry, (start, end) in zip(entries, pairwise(starts), strict=True):
            if start < 0 or start + _LOCAL_HEADER_BYTES + entry.compress_size > end:
                raise zipfile.BadZipFile(f"its member {entry.filename[:200]!r} overlaps another, or lies outside it")
        yield packed


def names_in_zip(path: Path, most_bytes: int) -> list[str] | None:
    """List a zip's members. Returns None if its directory cannot be read."""
    with suppress(*ZIP_DAMAGE), _ZipSource(path, most_bytes) as source, _read_directory(source) as packed:
        return packed.namelist()
    return None


def checked_chunks(packed: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    """Read a member in chunks, and check that it ends where its header says.

    zipfile stops at the stated size, but other readers of the same file go on.
    """
    longer = copy.copy(entry)
    longer.file_size += 1  # so that zipfile shows whether there is more
    size = 0
    with packed.open(longer) as file:
        while chunk := file.read(_CHUNK_BYTES):
            size += len(chunk)
            yield chunk
    if size != entry.file_size:
        raise zipfile.BadZipFile(f"its member {entry.filename[:200]!r} has another size than its header says")


def _read_directory(source: _ZipSource) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(source)
    except (ValueError, OverflowError) as error:  # offsets that no file can have
        raise zipfile.BadZipFile(str(error)) from None
