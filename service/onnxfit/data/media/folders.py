"""Reads labels from the folders that files lie in."""

import re
from collections import defaultdict

import numpy as np

from onnxfit.data.columns import ColumnSource, RaggedSource
from onnxfit.data.media.medium import Medium
from onnxfit.data.media.paths import folders_of, wrapper_of
from onnxfit.data.parts import Part
from onnxfit.errors import InvalidDataset, listed

_WHOLE_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")


def folder_labels(paths: list[str], in_parts: dict[str, tuple[Part, int]], medium: Medium) -> dict[str, str]:
    """Give each file its folder's name. `in_parts` has the files in the folders of parts, which are no classes.

    With parts, the files outside them get no label, nor do those of a held-out part that has no classes.
    """
    if not in_parts:
        wrapper = wrapper_of(paths)
        return _labels({path: folders_of(path, wrapper) for path in paths}, "", medium)
    wrapper = wrapper_of(in_parts)
    by_place: dict[tuple[Part, str], dict[str, list[str]]] = defaultdict(dict)
    for path, (part, depth) in in_parts.items():
        folders = folders_of(path)
        name = folders.pop(depth)
        by_place[part, name][path] = folders[wrapper.count("/") :]
    labels: dict[str, str] = {}
    for (_, name), inside in sorted(by_place.items()):
        distinct = {tuple(folders) for folders in inside.values()}
        if len(distinct) > 1:
            # A part's classes may lie in a wrapping folder of their own, as in `train/train/cat`.
            depth = wrapper_of(f"{'/'.join(folders)}/" for folders in distinct if folders).count("/")
            depth = min(depth, max(map(len, distinct)) - 1)
            labels |= _labels({path: folders[depth:] for path, folders in inside.items()}, f" in {name!r}", medium)
        elif only := distinct.pop():
            labels |= dict.fromkeys(inside, only[-1])
    labels = _without_made_up_classes(labels, in_parts)
    if not any(in_parts[path][0] == min(by_place)[0] for path in labels):
        raise InvalidDataset(
            f"The folders {listed(sorted(wrapper + name for _, name in by_place))} look like parts for training and "
            f"validation, but their {medium.plural} have no classes. {medium.layouts} If these folders are classes, "
            "rename them.",
            "split_folders",
        )
    return {path: labels[path] for path in paths if path in labels}


def label_column(labels: list[str]) -> ColumnSource | RaggedSource:
    """Make the column `label`. If all labels are whole numbers, they are stored so, and 10 sorts after 9."""
    if all(_WHOLE_NUMBER.fullmatch(label) for label in set(labels)):
        numbers = np.array([int(label) for label in labels], np.int64)
        return ColumnSource("label", numbers.dtype, numbers.shape, [numbers.data])
    return RaggedSource.of_texts("label", labels)


def _labels(folders: dict[str, list[str]], within: str, medium: Medium) -> dict[str, str]:
    """Take each file's one folder for its label. Refuses a file that has none, or several."""
    if not any(folders.values()):
        detail = f"All the {medium.plural} lie in one folder, so they have no classes. {medium.layouts}"
        raise InvalidDataset(detail, "no_labels")
    for path, names in folders.items():
        if len(names) != 1:
            where = "in a folder within a class's folder" if names else f"beside the classes' folders{within}"
            detail = f"The {medium.noun} {path!r} lies {where}, so its class is unclear. {medium.layouts}"
            raise InvalidDataset(detail, "no_labels")
    return {path: names[0] for path, names in folders.items()}


def _without_made_up_classes(labels: dict[str, str], in_parts: dict[str, tuple[Part, int]]) -> dict[str, str]:
    """Drop the parts whose one folder is no class, such as `test/unknown` or `train/images`."""
    classes: dict[Part, set[str]] = defaultdict(set)
    for path, label in labels.items():
        classes[in_parts[path][0]].add(label)
    known = set().union(*(names for names in classes.values() if len(names) > 1))
    return {path: label for path, label in labels.items() if label in known}
