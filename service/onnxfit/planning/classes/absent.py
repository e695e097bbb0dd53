"""Finds the classes that a model knows and that no training row has. The plain loss would unlearn them."""

import numpy as np

from onnxfit.data import boxes
from onnxfit.errors import listed
from onnxfit.planning.examples import Examples
from onnxfit.planning.head.new_classes import NewHead
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import JobSpec
from onnxfit.targets.detectors.detector import Detector
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.terms import LossTerm


def absent_classes(spec: JobSpec, train: Examples, head: NewHead | None) -> list[tuple[int, ...]]:
    """List, for each loss, the positions of the classes that no row has and that the model is to keep.

    Several yes-or-no outputs count as a class each.
    """
    keeps = spec.absent_classes == "keep" and spec.init == "keep"
    by_loss: list[tuple[int, ...]] = []
    for place, term in enumerate(train.terms):
        absent = []
        if keeps and term.spec.target_type in ("classes", "boxes"):
            absent = _without_rows(term, train)
        if head and head.loss == place:
            absent = [position for position in absent if position in head.kept]
        by_loss.append(tuple(absent))
    return by_loss


def absence_warnings(terms: list[LossTerm], absent: list[tuple[int, ...]], adds_classes: bool) -> list[Notice]:
    """Warn of each loss's absent classes, and say what becomes of them."""
    warnings = []
    for term, places in zip(terms, absent, strict=True):
        if not places:
            continue
        names = term.spec.classes if term.spec.classes and not term.is_multi_label else range(term.classes_to_keep)
        outcome = "The model keeps what it knew of them."
        if term.has_nothing_to_learn(places) and not adds_classes:
            outcome = "The other rows alone could only teach the model one answer, so it learns nothing from them."
        detail = (
            f"No training row of {term.spec.target!r} has the classes {listed(names[place] for place in places)}. "
            f'{outcome} If they will never come again, give "absent_classes": "forget".'
        )
        warnings.append(Notice(code="classes_absent", detail=detail))
    return warnings


def _without_rows(term: LossTerm, examples: Examples) -> list[int]:
    if term.detector:
        return _without_objects(term, term.detector, examples)
    present = np.zeros(term.classes_to_keep, bool)
    for targets in examples.targets(term):
        if term.class_axis is not None and not term.soft_labels:
            present[targets[targets != IGNORED]] = True
        elif term.class_axis is not None or term.is_multi_label:
            by_class = np.moveaxis(targets, (term.class_axis or 0) + 1, 0)
            present |= by_class.reshape(len(present), -1).any(axis=1)
        else:
            present |= [(targets < 1).any(), (targets > 0).any()]
        if present.all():  # the other rows may be files, which are slow to decode
            break
    return np.flatnonzero(~present).tolist()


def _without_objects(term: LossTerm, detector: Detector, examples: Examples) -> list[int]:
    present = {int(label) for targets in examples.targets(term) for label in np.unique(targets[..., boxes.LABEL])}
    first = int(detector.layout.background == "first")
    return [place for place in range(first, first + detector.class_count) if place not in present]
