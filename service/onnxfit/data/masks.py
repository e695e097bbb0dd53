"""The classes of an image's pixels, as a dataset stores them.

A dataset holds them in a `FileColumn` of the kind `mask`. Each row is an 8-bit grey PNG of class numbers, upright and
as large as its image. The column's `facts` have these entries:

- `classes`: the names, by class number. Where the data names none, they are the values or colours that were uploaded.
- `values`: if the names are no class numbers of the user's own, what each class was uploaded as.
- `rows`, `counts`: for each class, how many masks have it, and how many pixels.
"""

import io

import numpy as np
from PIL import Image

from onnxfit.data.lazy import Array

KIND = "mask"
IGNORED = 255
MOST_CLASSES = 255


def pack(numbers: Array) -> bytes:
    """Store one image's class numbers."""
    Image.fromarray(numbers.astype(np.uint8)).save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()


def unpack(content: bytes) -> Array:
    """Read one image's class numbers."""
    return np.asarray(Image.open(io.BytesIO(content), formats=["PNG"]))
