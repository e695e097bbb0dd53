"""A dataset's own parts for training, validation and testing, and the names that people give them."""

import re
from collections.abc import Hashable, Sequence
from enum import IntEnum

import numpy as np

from onnxfit.data.lazy import Array

IN_TWO_PARTS = "{} of the training images are also in the validation or test part, and are not trained on"


class Part(IntEnum):
    """The part that a row belongs to. Datasets store these numbers."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    UNUSED = 3  # the dataset's lists leave the row out, or it is a training row's copy of a held-out one

    @property
    def label(self) -> str:
        """Its name in specs and descriptions."""
        return self.name.lower()


_WORDS = {
    Part.TRAIN: "train[-_]?val|trainaug|training|train",
    Part.VALIDATION: "validation|valid|val|dev|eval",
    Part.TEST: "testing|test",
}
_ENDING = r"(?:[-_ .]?(?:set|data|list|split|dev|images?|imgs?|masks?|labels?|annot(?:ations?)?|coco|gt|\d++)){0,3}"
_NAME = re.compile(
    r"(?:.*?[-_ .])??(?:" + "|".join(f"(?P<{part.name}>{words})" for part, words in _WORDS.items()) + ")" + _ENDING,
    re.IGNORECASE,
)


def part_named(name: str) -> Part | None:
    """The part that the name of a folder or a file's stem stands for, such as `valid` or `instances_train2017`."""
    match = _NAME.fullmatch(name)
    if not match or not match.lastgroup:
        return None
    return Part[match.lastgroup]


def trained_copies(parts: Array, contents: Sequence[Hashable]) -> list[int]:
    """Find the training rows whose content is also that of a validation or test row."""
    is_held = np.isin(parts, (Part.VALIDATION, Part.TEST))
    held = {contents[row] for row in np.flatnonzero(is_held).tolist()}
    return [row for row in np.flatnonzero(parts == Part.TRAIN).tolist() if contents[row] in held]
