"""Matches a column of masks to a segmenter's output: where that has its pixels, and which channel is which class."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfit.data import masks
from onnxfit.data.casts import refuse_first
from onnxfit.data.class_names import BACKGROUND, plain_name
from onnxfit.data.lazy import Column, files_behind
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.configs import PLACEHOLDER_NAME
from onnxfit.graph.interface import Label
from onnxfit.graph.ir import Program
from onnxfit.graph.outputs.decisions import decisions_behind
from onnxfit.targets.labels import ClassMapping

_STRIDES = range(1, 33)  # how many pixels of a mask one of the output may stand for, along each side
_AUXILIARY = re.compile(r"aux|side|hidden|feat", re.IGNORECASE)
_LAYERS = ("Conv", "ConvTranspose", "FusedConv", "MatMul", "Gemm")


@dataclass(frozen=True)
class PixelLayout:
    """How one row of a segmenter's output holds its scores. It may have fewer pixels than the mask."""

    channels: int
    height: int
    width: int
    class_axis: int | None  # among the axes whose size is not 1; None for a single channel

    @property
    def class_count(self) -> int:
        """A single channel scores the foreground against the background, which makes two classes."""
        return max(self.channels, 2)


def mask_classes(column: Column) -> list[Label] | None:
    """Return the classes of a column of mask files, by class number. Returns None for any other column."""
    files = files_behind(column)
    if files is None or files.kind != masks.KIND:
        return None
    return list(files.facts["classes"])


def pixel_layouts(shape: tuple[int, ...], mask_size: tuple[int, ...]) -> list[PixelLayout]:
    """List the ways in which a row of this shape, without its axes of size 1, can hold scores for a mask's pixels."""
    if size := _picture_size(shape, mask_size):
        return [PixelLayout(1, *size, None)]
    layouts = []
    if len(shape) > 1 and (size := _picture_size(shape[1:], mask_size)):
        layouts.append(PixelLayout(shape[0], *size, 0))
    if len(shape) > 1 and (size := _picture_size(shape[:-1], mask_size)):
        layouts.append(PixelLayout(shape[-1], *size, len(shape) - 1))
    return layouts


def _picture_size(shape: tuple[int, ...], mask_size: tuple[int, ...]) -> tuple[int, int] | None:
    """Return the height and width of axes that cover the whole mask, or None if they do not. One axis may hold both.

    Any other size is that of a network with no padding, whose output must not be stretched over the mask.
    """
    height, width = mask_size
    for stride in _STRIDES:
        if shape == (height * width / stride**2,) and height % stride == width % stride == 0:
            return height // stride, width // stride
        # Layers round an odd size up or down.
        if len(shape) == 2 and abs(shape[0] - height / stride) <= 1 and abs(shape[1] - width / stride) <= 1:
            return shape[0], shape[1]
    return None


def rank_of_a_segmenters_output(program: Program, output: str, layout: PixelLayout) -> tuple[int, ...]:
    """Build a sort key that is highest for the output that a segmenter's callers use.

    Auxiliary heads and those of deep supervision are named so, or are smaller, or branch off at an earlier layer.
    """
    layers = sum(node.op_type in _LAYERS for node in program.graph.pruned([output]).nodes)
    is_label = bool(decisions_behind(program, output))
    return not _AUXILIARY.search(output), layout.height * layout.width, layers, not is_label


def are_numbered(classes: Sequence[Label]) -> bool:
    """Whether classes have no names but their positions."""
    return all(str(name) == str(place) or PLACEHOLDER_NAME.fullmatch(str(name)) for place, name in enumerate(classes))


def own_names(own: list[Label] | None, count: int) -> list[Label] | None:
    """Return the names that a model has for its `count` classes, if any. A single name is the foreground's."""
    if not own or are_numbered(own):
        return None
    if len(own) == 1:
        own = [BACKGROUND, *own]
    return own if len(own) == count else None


def padded(classes: list[Label], count: int) -> list[Label]:
    """Make `count` classes of these. Those that are added get numbers for names."""
    if _are_text(classes):
        return [*classes[:count], *map(str, range(len(classes), count))]
    highest = max(map(int, classes))
    if highest < count:  # they are positions already
        return list(range(count))
    return [*classes, *range(highest + 1, highest + count)][:count]


def places_among(classes: Sequence[Label], others: Sequence[Label]) -> list[int | None]:
    """Find each of the `classes` among the `others`, by name. An exact match comes first, and none is used twice."""
    places: list[int | None] = [None] * len(classes)
    for spelling in (str, plain_name):
        free: dict[str, list[int]] = {}
        for place, name in enumerate(others):
            if place not in places:
                free.setdefault(spelling(name), []).append(place)
        for index, name in enumerate(classes):
            if places[index] is None and (namesakes := free.get(spelling(name))):
                places[index] = namesakes.pop(0)
    return places


def match_mask_classes(
    column: str, values: Column, count: int, given: list[Label] | None, own: list[Label] | None
) -> ClassMapping:
    """Match the classes of a column of masks to an output's `count`: by name if both have names, else by number.

    `given` is the spec's class list, and `own` the model's.
    """
    files = files_behind(values)
    assert files is not None
    in_data: list[Label] = files.facts["classes"]
    if given and len(given) != count:
        raise InvalidSpec(f"`classes` must name {count} classes, as the model's output has that many.")
    names = given or own_names(own, count) or own_names(padded(in_data, count), count)
    shown = [number for number, pixels in enumerate(files.facts["counts"]) if pixels]
    if not names and are_numbered(in_data) and shown == list(range(1, count + 1)):  # as in trimaps
        names = [*shown]
    by_position = places_among(range(count), range(len(in_data)))
    numbers = _by_name(names or list(range(count)), files.facts, is_given=bool(given)) or by_position

    # A dataset may list classes that none of its masks shows, and those need no place.
    if unknown := [number for number in shown if number not in numbers]:
        why = (
            f"marks a class that the model lacks. It has {listed(names or range(count))}, and not "
            f'{listed(in_data[number] for number in unknown)}. Give "head": {{}} to fit it to the data\'s classes, or '
            "name its own anew in `classes`"
        )
        refuse_first(column, values, lambda block: np.isin(block, unknown), why, "unknown_class")
    if numbers == by_position:
        return ClassMapping(names, None)
    # A class that the masks lack gets a number that no pixel has.
    in_column = [len(in_data) + place if number is None else number for place, number in enumerate(numbers)]
    return ClassMapping(names, tuple(in_column))


def _by_name(names: list[Label], facts: dict[str, Any], is_given: bool) -> list[int | None] | None:
    """Give each of the output's classes its number in the masks. Returns None if they can only be taken in order.

    Masks with no list of names have their uploaded values or colours for names.
    """
    in_data, uploaded = masks.classes_beside(facts, names), facts.get("values")
    are_as_many = len(in_data) == len(names)
    if _are_text(in_data):
        numbers = places_among(names, in_data)
        names_the_colours = is_given and uploaded == in_data and are_as_many and set(numbers) == {None}
        if names_the_colours or are_numbered(names) or not _are_text(names):
            return None
        return numbers
    # Values may be class numbers with gaps, as where a validation dataset lacks a class.
    own_numbers = range(len(names)) if _are_text(names) else names
    for values in (in_data, uploaded):
        if values and set(values) <= set(own_numbers):
            return places_among(own_numbers, values)
    if are_as_many or (are_numbered(in_data) and are_numbered(own_numbers)):
        return None
    return places_among(names, in_data)


def _are_text(classes: Sequence[Label]) -> bool:
    return any(isinstance(name, str) for name in classes)
