"""Reads the regular part of a delimited file with Arrow, on several threads."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from onnxfit.data.tables.assembly import Block
from onnxfit.data.tables.splitting import Dialect
from onnxfit.data.tables.threads import map_ahead

CHUNK_BYTES = 2**22


def regular_blocks(
    path: Path, start: int, dialect: Dialect, length: int, width: int
) -> Generator[Block, None, int | None]:
    """Parse blocks from the byte `start` on, while rows have `length` cells with values in the first `width`.

    Returns the offset of the first chunk that the strict parser must take over, or None at the end of the file.
    """
    names = [str(position) for position in range(length)]
    types = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False)
    quote = '"' if dialect.quotes else False
    parsing = csv.ParseOptions(delimiter=dialect.delimiter, quote_char=quote, newlines_in_values=True)
    well_quoted = _well_quoted(dialect)

    def parse(piece: tuple[int, bytes]) -> tuple[int, Block | None]:
        offset, chunk = piece
        if not chunk:
            return offset, None
        if dialect.quotes and b'"' in chunk:
            if b"\r" in chunk:
                chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            # Arrow is lenient: an unclosed quote would swallow the rows after it.
            if not pc.match_substring_regex(pa.scalar(chunk, pa.binary()), well_quoted).as_py():
                return offset, None
        reading = csv.ReadOptions(use_threads=False, block_size=len(chunk) + 1, column_names=names)
        with suppress(pa.ArrowInvalid):
            table = csv.read_csv(pa.BufferReader(chunk), reading, parsing, types)
            columns = [_in_one_piece(column) for column in table.columns]
            if not any(_is_blank(cells).false_count for cells in columns[width:]):
                return offset, _without_empty_rows(columns[:width])
        return offset, None

    for offset, block in map_ahead(parse, _chunks(path, start, dialect.quotes)):
        if block is None:
            return offset
        yield block
    return None


def _in_one_piece(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)
    return column.combine_chunks()


def _well_quoted(dialect: Dialect) -> str:
    """A pattern that matches a whole chunk if each of its quotes encloses a whole cell."""
    mark = f"\\x{ord(dialect.delimiter):02x}"
    inside = '[^"\\n]' if dialect.doubts_quotes else '[^"]'
    cell = f'(?:"(?:{inside}|"")*"| *(?:[^ "\\n{mark}][^\\n{mark}]*)?)'
    return f"\\A{cell}(?:[\\n{mark}]{cell})*\\z"


def _chunks(path: Path, offset: int, quotes: bool) -> Iterator[tuple[int, bytes]]:
    """Read chunks of whole rows, each with its offset. An empty chunk means that no row ended in it."""
    size = path.stat().st_size
    with path.open("rb") as file:
        while offset < size:
            file.seek(offset)
            chunk = file.read(CHUNK_BYTES)
            if offset + len(chunk) < size:
                chunk = chunk[: _end_of_rows(chunk, quotes)]
            yield offset, chunk
            if not chunk:
                return
            offset += len(chunk)


def _end_of_rows(chunk: bytes, quotes: bool) -> int:
    """Find the end of the chunk's last whole row: a line break outside quotes.

    With stray quotes this is a guess. The check of the chunk's quotes then either fails or proves it right.
    """
    end = last = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
    is_open = quotes and b'"' in chunk and chunk.count(b'"', 0, end) % 2
    while is_open and end:
        line_end = end
        end = chunk.rfind(b"\n", 0, end - 1) + 1
        is_open = not chunk.count(b'"', end, line_end) % 2
    return end or last


def _is_blank(cells: pa.Array) -> pa.Array:
    return pc.equal(pc.binary_length(pc.utf8_ltrim_whitespace(cells)), 0)


def _without_empty_rows(columns: Block) -> Block:
    empty = _is_blank(columns[0])
    for cells in columns[1:]:
        if not empty.true_count:
            return columns
        empty = pc.and_(empty, _is_blank(cells))
    return [pc.filter(cells, pc.invert(empty)) for cells in columns]
