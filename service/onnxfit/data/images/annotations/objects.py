"""The objects of an archive's images as any format's reader gives them, and the column of boxes that they become."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxfit.data import boxes
from onnxfit.data.columns import RaggedSource
from onnxfit.data.images.annotations.frames import Frame, Size, frame_of
from onnxfit.data.images.checked import CheckedImages
from onnxfit.data.lazy import Array
from onnxfit.data.media.own_parts import Claims
from onnxfit.data.media.remarks import Remarks
from onnxfit.errors import InvalidDataset, TooLarge
from onnxfit.user_text import is_unicode

MOST_OBJECTS = 10_000
MOST_CLASSES = 100_000
_LONGEST_NAME = 256
_FEWEST_PIXELS = 2  # that the farthest corner in a dataset lies from its image's origin
_ROUNDING = 0.51  # pixels by which a box may pass its image's edge unremarked

Name = str | int
# Polygons, each as x, y, x, y and so on; or run lengths, as COCO writes them
Outline = list[Array] | dict[str, Any]


@dataclass
class ImageObjects:
    """The objects in one image, in the coordinates of the file that lists them."""

    source: str  # that file
    size: Size | None = None  # the width and the height that it states
    are_fractions: bool = False  # of the image's sides, and not pixels
    corners: list[Sequence[float]] = field(default_factory=list)  # left, top, right and bottom
    names: list[Name] = field(default_factory=list)
    are_crowds: list[bool] = field(default_factory=list)
    outlines: list[Outline | None] = field(default_factory=list)

    def add(self, corners: Sequence[float], name: Name, is_crowd: bool = False, outline: Outline | None = None) -> None:
        if len(self.names) == MOST_OBJECTS:
            raise TooLarge(f"{self.source!r} gives an image more than the limit of {MOST_OBJECTS:,} objects.")
        self.corners.append(corners)
        self.names.append(name)
        self.are_crowds.append(is_crowd)
        self.outlines.append(outline)

    def frame(self, path: str, images: CheckedImages, remarks: Remarks) -> Frame:
        """Find what the coordinates refer to, in the image at this `path`."""
        if self.are_fractions:
            return Frame((1, 1))
        reach = np.reshape(self.corners, (-1, 2)).max(axis=0, initial=0)
        return frame_of(path, images, self.size, (reach[0], reach[1]), remarks)


@dataclass(frozen=True)
class Objects:
    """The objects of all the images that an archive annotates."""

    by_image: dict[str, ImageObjects]
    classes: list[Name]
    read: set[str]  # the files that they come from
    claims: Claims = field(default_factory=dict)


def bad_annotation(path: str, fault: str) -> InvalidDataset:
    return InvalidDataset(f"In {path!r}: {fault}.", "bad_annotation")


def checked_names(names: Sequence[str], path: str) -> list[str]:
    """Refuse class names that cannot be stored or shown. Returns them without the spaces around them."""
    if len(names) > MOST_CLASSES:
        raise TooLarge(f"{path!r} has more than the limit of {MOST_CLASSES:,} classes.")
    for name in names:
        if not name.strip() or len(name) > _LONGEST_NAME or "\0" in name or not is_unicode(name):
            raise bad_annotation(path, f"{name[:60]!r} is no class name, which has 1 to {_LONGEST_NAME} characters")
    return [name.strip() for name in names]


def boxes_column(objects: Objects, paths: list[str], images: CheckedImages, remarks: Remarks) -> RaggedSource:
    """Make the column `boxes`. An image that `objects` does not have gets a missing value."""
    _refuse_fractions_for_pixels(objects)
    labels = {name: label for label, name in enumerate(objects.classes)}
    rows, counts = np.zeros((2, len(labels)), np.int64)
    cells = []
    most = given = 0
    for path in paths:
        if (own := objects.by_image.get(path)) is None:
            cells.append(b"")
            continue
        stored = np.zeros(len(own.names), boxes.OBJECT)
        stored["label"] = [labels[name] for name in own.names]
        stored["is_crowd"] = own.are_crowds
        stored["corners"] = _within_the_image(own, path, images, remarks)
        has_area = (stored["corners"][:, 2:] > stored["corners"][:, :2]).all(axis=1)
        if not has_area.all():
            sentence = "Boxes that have no area, or lie wholly outside their image, were left out of {} of the images"
            remarks.add("boxes_dropped", sentence, _named(path, own))
        stored = stored[has_area]
        cells.append(boxes.pack(stored))
        present, count = np.unique(stored["label"], return_counts=True)
        rows[present] += 1
        counts[present] += count
        most, given = max(most, len(stored)), given + len(own.names)
    if 2 * counts.sum() < given - 2:
        raise InvalidDataset(
            f"Only {counts.sum():,} of the {given:,} boxes have any area within their image, so the coordinates are "
            f"not what their format calls for. {remarks.detail_of('boxes_dropped')}",
            "bad_annotation",
        )
    facts = {"shape": [None, 4], "classes": objects.classes, "most": most}
    facts |= {"rows": rows.tolist(), "counts": counts.tolist()}
    return RaggedSource(boxes.KIND, boxes.KIND, np.cumsum([0, *map(len, cells)]), cells, facts)


def _refuse_fractions_for_pixels(objects: Objects) -> None:
    in_pixels = [own for own in objects.by_image.values() if own.corners and not own.are_fractions]
    if in_pixels and all(np.max(own.corners) < _FEWEST_PIXELS for own in in_pixels):
        fault = (
            "all boxes lie in their image's first pixels, so they seem to be fractions. This format counts in pixels"
        )
        raise bad_annotation(in_pixels[0].source, fault)


def _within_the_image(own: ImageObjects, path: str, images: CheckedImages, remarks: Remarks) -> Array:
    """Give an image's boxes as fractions of the upright image, cut to its edges."""
    corners = own.frame(path, images, remarks).upright_boxes(np.reshape(own.corners, (-1, 4)))
    inside = corners.clip(0, 1)
    is_cut = (np.abs(corners - inside) > _ROUNDING / np.tile(images.size_of(path), 2)).any(axis=1)
    if (is_cut & (inside[:, 2:] > inside[:, :2]).all(axis=1)).any():
        sentence = "Boxes that reach outside their image were cut to its edges, in {} of the images"
        remarks.add("boxes_clipped", sentence, _named(path, own))
    return inside


def _named(path: str, own: ImageObjects) -> str:
    return f"{path} ({own.source})"
