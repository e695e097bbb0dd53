"""Reads COCO: JSON files that list images, categories, and the objects in the images."""

import json
import math
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfit.data.class_names import is_background
from onnxfit.data.images.annotations.objects import ImageObjects, Name, Objects, Outline, bad_annotation, checked_names
from onnxfit.data.images.annotations.outlines import MOST_POINTS
from onnxfit.data.images.files import IMAGES
from onnxfit.data.media.archive import Archive
from onnxfit.data.media.names import FileIndex
from onnxfit.data.media.own_parts import Claims
from onnxfit.data.media.paths import part_of_file, stem_of, wrapper_of
from onnxfit.data.media.remarks import Remarks
from onnxfit.data.parts import Part, parts_named
from onnxfit.errors import InvalidDataset, TooLarge, first_line, listed

_LARGEST_FILE = 2**29
_LARGEST_NUMBER = 1e9


@dataclass(frozen=True)
class _File:
    """What one file says."""

    path: str
    images: list[tuple[str, ImageObjects]]  # each with the name that the file gives it
    classes: list[str]


def read_coco(archive: Archive, images: Sequence[str], others: Sequence[str], remarks: Remarks) -> Objects | None:
    """Read the archive's COCO files. Returns None if it has none."""
    paths = [path for path in others if path.lower().endswith(".json")]
    # The official files of captions, key points and stuff lie beside those of the objects.
    official = [path for path in paths if posixpath.basename(path).startswith("instances_")]
    if official:
        paths = [p for p in paths if p in official or posixpath.dirname(p) != posixpath.dirname(official[0])]
    files = [file for path in paths if (file := _read(archive, path))]
    if not any(own.names for file in files for _, own in file.images):
        return None

    wrapper = wrapper_of([*images, *(file.path for file in files)])
    named = parts_named(stem_of(file.path) for file in files)
    parts = {file.path: named.get(stem_of(file.path), part_of_file(file.path.removeprefix(wrapper))) for file in files}
    # A file of all images may lie beside the files of the parts, which come first.
    files.sort(key=lambda file: (parts[file.path] is None, parts[file.path] or 0))
    index = FileIndex(images, IMAGES)
    by_image: dict[str, ImageObjects] = {}
    claims: Claims = defaultdict(set)
    for file in files:
        part = parts[file.path]
        if part == Part.TEST and not any(own.names for _, own in file.images):
            continue  # its annotations are kept secret
        for image, own in _found(file, index, remarks):
            if part is not None:
                claims[image].add(part)
            earlier = by_image.setdefault(image, own)
            if earlier is not own and parts[earlier.source] == part and earlier.corners != own.corners:
                raise InvalidDataset(
                    f"{earlier.source!r} and {own.source!r} give the image {image!r} different objects. Keep one.",
                    "bad_annotation",
                )
    if not by_image:
        names = listed((name[:200] for file in files for name, _ in file.images), 3)
        detail = f"The archive has none of the images that {files[0].path!r} names, such as {names}."
        raise InvalidDataset(detail, "unknown_image")

    # CVAT marks whatever was painted with a brush as a crowd, and a detector learns nothing from crowds alone.
    if all(all(own.are_crowds) for own in by_image.values()):
        for own in by_image.values():
            own.are_crowds = [False] * len(own.are_crowds)
    classes: list[Name] = list(dict.fromkeys(name for file in files for name in file.classes))
    return Objects(by_image, classes, {file.path for file in files}, dict(claims))


def _found(file: _File, index: FileIndex, remarks: Remarks) -> list[tuple[str, ImageObjects]]:
    """Look up the images that a file names."""
    found = []
    for name, own in file.images:
        paths = index.closest(name, file.path)
        if len(paths) > 1:
            detail = f"In {file.path!r}: {name!r} could be any of {listed(paths)}. Give its folder too."
            raise InvalidDataset(detail, "unknown_image")
        if paths:
            found.append((paths[0], own))
        else:
            remarks.add("images_missing", f"The archive lacks {{}} of the images that {file.path!r} names", name)
    return found


