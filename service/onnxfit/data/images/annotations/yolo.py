"""Reads YOLO's labels: a text file for each image, with a line for each object."""

import posixpath
import re
from collections.abc import Sequence

import numpy as np

from onnxfit.data.images.annotations.class_files import read_class_files
from onnxfit.data.images.annotations.data_yaml import DataYaml, read_data_yaml
from onnxfit.data.images.annotations.objects import MOST_CLASSES, ImageObjects, Name, Objects, bad_annotation
from onnxfit.data.images.annotations.outlines import MOST_POINTS
from onnxfit.data.images.annotations.pairing import paired, plain_stem
from onnxfit.data.lazy import Array
from onnxfit.data.media.archive import Archive
from onnxfit.data.media.own_parts import Claims
from onnxfit.data.media.paths import stem_of
from onnxfit.data.media.remarks import Remarks
from onnxfit.data.parts import Part
from onnxfit.errors import InvalidDataset, TooLarge

_LARGEST_FILE = 2**24
_FILES_TRIED, _HEAD_BYTES = 20, 200
_LINE_START = re.compile(rb"\W*\d+(\.0*)?([ \t,]+[-+\d.e]+){4}", re.IGNORECASE)
_LARGEST_FRACTION = 2  # a little over 1 is a box that reaches outside. Far more is a number of pixels.
_FORMAT = "a class number, then the centre's x and y, the width and the height, as fractions of the image"


def read_yolo(archive: Archive, images: Sequence[str], others: Sequence[str], remarks: Remarks) -> Objects | None:
    """Read the archive's YOLO labels. Returns None if it has none."""
    stems = {stem_of(image).casefold() for image in images}
    texts = [path for path in others if path.lower().endswith(".txt")]
    files = [path for path in texts if plain_stem(path).casefold() in stems]
    if not _look_like_labels(archive, files):
        return None
    pairs = paired(images, files)
    if not pairs:
        return None
    described = read_data_yaml(archive, others)
    names, read = _names(archive, others, described)
    has_key_points = bool(described and described.has_key_points)
    by_image = {image: _objects(archive, file, has_key_points) for image, file in pairs.items()}
    classes = _classes(list(by_image.values()), names, described.count if described else 0, min(read, default=""))
    for own in by_image.values():
        own.names = [classes[int(number)] for number in own.names]

    claims: Claims = {}
    if described:
        claims, lists = described.claims(archive, images, others, remarks)
        read |= {described.path, *lists}
    training = [image for image, parts in claims.items() if Part.TRAIN in parts]
    if described and training and pairs.keys().isdisjoint(training):
        raise bad_annotation(
            described.path, f"none of the images of `train`, such as {training[0]!r}, has a label file"
        )
    read |= set(pairs.values())
    label_folders = {posixpath.dirname(file) for file in pairs.values()}
    strays = [path for path in texts if path not in read and posixpath.dirname(path) in label_folders]
    strays = [path for path in strays if _look_like_labels(archive, [path])]
    remarks.leave_out("images_missing", "annotate no image that is there", *strays)

    # In this format, an image with no objects needs no file. A folder with no labels at all is just not annotated.
    image_folders = {posixpath.dirname(image) for image in pairs}
    for image in images:
        if image not in pairs and (posixpath.dirname(image) in image_folders or Part.TRAIN in claims.get(image, ())):
            remarks.add("labels_missing", "{} of the images have no label file, and count as having no objects", image)
            by_image[image] = ImageObjects(image, are_fractions=True)
    return Objects(by_image, list(dict.fromkeys(classes.values())), read | set(strays), claims)


def _look_like_labels(archive: Archive, files: Sequence[str]) -> bool:
    """Whether at least half of a few of these files begin as labels do. Captions lie beside images too."""
    filled = [path for path in files if archive.members[path].size > len("0 0 0 0")]
    tried = filled[:: max(1, len(filled) // _FILES_TRIED)]
    votes = sum(bool(_LINE_START.match(archive.read(path, _HEAD_BYTES).replace(b"\0", b""))) for path in tried)
    return votes > 0 and 2 * votes >= len(tried)


def _names(archive: Archive, others: Sequence[str], described: DataYaml | None) -> tuple[dict[int, str], set[str]]:
    """Find the classes' names by number. Returns them, and the files that list them."""
    if described and described.names:
        return described.names, {described.path}
    files = read_class_files(archive, others)
    if not files:
        return {}, set()
    # labelImg writes the list anew into each folder of labels, so the numbers may mean other things in each.
    twins = [file for file in files if posixpath.basename(file.path) == posixpath.basename(files[0].path)]
    longest = max(twins, key=lambda file: len(file.names))
    for file in twins:
        if not file.names.items() <= longest.names.items():
            raise bad_annotation(file.path, f"the classes are not those of {longest.path!r}. Give both the same list")
    return longest.names, {file.path for file in twins}


def _classes(objects: Sequence[ImageObjects], names: dict[int, str], count: int, listing: str) -> dict[int, Name]:
    """Give each class number its name, or itself if the dataset has no names. Refuses a number that has none."""
    if not names:
        highest = max((int(number) for own in objects for number in own.names), default=0)
        return {number: number for number in range(max(count, highest + 1))}
    for own in objects:
        if unnamed := [number for number in own.names if number not in names]:
            raise bad_annotation(
                own.source, f"class {unnamed[0]} is not among the {len(names):,} in {listing!r}, which count from 0"
            )
    return dict(sorted(names.items()))


def _objects(archive: Archive, path: str, has_key_points: bool) -> ImageObjects:
    objects = ImageObjects(path, are_fractions=True)
    lines = (line.partition("#")[0].split() for line in archive.text(path, _LARGEST_FILE).splitlines())
    seen = set()
    for line, words in enumerate(lines, 1):
        # Merged exports often repeat a line, and no detector can find one object twice.
        if not words or (key := " ".join(words)) in seen:
            continue
        seen.add(key)
        number, values = _numbers(words, path, line)
        # A box may be followed by a score, or by key points.
        is_polygon = len(values) >= 6 and len(values) % 2 == 0 and not has_key_points and not _has_key_points(values)
        if np.abs(values if is_polygon else values[:4]).max() > _LARGEST_FRACTION:
            raise bad_annotation(path, f"line {line} seems to count in pixels. A line has {_FORMAT}")
        if is_polygon:
            points = values.reshape(-1, 2)
            objects.add([*points.min(axis=0), *points.max(axis=0)], number, outline=[values])
        else:
            centre, size = values[:2], values[2:4]
            objects.add([*(centre - size / 2), *(centre + size / 2)], number)
    return objects


def _numbers(words: list[str], path: str, line: int) -> tuple[int, Array]:
    """Read a line's class number, and the numbers that follow it."""
    if len(words) > 2 * MOST_POINTS + 1:
        raise TooLarge(f"In {path!r}: line {line} has more than the limit of {MOST_POINTS:,} points.")
    refusal: InvalidDataset = bad_annotation(path, f"line {line} is {' '.join(words)[:80]!r}. A line has {_FORMAT}")
    try:
        values = np.array([float(word) for word in words])
    except ValueError:
        raise refusal from None
    if len(values) < 5 or not np.isfinite(values).all() or values[0] % 1 or not 0 <= values[0] < MOST_CLASSES:
        raise refusal
    return int(values[0]), values[1:]


def _has_key_points(values: Array) -> bool:
    """Whether a box is followed by points that each have an x, a y, and a visibility of 0, 1 or 2."""
    visibilities = values[6::3]
    return len(values) % 3 == 1 and bool(np.isin(visibilities, (0, 1, 2)).all() and (visibilities == 2).any())
