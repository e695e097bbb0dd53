"""Measures a Parquet file's decoded size. Repeated values take almost no room, even in uncompressed pages."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from onnxfit.archives import check_unpacked_size

_BATCH_BYTES = 2**24
_MOST_BATCH_ROWS = 2**16
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}


def checked_batch_rows(path: Path, file: pq.ParquetFile, most_bytes: int) -> int:
    """Choose how many rows to decode at once. Refuses a file that unpacks past the limit, before decoding it."""
    metadata = file.metadata
    for number in range(metadata.num_row_groups):
        # Looking at a column's damaged metadata aborts the process, whereas a read of no rows raises an error.
        next(file.reader.iter_batches(0, [number]), None)
    leaves = [metadata.schema.column(position) for position in range(metadata.num_columns)]
    widths = [_WIDTHS.get(leaf.physical_type) or max(1, leaf.length) for leaf in leaves]
    texts = {position: leaf.path for position, leaf in enumerate(leaves) if leaf.physical_type == "BYTE_ARRAY"}
    size = 0
    batch_rows = _MOST_BATCH_ROWS

    def count(more: int, rows: int) -> None:
        nonlocal size, batch_rows
        size += more
        check_unpacked_size(size, most_bytes, "The Parquet file")
        if rows > 0:
            batch_rows = max(1, min(batch_rows, _BATCH_BYTES * rows // max(1, more)))

    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    for group in groups:
        if group.num_columns != len(leaves):
            raise pa.ArrowInvalid("a row group has other columns than the file")
        values = sum(width * max(group.column(at).num_values, group.num_rows) for at, width in enumerate(widths))
        count(max(0, values, group.total_byte_size), group.num_rows)
        for at in [at for at in texts if any(name.startswith("DELTA") for name in group.column(at).encodings)]:
            del texts[at]  # Arrow cannot read these as a dictionary
    coded = [name for at, name in texts.items() if any(group.column(at).has_dictionary_page for group in groups)]
    if coded:
        with pq.ParquetFile(
            path, metadata=metadata, read_dictionary=coded, pre_buffer=False, buffer_size=2**20
        ) as undecoded:
            for number, name in itertools.product(range(len(groups)), coded):
                for batch in _while_coded(undecoded.iter_batches(batch_rows, [number], [name])):
                    count(sum(map(_repeated_bytes, _dictionaries(batch.column(0)))), len(batch))
    return batch_rows


def _while_coded(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield a column's batches for as long as they are dictionary-encoded.

    Once its dictionary is full, a writer stores the remaining values plainly. Arrow would gather them all in memory.
    """
    known = None
    for batch in batches:
        yield batch
        entries = sum(len(each.dictionary) for each in _dictionaries(batch.column(0)))
        if known and entries > known:
            return
        known = entries


def _dictionaries(cells: pa.Array) -> Iterator[pa.DictionaryArray]:
    """Find the dictionary-encoded arrays within a column, however it is nested."""
    if isinstance(cells, pa.ExtensionArray):
        yield from _dictionaries(cells.storage)
    elif isinstance(cells, pa.StructArray):
        yield from itertools.chain.from_iterable(map(_dictionaries, cells.flatten()))
    elif isinstance(cells, pa.DictionaryArray):
        yield cells
    elif pa.types.is_nested(cells.type):
        yield from _dictionaries(cells.values)


def _repeated_bytes(cells: pa.DictionaryArray) -> int:
    """The bytes that a dictionary-encoded array grows by when it is decoded."""
    lengths = pc.binary_length(cells.dictionary)
    return max(0, int(pc.sum(lengths.take(cells.indices), min_count=0).as_py() - cells.dictionary.nbytes))
