"""Paints the outlines of objects, which are polygons or COCO's run lengths, into masks."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from onnxfit.data import masks
from onnxfit.data.columns import RaggedSource
from onnxfit.data.images.annotations.frames import Frame, stored_frame
from onnxfit.data.images.annotations.mask_column import mask_column, resized_to
from onnxfit.data.images.annotations.objects import Name, Objects, bad_annotation
from onnxfit.data.images.checked import CheckedImages
from onnxfit.data.images.files import MOST_PIXELS
from onnxfit.data.lazy import Array
from onnxfit.data.media.remarks import Remarks
from onnxfit.errors import TooLarge

MOST_POINTS = 100_000
_LONGEST_OUTLINE = 2**21  # in pixels. pycocotools takes some 100 bytes for each.
# Numbers of up to 7 letters, which end where the text does. pycocotools reads past the end of anything else.
_RUN_LENGTHS = re.compile(r"(?:[P-o]{0,6}+[0-O])++")


def column_of_outlines(
    objects: Objects, paths: list[str], images: CheckedImages, scratch: Path, remarks: Remarks
) -> RaggedSource | None:
    """Make the column `mask`, with 0 for the background. Returns None if no object has an outline."""
    outlined = next((own for own in objects.by_image.values() if any(own.outlines)), None)
    if outlined is None:
        return None
    if len(objects.classes) >= masks.MOST_CLASSES:
        sentence = (
            f"A mask holds {masks.MOST_CLASSES - 1} classes at most, so none were made of the outlines in {{}} file"
        )
        remarks.add("outlines_unused", sentence, outlined.source)
        return None
    background = "__background__" if "background" in objects.classes else "background"
    classes: list[Name] = [background, *objects.classes]
    if isinstance(objects.classes[0], int):
        classes = [*range(len(classes))]
    numbers = {name: number for number, name in enumerate(objects.classes, 1)}

    def painted(path: str) -> Array | None:
        if (own := objects.by_image.get(path)) is None:
            return None
        width, height = images.size_of(path)
        frame = own.frame(path, images, Remarks())
        mask = np.zeros((height, width), np.uint8)
        corners = frame.upright_boxes(np.reshape(own.corners, (-1, 4))).clip(0, 1) * (width, height, width, height)
        areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
        # Where objects overlap, the smaller is mostly in front. In a box with no outline, any pixel may be the object.
        for at in sorted(range(len(areas)), key=lambda at: (bool(own.outlines[at]), -areas[at])):
            outline = own.outlines[at]
            if not outline:
                left, top, right, bottom = corners[at].round().astype(int)
                mask[top:bottom, left:right] = masks.IGNORED
            elif isinstance(outline, dict):
                mask[_of_run_lengths(outline, own.source, path, images)] = numbers[own.names[at]]
            else:
                _paint_polygons(mask, outline, numbers[own.names[at]], frame, own.source)
        return mask

    return mask_column(painted, classes, paths, images, scratch)


def _paint_polygons(mask: Array, polygons: list[Array], number: int, frame: Frame, source: str) -> None:
    from pycocotools import mask as coco

    height, width = mask.shape
    points = [frame.upright_points(polygon).clip(-1, 2) * (width, height) for polygon in polygons]
    length = sum(np.abs(each - np.roll(each, 1, axis=0)).max(axis=1).sum() for each in points)
    if length > _LONGEST_OUTLINE:
        raise TooLarge(f"{source!r} has an object whose outline is longer than {_LONGEST_OUTLINE:,} pixels.")
    # Only the pixels around the object are decoded, as an image may be large and have thousands.
    every = np.concatenate(points)
    left, top = np.floor(every.min(axis=0)).clip(0).astype(int)
    right, bottom = (np.ceil(every.max(axis=0)) + 1).clip(0).astype(int)
    window = mask[top:bottom, left:right]
    if window.size:
        shifted = [(each - (left, top)).round(6).reshape(-1).tolist() for each in points]
        window[coco.decode(coco.merge(coco.frPyObjects(shifted, *window.shape))) > 0] = number


def _of_run_lengths(outline: dict[str, Any], source: str, path: str, images: CheckedImages) -> Array:
    """Decode run lengths, and tell for each pixel of the upright image whether it is the object's."""
    height, width = outline["size"]
    pixels = None
    if 0 < height * width <= MOST_PIXELS and min(height, width) > 0:
        pixels = _decoded(outline["counts"], height, width)
    if pixels is None:
        raise bad_annotation(source, f"the run lengths of an object in {path!r} do not add up to their `size`")
    if frame := stored_frame(path, images, (width, height)):
        pixels = frame.upright_pixels(pixels)
    elif (width, height) != images.size_of(path):
        pixels = resized_to(pixels, images.size_of(path))
    return pixels > 0


def _decoded(counts: str | list[int], height: int, width: int) -> Array | None:
    from pycocotools import mask as coco

    if isinstance(counts, list):
        if sum(counts) != height * width or min(counts) < 0:
            return None
        return np.repeat((np.arange(len(counts)) % 2).astype(np.uint8), counts).reshape(width, height).T
    if not _RUN_LENGTHS.fullmatch(counts):
        return None
    encoded = {"size": [height, width], "counts": counts.encode()}
    try:
        pixels = coco.decode(encoded)
    except ValueError:
        return None
    # Runs that end too soon leave the last pixels unset, which only encoding them again shows.
    return pixels if coco.encode(pixels)["counts"] == encoded["counts"] else None
