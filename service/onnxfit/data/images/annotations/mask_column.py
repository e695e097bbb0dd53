"""Makes the column `mask`, from a file for each image or from any other source of class numbers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from onnxfit.data import masks
from onnxfit.data.columns import RaggedSource
from onnxfit.data.images.annotations.class_files import ClassFile
from onnxfit.data.images.annotations.frames import stored_frame
from onnxfit.data.images.annotations.mask_census import Census
from onnxfit.data.images.annotations.mask_classes import classes_of
from onnxfit.data.images.annotations.mask_files import open_mask
from onnxfit.data.images.annotations.objects import Name
from onnxfit.data.images.checked import CheckedImages
from onnxfit.data.lazy import Array
from onnxfit.data.masks import GREY
from onnxfit.data.media.checked import in_threads, shared_shape
from onnxfit.data.media.remarks import Remarks
from onnxfit.errors import InvalidDataset

_CHUNK_BYTES = 2**22


def column_of_files(
    files: dict[str, str],
    listings: Sequence[ClassFile],
    paths: list[str],
    images: CheckedImages,
    scratch: Path,
    remarks: Remarks,
) -> RaggedSource:
    """Make the column from the mask `files`, which are by image. An image that has none gets a missing value."""
    archive = images.archive
    census = Census()
    has_both = False  # whether any one mask has 1 and 255
    for own in in_threads(lambda file: Census.of(open_mask(archive, file), file), sorted(set(files.values()))):
        census.add(own)
        has_both |= {GREY, 255 * GREY} <= own.pixels.keys()
    classes = classes_of(census, listings, remarks)
    if census.pixels.keys() == {0, GREY, 255 * GREY} and not has_both and len(classes.names) == 2:
        sentence = "Some masks have 0 and 1, but {} or more have 0 and 255. Both 1 and 255 were taken as the foreground"
        remarks.add("masks_differ", sentence, census.first_seen[255 * GREY])
        classes = replace(classes, numbers={0: 0, GREY: 1, 255 * GREY: 1}, by_place=False)
    resized = []

    def numbers_of(path: str) -> Array | None:
        if path not in files:
            return None
        numbers = classes.numbered(open_mask(archive, files[path]))
        size = numbers.shape[1], numbers.shape[0]
        if size == images.size_of(path):
            return numbers
        if frame := stored_frame(path, images, size):
            return frame.upright_pixels(numbers)
        _check_same_proportions(files[path], size, path, images.size_of(path))
        resized.append(files[path])
        return resized_to(numbers, images.size_of(path))

    column = mask_column(numbers_of, classes.names, paths, images, scratch)
    sentence = "{} of the masks have another size than their image, and were scaled to it"
    remarks.add("masks_resized", sentence, *sorted(resized))
    if classes.values:
        column.facts["values"] = classes.values
    return column


def mask_column(
    numbers_of: Callable[[str], Array | None],
    classes: list[Name],
    paths: list[str],
    images: CheckedImages,
    scratch: Path,
) -> RaggedSource:
    """Make the column from a function that gives an image's class numbers. It is called in several threads."""

    def packed(path: str) -> tuple[bytes, Array]:
        numbers = numbers_of(path)
        if numbers is None:
            return b"", np.zeros(len(classes), np.int64)
        return masks.pack(numbers), np.array(Image.fromarray(numbers).histogram()[: len(classes)])

    rows, counts = np.zeros((2, len(classes)), np.int64)
    offsets = [0]
    with (spool := scratch / "masks").open("wb") as file:
        for content, pixels in in_threads(packed, paths):
            images.archive.count(file.write(content))
            offsets.append(file.tell())
            rows += pixels > 0
            counts += pixels
    shape = shared_shape({images.shapes[path][:2] for path in paths if path})
    facts = {"shape": shape, "classes": classes, "rows": rows.tolist(), "counts": counts.tolist()}
    return RaggedSource(masks.KIND, masks.KIND, np.array(offsets), _chunks(spool), facts)


def resized_to(numbers: Array, size: tuple[int, int]) -> Array:
    return np.asarray(Image.fromarray(numbers).resize(size, Image.Resampling.NEAREST))


def _check_same_proportions(mask: str, size: tuple[int, int], image: str, image_size: tuple[int, int]) -> None:
    """Refuse a mask that is no scaled copy of its image. It may be cropped, padded, turned or another image's."""
    (width, height), (image_width, image_height) = size, image_size
    # Each side of the smaller one may have been rounded.
    if abs(width * image_height - height * image_width) > max(width + height, image_width + image_height):
        raise InvalidDataset(
            f"The mask {mask!r} has a size of {width}x{height}, but its image {image!r} has {image_width}x"
            f"{image_height}. Give a mask the size of its image, or at least its proportions.",
            "bad_mask",
        )


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
