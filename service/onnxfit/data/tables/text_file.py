"""Unpacks an uploaded text file, and converts it to UTF-8. chardet finds its encoding."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import chardet

from onnxfit.archives import check_unpacked_size
from onnxfit.errors import InvalidDataset, first_line
from onnxfit.schemas.descriptions import Notice

GZIP = b"\x1f\x8b"
GZIP_DAMAGE = (gzip.BadGzipFile, zlib.error, EOFError)
HEAD_BYTES = 4096
_CHUNK_BYTES = 2**20
_BEST_GZIP_RATIO = 1032  # Deflate cannot compress further
# Those that docs/tables.md lists. A table has too little prose to tell one code page from another.
_ENCODINGS = ("ascii", "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")
_NON_ASCII = re.compile(rb"[\x80-\xff]")
_UP_TO_A_NON_ASCII_LINE = re.compile(rb"[\x00-\x7f]*+[^\r\n]*+.?", re.DOTALL)
_DOS_END_OF_FILE = b"\x1a"


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def is_text(head: bytes) -> bool:
    """Whether a file that begins with these bytes is text, and not binary."""
    return _encoding_of(head) is not None


def decoded(content: bytes) -> str:
    """Decode a whole text that is held in memory, without its byte order mark. Raises `UnicodeError`."""
    encoding = "utf-8"
    if not content.isascii() or b"\0" in content:
        encoding = _encoding_of(_sample_of(content)) or encoding
    return content.decode(encoding).removeprefix("\ufeff").removesuffix(_DOS_END_OF_FILE.decode())


def gunzip(source: Path, folder: Path, most_bytes: int) -> Path:
    """Unpack a gzip file into `folder`, and return the new file. Refuses one that unpacks past the limit."""
    with source.open("rb") as file:
        size = file.seek(0, 2)
        file.seek(max(0, size - 4))
        stated = int.from_bytes(file.read(), "little")  # modulo 4 GiB, and anything at all if the file is cut short
    if stated <= size * _BEST_GZIP_RATIO:
        check_unpacked_size(stated, most_bytes, "The gzip file")
    try:
        with gzip.open(source) as packed, (path := folder / "unpacked").open("wb") as unpacked:
            while chunk := packed.read(_CHUNK_BYTES):
                check_unpacked_size(unpacked.tell() + len(chunk), most_bytes, "The gzip file")
                unpacked.write(chunk)
    except GZIP_DAMAGE as error:
        raise InvalidDataset(f"The gzip file is damaged or cut short: {first_line(error)}.") from None
    return path


def as_utf8(source: Path, folder: Path, encoding: str | None) -> tuple[Path, list[Notice]]:
    """Return the text as a UTF-8 file, perhaps with a byte order mark, and any warning.

    Most files are UTF-8 already, and are not copied. Others are converted into `folder`.
    """
    notices = []
    if not encoding:
        sample = _sample(source)
        encoding = _encoding_of(sample) or "utf-8"
        if encoding == "ascii" or (encoding == "utf-8" and _is_utf8(source)):
            return source, []
        if encoding == "cp1252" and not sample.isascii():
            detail = "The text is not UTF-8, and was read as cp1252. If letters look wrong, set the upload option "
            notices.append(Notice(code="encoding_assumed", detail=f"{detail}encoding."))
    target = folder / "utf-8"
    _convert(source, encoding, target)
    return target, notices


def _encoding_of(sample: bytes) -> str | None:
    """The name of the sample's codec, or None if it is binary."""
    sample = sample.removesuffix(_DOS_END_OF_FILE)
    return chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False, prefer_superset=False)["encoding"]


def _sample_of(content: bytes) -> bytes:
    """Cut out the part of a text that shows its encoding: a little around the first byte that is not ASCII."""
    first = _NON_ASCII.search(content)
    if not first or b"\0" in content[:HEAD_BYTES]:
        return content[:HEAD_BYTES]
    return content[max(0, first.start() - HEAD_BYTES) : first.start() + HEAD_BYTES]


def _sample(path: Path) -> bytes:
    """Read the part of a file that shows its encoding: the first line that is not ASCII, and a little before it.

    That line may come after gigabytes. Later lines are left out, so that UTF-8 with damage further down is still taken
    for UTF-8 and refused, and not read as cp1252. A file that is all ASCII gives its first bytes.
    """
    offset = 0
    for chunk in _chunks(path):
        if not chunk.isascii():
            offset += next(_NON_ASCII.finditer(chunk)).start()
            break
        offset += len(chunk)
    else:
        return head_of(path)
    with path.open("rb") as file:
        file.seek(max(0, offset // HEAD_BYTES - 1) * HEAD_BYTES)  # in whole blocks, which split no wide character
        sample = file.read(3 * HEAD_BYTES)
    if b"\0" in sample:  # in UTF-16 and UTF-32, the byte of a line break may be part of a letter
        return sample
    return next(_UP_TO_A_NON_ASCII_LINE.finditer(sample))[0]


def _convert(source: Path, encoding: str, target: Path) -> None:
    """Copy a text to UTF-8, a chunk at a time. Refuses it at the first line that is not valid in `encoding`."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        with target.open("wb") as copy:
            for chunk in _chunks(source):
                text = decoder.decode(chunk, final=not chunk)
                line += text.count("\n")
                copy.write(text.encode())
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise InvalidDataset(
            f"Line {line} is not valid {encoding}. Name the file's encoding with the upload option encoding."
        ) from None


def _is_utf8(path: Path) -> bool:
    """Whether the whole file is valid UTF-8. Chunks of ASCII are skipped, unless a letter was cut off before them."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for chunk in _chunks(path):
            if not chunk.isascii() or decoder.getstate()[0]:
                decoder.decode(chunk, final=not chunk)
    except UnicodeDecodeError:
        return False
    return True


def _chunks(path: Path) -> Iterator[bytes]:
    """Read a file in chunks. The last is empty, to tell a decoder that the text has ended."""
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
    yield b""
