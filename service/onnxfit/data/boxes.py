"""The objects in an image: as a dataset stores them, and as a loss takes them.

A dataset holds them in a `FileColumn` of the kind `boxes`. Its `facts` have `classes`, the names that the objects'
labels count through, `most`, the largest number of objects in a row, and for each class its `rows` and `counts`.

A loss takes an array of `[rows, most, FIELDS]`, with the fields below. Corners are then fractions of the model's input.
"""

import numpy as np

from onnxfit.data.lazy import Array

KIND = "boxes"
# Corners are left, top, right and bottom, as fractions of the upright image. A crowd is a region of many objects.
OBJECT = np.dtype([("corners", "<f4", 4), ("label", "<i4"), ("is_crowd", "u1")])

CORNERS, LABEL, IS_CROWD, FIELDS = slice(0, 4), 4, 5, 6
NO_OBJECT = -1  # the label of the entries that only fill a row up

_HEADER = b"\x01"  # the format's version. It also keeps an image with no objects from counting as a missing value.


def pack(objects: Array) -> bytes:
    """Store one image's objects, given as an array of `OBJECT`."""
    return _HEADER + objects.astype(OBJECT).tobytes()


def unpack(content: bytes) -> Array:
    """Read one image's objects, as an array of `OBJECT`. A missing value has none."""
    return np.frombuffer(content[len(_HEADER) :], OBJECT)
