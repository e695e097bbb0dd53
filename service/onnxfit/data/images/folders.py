"""Reads labels from the folders that images lie in."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from onnxfit.data.columns import ColumnSource, RaggedSource
from onnxfit.errors import InvalidDataset, listed

_SPLIT = re.compile(
    r"(.*[-_ ])?(train|training|val|valid|validation|dev|eval|test|testing)([-_ ]?(set|data|images|\d+))?",
    re.IGNORECASE,
)
_WHOLE_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")
_LAYOUTS = "Give each class a folder, such as `cat/1.jpg`, or add a table with a column of file names and the targets."


def refuse_splits(paths: Iterable[str]) -> None:
    """Refuse folders such as train/ and val/. They are not classes, and merged they would leak validation images."""
    splits = defaultdict(set)
    for folder in {posixpath.dirname(path) for path in paths}:
        parts = folder.split("/")
        for depth, part in enumerate(parts):
            if _SPLIT.fullmatch(part):
                splits[tuple(parts[:depth])].add(part)
    for parent, names in sorted(splits.items()):
        # Some classes are trains, such as `freight_train` and `steam_train`.
        if len(names) > 1 and not all(name.casefold().endswith("train") for name in names):
            raise InvalidDataset(
                f"The folders {listed('/'.join((*parent, name)) for name in sorted(names))} look like parts for "
                "training and validation. Upload each as a dataset of its own, and name one in the job's "
                "`validation.dataset_id`. If they are classes, rename them.",
                "split_folders",
            )


def folder_labels(paths: list[str]) -> ColumnSource | RaggedSource:
    """Make the column `label` from each image's folder.

    If all folders have whole numbers for names, the labels are numbers, so that 10 sorts after 9.
    """
    folders = [posixpath.dirname(path) for path in paths]
    wrapper = posixpath.commonpath(folders)
    labels = [folder.removeprefix(wrapper).lstrip("/") for folder in folders]
    if not any(labels):
        raise InvalidDataset(f"All the images lie in one folder, so they have no classes. {_LAYOUTS}", "no_labels")
    for path, label in zip(paths, labels, strict=True):
        if not label or "/" in label:
            where = "in a folder within a class's folder" if label else "beside the classes' folders"
            raise InvalidDataset(f"The image {path!r} lies {where}, so its class is unclear. {_LAYOUTS}", "no_labels")
    if all(_WHOLE_NUMBER.fullmatch(label) for label in set(labels)):
        numbers = np.array([int(label) for label in labels], np.int64)
        return ColumnSource("label", numbers.dtype, numbers.shape, [numbers.data])
    texts = [label.encode() for label in labels]
    return RaggedSource("label", "text", np.cumsum([0, *map(len, texts)]), texts)
