"""Brings an uploaded text to one form: unpacked, and in UTF-8."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from onnxfit.archives import check_unpacked_size
from onnxfit.errors import InvalidDataset, first_line
from onnxfit.schemas.descriptions import Notice

GZIP = b"\x1f\x8b"
GZIP_DAMAGE = (gzip.BadGzipFile, zlib.error, EOFError)
HEAD_BYTES = 4096
_CHUNK_BYTES = 2**20
_BEST_GZIP_RATIO = 1032
_MARKED = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19]")
_UTF8_LETTER = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|[\xe2-\xe8][\x80-\xbf]{2}")


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def is_text(head: bytes) -> bool:
    """A few control characters may have strayed into a text, but binary formats begin with them."""
    return bool(_wide_encoding(head)) or (b"\0" not in head[:8] and 50 * len(_CONTROL.findall(head)) <= len(head))


def gunzip(source: Path, folder: Path, most_bytes: int) -> Path:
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
    """The text in UTF-8, perhaps with a byte order mark. Most files are that already, and are not copied."""
    head, notices = head_of(source), []
    encoding = encoding or _wide_encoding(head)
    if not encoding:
        if _is_utf8(source):
            return source, []
        encoding = "utf-8"  # a file that has some UTF-8 in it is damaged, which the copying will say
        if not head.startswith(codecs.BOM_UTF8) and not any(map(_UTF8_LETTER.search, _chunks(source))):
            encoding = "cp1252"
            detail = "The text is not UTF-8, and was read as cp1252. If letters look wrong, set the upload option "
            notices.append(Notice(code="encoding_assumed", detail=f"{detail}encoding."))
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        with (path := folder / "utf-8").open("wb") as copy:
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
    return path, notices


def _wide_encoding(head: bytes) -> str | None:
    if marked := next((name for mark, name in _MARKED.items() if head.startswith(mark)), None):
        return marked
    for name, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if 2 * high.count(0) > len(high) and not _CONTROL.search(low):
            return name
    return None


def _is_utf8(path: Path) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for chunk in _chunks(path):
            if not chunk.isascii() or decoder.getstate()[0]:
                decoder.decode(chunk, final=not chunk)
    except UnicodeDecodeError:
        return False
    return True


def _chunks(path: Path) -> Iterator[bytes]:
    """The last is empty, to tell a decoder that the text has ended."""
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
    yield b""