def _read(archive: Archive, path: str) -> _File | None:
    """Read a file, unless it is JSON of some other kind."""
    if archive.members[path].size <= _LARGEST_FILE:
        content = archive.read(path).replace(b"\0", b"")
        if not all(key in content for key in (b'"images"', b'"file_name"')):
            return None
        del content
    try:
        whole = json.loads(archive.text(path, _LARGEST_FILE))
    except (ValueError, RecursionError) as error:
        raise bad_annotation(path, f"it is not valid JSON: {first_line(error)}") from None
    if not isinstance(whole, dict) or not isinstance(whole.get("images"), list) or "annotations" not in whole:
        return None
    annotations = _records(whole, "annotations", path)
    if annotations and not any("bbox" in each or "segmentation" in each for each in annotations):
        return None  # captions, or a label for each image

    names, placeholders = _categories(_records(whole, "categories", path), path)
    images: dict[str, tuple[str, ImageObjects]] = {}
    for number, image in enumerate(_records(whole, "images", path), 1):
        id, name = _id(image.get("id")), image.get("file_name")
        if id is None or not isinstance(name, str):
            raise bad_annotation(path, f"image {number} lacks its `id` or its `file_name`")
        if id in images:
            raise bad_annotation(path, f"two images have the id {id[:60]!r}")
        size = _numbers([image.get("width"), image.get("height")])
        images[id] = name[:2048], ImageObjects(path, (size[0], size[1]) if size and min(size) >= 1 else None)
    for number, annotation in enumerate(annotations, 1):
        image_id, category_id = _id(annotation.get("image_id")), _id(annotation.get("category_id"))
        if image_id not in images:
            raise bad_annotation(path, f"the `image_id` of annotation {number} is that of no image")
        if category_id not in names:
            raise bad_annotation(path, f"the `category_id` of annotation {number} is that of no category")
        where = f"annotation {number}, of {images[image_id][0][:200]!r},"
        outline = _outline(annotation.get("segmentation"), path, where)
        corners = _corners(annotation.get("bbox"), outline)
        if corners is None:
            raise bad_annotation(path, f"{where} has no `bbox` of four numbers")
        is_crowd = annotation.get("iscrowd") in (1, "1")
        images[image_id][1].add(corners, names[category_id], is_crowd, outline)
        placeholders.discard(category_id)
    return _File(path, list(images.values()), [name for id, name in names.items() if id not in placeholders])


def _records(whole: dict[str, Any], key: str, path: str) -> list[dict[str, Any]]:
    records = whole.get(key) or []
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise bad_annotation(path, f"`{key}` is no list of objects")
    return records


def _categories(categories: list[dict[str, Any]], path: str) -> tuple[dict[str, str], set[str]]:
    """Give the categories' names by id, in the order of the ids, and the ids of those that may be no objects."""
    names = {}
    for number, category in enumerate(categories, 1):
        id, name = _id(category.get("id")), _id(category.get("name"))
        if id is None or name is None or id in names:
            raise bad_annotation(path, f"category {number} lacks a `name`, or an `id` of its own")
        names[id] = name
    ids = sorted(names, key=lambda id: (len(id), id))
    # Roboflow adds a category for the project as a whole, and makes it the supercategory of all others.
    parents = dict(zip(names, (_id(category.get("supercategory")) for category in categories), strict=True))
    all_parents = set(parents.values())
    placeholders = {id for id, name in names.items() if name in all_parents and name != parents[id]}
    placeholders |= {id for id, name in names.items() if is_background(name)}
    return dict(zip(ids, checked_names([names[id] for id in ids], path), strict=True)), placeholders


def _id(value: object) -> str | None:
    """An id as text, since some tools write the same one as 7, 7.0 and "7"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if isinstance(value, int | str) else None


def _numbers(values: Any) -> list[float] | None:
    """A list's numbers, which may be in quotes. Returns None for anything else."""
    if not isinstance(values, list):
        return None
    try:
        numbers = [float(value) for value in values]
    except (TypeError, ValueError, OverflowError):
        return None
    return numbers if all(math.isfinite(each) and abs(each) < _LARGEST_NUMBER for each in numbers) else None


def _corners(box: object, outline: Outline | None) -> list[float] | None:
    if isinstance(outline, list) and (not box or box == [0, 0, 0, 0]):  # tools for polygons may leave it unfilled
        points = np.concatenate(outline).reshape(-1, 2)
        return [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]
    numbers = _numbers(box)
    if not numbers or len(numbers) != 4:
        return None
    left, top, width, height = numbers
    return [left, top, left + width, top + height]


def _outline(given: Any, path: str, where: str) -> Outline | None:
    if not given:
        return None
    if isinstance(given, dict):
        size, counts = _numbers(given.get("size")), given.get("counts")
        if not isinstance(counts, str) and (counts := _numbers(counts)):
            counts = [int(count) for count in counts]
        if not size or len(size) != 2 or not counts:
            raise bad_annotation(path, f"{where} has run lengths without a `size` or `counts`")
        return {"size": [int(side) for side in size], "counts": counts}
    if not isinstance(given, list) or not isinstance(given[0], list):
        given = [given]  # a single polygon, which some tools do not put in a list
    polygons = []
    for polygon in given:
        numbers = _numbers(polygon)
        if numbers is None or len(numbers) % 2:
            raise bad_annotation(path, f"{where} has a polygon that is no list of x and y")
        if len(numbers) >= 6:  # fewer points enclose nothing
            polygons.append(np.array(numbers))
    if sum(map(len, polygons)) > 2 * MOST_POINTS:
        raise TooLarge(f"In {path!r}: {where} has more than the limit of {MOST_POINTS:,} points.")
    return polygons or None
