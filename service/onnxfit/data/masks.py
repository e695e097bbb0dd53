"""The classes of an image's pixels, as a dataset stores them.

A dataset holds them in a `FileColumn` of the kind `mask`. Each row is an 8-bit grey PNG of class numbers, upright and
as large as its image. The column's `facts` have these entries:

- `classes`: the names, by class number. Where the data names none, they are the values or colours that were uploaded.
- `values`: if the names are no class numbers of the user's own, what each class was uploaded as.
- `rows`, `counts`: for each class, how many masks have it, and how many pixels.
"""

import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from onnxfit.data.lazy import Array

KIND = "mask"
IGNORED = 255
MOST_CLASSES = 255
GREY = 0x010101  # a grey level times this is its colour


def colour_name(colour: int) -> str:
    """Name the class of a colour. A grey level of over 255 has no colour, and is given below zero."""
    return f"#{colour:06x}" if colour >= 0 else str(-colour)


def classes_beside(facts: dict[str, Any], others: Sequence[str | int]) -> list[str | int]:
    """A column's classes, spelt for matching with `others`. Among colours, grey levels are colours too.

    Masks of black, white and red are read as colours, but those of them that lack red are read as grey.
    """
    classes = facts["classes"]
    if isinstance(classes[0], str) or not all(re.fullmatch("#[0-9a-f]{6}", str(name)) for name in others):
        return classes
    return [colour_name(level * GREY) for level in facts.get("values", classes)]


def numbers_in(facts: dict[str, Any], other: dict[str, Any]) -> list[int] | None:
    """Give each class of a column with no names its number in an `other` column, by the values that were uploaded.

    Masks that lack some classes are read otherwise than those that have all: 0 and 255 alone look like a background
    and a foreground. Returns None unless the other column has a meaning for every value that these masks show.
    """
    theirs = other.get("values") or range(len(other["classes"]))
    numbers = {value: number for number, value in enumerate(theirs)}
    if "values" not in other and len(theirs) > 2:  # they are class numbers
        numbers[IGNORED] = IGNORED
    own = facts.get("values", facts["classes"])
    shown = {value for value, pixels in zip(own, facts["counts"], strict=True) if pixels}
    if isinstance(facts["classes"][0], str) or not shown <= numbers.keys():
        return None
    return [numbers.get(value, IGNORED) for value in own]


def pack(numbers: Array) -> bytes:
    """Store one image's class numbers."""
    Image.fromarray(numbers.astype(np.uint8)).save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()


def unpack(content: bytes) -> Array:
    """Read one image's class numbers."""
    return np.asarray(Image.open(io.BytesIO(content), formats=["PNG"]))
