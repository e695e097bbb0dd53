"""Packs a curve's points without loss, into about the bytes that their values need.

Epochs and steps rise evenly, so their differences compress to almost nothing. Values are too noisy for that, but a
repeated one is left out, and most have no more than single precision.
"""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

POINT = np.dtype([("epoch", "<i8"), ("step", "<i8"), ("value", "<f8")])
Points = NDArray[np.void]
Chunked = Mapping[str, Iterable[Points]]  # curves by name, each in chunks of at least one point

_HEADER = np.dtype(
    [("count", "<i8"), ("first", "<i8", 2), ("gap_bytes", "u1"), ("value_bytes", "u1"), ("zipped", "<i8")]
)


def pack(epochs: NDArray[np.int64], steps: NDArray[np.int64], values: NDArray[np.float64]) -> bytes:
    """Pack one or more points into bytes.

    The layout is a header; the gaps between points and a bit for each value that differs from the last, both
    compressed; and then the values that differ.
    """
    gaps = np.concatenate([np.diff(epochs), np.diff(steps)])
    small = gaps.astype("i1")
    stored_gaps = small if np.array_equal(small, gaps) else gaps.astype("<i8")
    bits = values.view(np.int64)  # compared as floats, 0 would equal -0, and a NaN would equal nothing
    is_new = np.concatenate([[True], bits[1:] != bits[:-1]])
    new = values if is_new.all() else values[is_new]
    with np.errstate(all="ignore"):
        single = new.astype("<f4")
        is_exact = np.array_equal(single.astype(np.float64).view(np.int64), new.view(np.int64))
    stored_values = single if is_exact else new.astype("<f8")
    zipped = zlib.compress(stored_gaps.tobytes() + np.packbits(is_new).tobytes(), 1)
    header = (len(steps), (epochs[0], steps[0]), stored_gaps.itemsize, stored_values.itemsize, len(zipped))
    return b"".join([np.array(header, _HEADER).tobytes(), zipped, stored_values.tobytes()])


def unpack(packed: bytes) -> Points:
    """The inverse of `pack`."""
    header: Any = np.frombuffer(packed, _HEADER, 1)[0]
    count = int(header["count"])
    values_start = _HEADER.itemsize + int(header["zipped"])
    unzipped = zlib.decompress(packed[_HEADER.itemsize : values_start])
    gaps = np.frombuffer(unzipped, f"<i{header['gap_bytes']}", 2 * (count - 1))
    points = np.empty(count, POINT)
    for column, first, own_gaps in zip(("epoch", "step"), header["first"], np.split(gaps, 2), strict=True):
        points[column] = np.concatenate([[first], own_gaps]).cumsum()
    values = np.frombuffer(packed, f"<f{header['value_bytes']}", offset=values_start)
    if len(values) < count:  # repeated values were left out
        is_new = np.unpackbits(np.frombuffer(unzipped, np.uint8, offset=gaps.nbytes), count=count)
        values = values[is_new.cumsum() - 1]
    points["value"] = values
    return points
