"""Hashes a column's rows, to find those that are equal."""

import zlib

import numpy as np

from onnxfit.data.lazy import Array, Column, LazyColumn, RowSubset, blocks


def row_hashes(column: Column) -> Array:
    """Return 64 bits for each row."""
    if isinstance(column, RowSubset):
        return row_hashes(column.source)[column.rows]
    if isinstance(column, LazyColumn) and column.files is not None:
        column = column.files  # decoding them all would take an epoch's time
    return np.concatenate([_hashes_of_block(block) for _, block in blocks(column)])


def mixed(numbers: Array) -> Array:
    """Mix the bits of hashes, so that each affects all the others. The products wrap around."""
    for _ in range(2):
        numbers = (numbers ^ (numbers >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
    return numbers


def _hashes_of_block(block: Array) -> Array:
    if block.dtype.kind in "OU":
        texts = (row if isinstance(row, bytes) else repr(row).encode() for row in block.tolist())
        return np.array([zlib.crc32(text) << 32 | zlib.adler32(text) for text in texts], np.uint64)
    words = np.ascontiguousarray(block).reshape(len(block), -1).view(f"u{min(block.dtype.itemsize, 4)}")
    return np.einsum("ij,j", words, mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64)))  # `@` would copy them
