"""A detector's classes: which of its scores is the background or the objectness, and which the data's classes are."""

from dataclasses import dataclass

import numpy as np

from onnxfit.data import boxes
from onnxfit.data.class_names import BACKGROUND, is_background, plain_name
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array, files_behind
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.interface import Label
from onnxfit.spec.detectors import Background
from onnxfit.targets.detectors.levels import Level, ScoreActivation
from onnxfit.targets.detectors.probe import DecoderProbe
from onnxfit.targets.masks import are_numbered

_DOMINANT = 0.7  # the mean probability that shows a score to be the background's


@dataclass(frozen=True)
class BoxFeed:
    """Feeds a prepared column of boxes, with each label as the position of its score."""

    column: str
    positions: tuple[int, ...]  # for each of the dataset's classes

    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        objects = np.array(dataset.columns[self.column].take(rows, axis=0), np.float32)
        labels = objects[..., boxes.LABEL].astype(np.int64)
        objects[..., boxes.LABEL] = np.array([*self.positions, boxes.NO_OBJECT])[labels]
        return objects


def holds_boxes(dataset: ColumnDataset, columns: list[str]) -> bool:
    files = files_behind(dataset.columns[columns[0]]) if len(columns) == 1 else None
    return files is not None and files.kind == boxes.KIND


def classes_in(dataset: ColumnDataset, column: str) -> tuple[list[Label], list[Label]]:
    """The classes that a column of boxes lists, and those of them that it has objects of."""
    files = files_behind(dataset.columns[column])
    assert files is not None
    labels = {label for content in files[:] for label in boxes.unpack(content)["label"].tolist()}
    classes = files.facts["classes"]
    return classes, [classes[label] for label in sorted(labels)]


def has_objectness(level: Level, names: list[Label] | None, probe: DecoderProbe) -> bool:
    """Whether the first of a level's sigmoids is for any object, as in YOLOv5's rows of box, objectness and classes."""
    scores = level.scores
    if level.objectness or level.activation == "softmax" or scores.count == 1:
        return level.objectness is not None
    if names and len(names) == scores.count:
        return False
    layers = probe.layers_behind(scores.value)
    follows_the_box = scores.columns[0] == 4 and all(layer.has_cells for layer in layers)
    return follows_the_box and bool(names or scores.outer > 1 or level.boxes.skipped or level.activation == "none")


def background_of(
    logits: Array, activation: ScoreActivation, names: list[Label] | None, usual: Background
) -> Background:
    """Tell which score means no object, from the classes' names and from the logits of a real image."""
    count = logits.shape[1]
    if activation == "sigmoid" or count == 1:
        return "none"
    # Most candidates show no object. Sigmoids then all have logits below 0, where a softmax has one that leads.
    highest = np.median(logits.max(axis=1))
    if names and len(names) == count:
        if is_background(names[0]) or is_background(names[-1]):
            return "first" if is_background(names[0]) else "last"
        if activation == "none" and highest < 0:
            return "none"
    elif activation == "none" and not names and highest < -1:
        return "none"
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    first, *_, last = (powers / powers.sum(axis=1, keepdims=True)).mean(axis=0)
    if max(first, last) > _DOMINANT and (usual != "none" or highest > 0):
        return "first" if first > last else "last"
    return "last" if usual == "none" and names and len(names) == count - 1 else usual


def with_background(classes: list[Label], background: Background | None) -> list[Label]:
    """Name all of a detector's class scores, given the classes of its objects."""
    if background == "first":
        return [BACKGROUND, *classes]
    if background == "last":
        return [*classes, BACKGROUND]
    return list(classes)


def without_background(names: list[Label], background: Background | None) -> list[Label]:
    """The classes of objects, from a list that may name the background too, in its place."""
    if names and background == "first" and is_background(names[0]):
        return names[1:]
    if names and background == "last" and is_background(names[-1]):
        return names[:-1]
    return names


def classes_for_a_head(dataset: ColumnDataset, column: str) -> list[Label]:
    """The classes that a column of boxes lists. Some tools list a background, which no object has."""
    classes, used = classes_in(dataset, column)
    return [label for label in classes if label in used or not is_background(label)]


def of_objects(names: list[Label] | None, count: int, background: Background | None) -> list[Label] | None:
    """Keep the names of a detector's `count` classes of objects. None if the list is for something else."""
    if names and background != "none" and len(names) == count + 1:
        return names[1:] if background == "first" else names[:-1]
    return names if names and len(names) == count else None


def place_of(label: Label, known: list[Label]) -> int | None:
    """Find a class among those of a model. Another spelling does, if there is no exact one."""
    for spelling in (str, plain_name):
        names = list(map(spelling, known))
        if spelling(label) in names:
            return names.index(spelling(label))
    return None


def matched(
    known: list[Label] | None, count: int, dataset: ColumnDataset, column: str
) -> tuple[list[Label], list[int | None]]:
    """Match the data's classes to a model's `count`. Returns the latter's names, and where each of the former lies."""
    listed_classes, used = classes_in(dataset, column)
    if known is None or are_numbered(known):
        known = next((own for own in (listed_classes, classes_for_a_head(dataset, column)) if len(own) == count), known)
    known = known or list(range(count))
    places = [place_of(label, known) for label in listed_classes]
    if all(isinstance(label, int) for label in listed_classes) and None in places:
        places = [int(label) if int(label) < count else None for label in listed_classes]
    unknown = [label for label, place in zip(listed_classes, places, strict=True) if place is None and label in used]
    if unknown:
        own = f"{count} with no names" if are_numbered(known) else listed(known)
        raise InvalidSpec(
            f"The column {column!r} has objects of the classes {listed(unknown)}, which the model lacks. It has {own}. "
            'To give it the data\'s classes, add "head": {}. To rename its own, list their new names in `classes`.',
            "unknown_class",
        )
    return known, places
