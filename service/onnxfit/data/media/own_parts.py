"""Finds which of an archive's files are for training, for validation and for testing."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from onnxfit.data.lazy import Array
from onnxfit.data.media.archive import Archive
from onnxfit.data.media.medium import Medium
from onnxfit.data.media.names import FileIndex, mostly
from onnxfit.data.media.paths import folders_of, stem_of, wrapper_of
from onnxfit.data.media.remarks import Remarks
from onnxfit.data.parts import Part, coincide, in_two_parts, part_named, parts_named

Claims = dict[str, set[Part]]  # for each file, the parts that it is said to be in

_LARGEST_LIST = 2**28
_TRAIN_AND_VALIDATION = re.compile(r"train[-_]?val", re.IGNORECASE)
_AFTER_THE_NAME = re.compile(r"(?:[ \t,]+-?\d+){1,8}\Z")  # a class number, or Pascal VOC's 1 and -1


def part_folders(paths: Iterable[str]) -> dict[str, tuple[Part, int]]:
    """For each file in a part's folder, give the part, and that folder's place in the path.

    The folders may be classes, so it takes two parts to tell them apart, since `train` may lie beside `bus`.
    """
    paths = list(paths)
    wrapper = wrapper_of(paths)
    by_folder: dict[str, tuple[Part, int]] = {}
    for folder in {posixpath.dirname(path) for path in paths}:
        for depth, name in enumerate(folders_of(f"{folder}/", wrapper), wrapper.count("/")):
            if (part := part_named(name)) is not None:
                by_folder[folder] = part, depth
                break
    if len({part for part, _ in by_folder.values()}) < 2:
        return {}
    return {path: by_folder[folder] for path in paths if (folder := posixpath.dirname(path)) in by_folder}


def parts_by_folder(paths: Iterable[str], needs_two: bool) -> dict[str, Part]:
    """Give the files that lie in a part's folder their part, where a table or annotations have their targets.

    The folders are then no classes, so their names need only mention a part, and a part may be divided again.
    """
    paths = list(paths)
    wrapper = wrapper_of(paths)
    routes = {path: tuple(folders_of(path, wrapper)) for path in paths}
    distinct = set(routes.values())
    named = parts_named(name for route in distinct for name in route)
    if not mostly(not named.keys().isdisjoint(route) for route in routes.values()):
        named = {name: part for name, part in named.items() if part_named(name) is not None}
    with_training = {route[:at] for route in distinct for at, name in enumerate(route) if named.get(name) == Part.TRAIN}
    by_route = {}
    for route in distinct:
        found = [(at, named[name]) for at, name in enumerate(route) if name in named]
        if found:
            within = [part for at, part in found if route[:at] in with_training]
            by_route[route] = max([found[0][1], *within])
    parts = set(by_route.values())
    if parts == {Part.TRAIN} or (needs_two and len(parts) < 2):
        return {}
    return {path: by_route[route] for path, route in routes.items() if route in by_route}


def listed_files(archive: Archive, path: str, index: FileIndex) -> tuple[list[str], list[str]]:
    """Read a list with a file on each line. Returns the files, and the lines that fit none or several."""
    files, unknown = [], []
    for line in archive.text(path, _LARGEST_LIST).splitlines():
        line = line.strip()[:2048]
        if not line or line.startswith("#"):
            continue
        # The name may have spaces and end in a number, so the whole line is tried first.
        names = dict.fromkeys([line.strip('"'), _AFTER_THE_NAME.sub("", line), line.split()[0]])
        found = next(filter(None, (index.closest(name, path) for name in names)), [])
        if len(found) == 1:
            files += found
        else:
            unknown.append(line)
    return files, unknown


def claims_of_lists(
    archive: Archive,
    others: Iterable[str],
    files: Iterable[str],
    medium: Medium,
    remarks: Remarks,
    preferred: str = "main",
) -> tuple[Claims, set[str]]:
    """Read lists such as `train.txt`. Returns what they say, and which of the `others` they are.

    An archive may hold several divisions of the same files, for other tasks or folds. The first to name a file
    counts, beginning with those in the `preferred` folder.
    """
    divisions = _divisions(others, preferred)
    if not divisions:
        return {}, set()
    index = FileIndex(files, medium)
    claims: Claims = {}
    lists = set()
    for division in divisions:
        own: Claims = defaultdict(set)
        for path, part in division.items():
            named, unknown = listed_files(archive, path, index)
            if not named:
                continue
            lists.add(path)
            for file in named:
                own[file].add(part)
            if not claims:
                sentence = f"{{}} of the lines of {path!r} name no {medium.noun}, or several"
                remarks.add(f"{medium.plural}_missing", sentence, *unknown)
        claims = own | claims
    return claims, lists


def _divisions(others: Iterable[str], preferred: str) -> list[dict[str, Part]]:
    """Group the lists, so that a group has one folder and at most one list for each part. The plainest come first."""
    lists = {path for path in others if path.lower().endswith(".txt")}
    counts: dict[tuple[str, Part], int] = defaultdict(int)
    divisions: dict[tuple[bool, bool, int, str], dict[str, Part]] = defaultdict(dict)
    named = parts_named(map(stem_of, lists))
    for path in sorted(lists, key=lambda path: (len(path), path)):
        if (part := named.get(stem_of(path))) is None:
            continue
        folder, name = posixpath.split(path)
        if "_" in name and posixpath.join(folder, name.rpartition("_")[2]) in lists:
            continue  # Pascal VOC has a `cat_train.txt` for each class, beside its `train.txt`
        # `trainval.txt` repeats `val.txt`, so it only adds the files that no other list has.
        is_union = bool(_TRAIN_AND_VALIDATION.search(stem_of(path)))
        is_other_task = posixpath.basename(folder).lower() != preferred
        divisions[is_other_task, is_union, counts[folder, part], folder][path] = part
        counts[folder, part] += not is_union
    return [divisions[key] for key in sorted(divisions)]


def settled_parts(
    paths: Sequence[str], claims: Claims, folders: dict[str, Part], medium: Medium, remarks: Remarks
) -> Array | None:
    """Give each row the part of its file, by the dataset's `claims` or else its `folders`.

    Returns None if that leaves a single part.
    """
    said = []
    for path in paths:
        parts = set(claims.get(path, ()))
        if path in folders and (not parts or folders[path] == Part.TEST):
            parts.add(folders[path])
        said.append(parts)
    training = [parts for parts in said if Part.TRAIN in parts]
    if training and all(len(parts) > 1 for parts in training):
        # Small samples are often published so, with `val` pointing at the training files.
        both = [path for path, parts in zip(paths, said, strict=True) if Part.TRAIN in parts]
        remarks.add(*coincide(medium.plural), *both)
        for parts in training:
            parts.intersection_update({Part.TRAIN})
    codes = []
    for path, parts in zip(paths, said, strict=True):
        if not parts and training:
            sentence = f"{{}} of the {medium.plural} are in none of the parts, and are not used"
            remarks.add(f"{medium.plural}_in_no_part", sentence, path)
            parts = {Part.UNUSED}
        if Part.TRAIN in parts and len(parts) > 1:
            remarks.add(*in_two_parts(medium.plural), path)
            parts = parts - {Part.TRAIN}
        codes.append(min(parts, default=Part.TRAIN))
    return np.array(codes, np.uint8) if len(set(codes)) > 1 else None
