"""A dataset's own parts for training, validation and testing, and the names that people give them."""

import re
from collections.abc import Hashable, Iterable, Sequence
from enum import IntEnum
from functools import lru_cache

import numpy as np

from onnxfit.data.lazy import Array


class Part(IntEnum):
    """The part that a row belongs to. Datasets store these numbers."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    UNUSED = 3  # the dataset's lists leave the row out, or another part has its file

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
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@lru_cache(4096)
def part_named(name: str) -> Part | None:
    """The part that the name of a folder or a file's stem stands for, such as `valid` or `instances_train2017`."""
    match = _NAME.fullmatch(name)
    if not match or not match.lastgroup:
        return None
    return Part[match.lastgroup]


def parts_named(names: Iterable[str]) -> dict[str, Part]:
    """Give those of these names their part that stand for one.

    A name such as `test_final` or `ISIC_Training_Input` only mentions a part. It counts if the dataset then has
    something to train on and something to hold out, and has not without it.
    """
    names = set(names)
    plain = {name: part for name in names if (part := part_named(name)) is not None}
    if _divide(plain.values()):
        return plain
    mentioned = {}
    for name in names:
        parts = {part for word in _WORD.findall(name) if (part := part_named(word)) is not None}
        if len(parts) == 1:
            mentioned[name] = parts.pop()
    mentioned |= plain
    return mentioned if _divide(mentioned.values()) else plain


def _divide(parts: Iterable[Part]) -> bool:
    return set(parts) > {Part.TRAIN}


def in_two_parts(files: str) -> tuple[str, str]:
    """A warning's code, and its sentence with a place for the number of `files`, which are images or clips."""
    return f"{files}_in_two_parts", f"{{}} of the training {files} are held out too, and so are not trained on"


def coincide(files: str) -> tuple[str, str]:
    """Like `in_two_parts`, for when it holds of all training rows."""
    return "parts_coincide", f"All {{}} training {files} are listed for validation or testing too, and only train"


def set_copies_aside(parts: Array, contents: Sequence[Hashable], files: str) -> tuple[list[int], tuple[str, str]]:
    """Mark the training rows as unused whose content is also held out. Returns them, and the warning on them.

    If that would leave nothing to train on, the held-out copies are marked instead. `files` is what they are called.
    """
    held = np.flatnonzero(np.isin(parts, (Part.VALIDATION, Part.TEST))).tolist()
    training = np.flatnonzero(parts == Part.TRAIN).tolist()
    shared = {contents[row] for row in held}.intersection(contents[row] for row in training)
    copies = [row for row in training if contents[row] in shared]
    if len(copies) < len(training):
        parts[copies] = Part.UNUSED
        return copies, in_two_parts(files)
    parts[[row for row in held if contents[row] in shared]] = Part.UNUSED
    return copies, coincide(files)
