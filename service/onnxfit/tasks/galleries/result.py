"""Shows the images that a job was measured on, with what onnxruntime finds in them before and after."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from onnxfit.data.columns import open_dataset
from onnxfit.data.lazy import Array, row_number
from onnxfit.drawing.annotations import Legend
from onnxfit.errors import InvalidInput
from onnxfit.graph.files import OnnxFile, open_model
from onnxfit.losses import build_loss
from onnxfit.losses.base import LossFunction
from onnxfit.losses.classification import ClassificationLoss
from onnxfit.losses.detection import Detection
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.planning.planner import make_plan
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.runtime.values import CPU, to_numpy
from onnxfit.schemas.descriptions import Notice
from onnxfit.schemas.galleries import Annotation
from onnxfit.schemas.tasks import ShowResult
from onnxfit.targets.terms import LossTerm
from onnxfit.tasks.galleries.dataset import StoredImages
from onnxfit.tasks.galleries.inputs import first_images
from onnxfit.tasks.galleries.pages import input_as_image, rows_on, true_boxes, write_page
from onnxfit.training.evaluation.scoring import by_reference
from onnxfit.training.objective.forward import forward

_MOST_BOXES = 100  # in an image, as COCO's measures count them


@ShowResult.implementation
def show_result(task: ShowResult) -> Path:
    name, settings = first_images(task.spec.preprocess)
    plan = make_plan(task.spec, task.files, task.scratch)
    measured = plan.measured
    term = _term_to_show(measured.terms)
    shown = replace(measured, rows=rows_on(task.page, measured.rows), terms=[term])
    loss = build_loss(term, CPU)
    before = _outputs(plan.model, loss, shown)
    after = _outputs(open_model(task.files[task.retrained_id]), loss, shown)

    legend = StoredImages(open_dataset(task.files[task.spec.dataset_id])).legend()
    validation_id = task.spec.split and task.spec.split.dataset_id
    stored = StoredImages(open_dataset(task.files[validation_id or task.spec.dataset_id]))
    annotator = _Annotator(loss, legend, task.min_score)
    images, items = shown.dataset.columns[name], []
    assert term.target is not None
    for row, old, new in zip(shown.rows.tolist(), before, after, strict=True):
        item, size = stored.item_of(row_number(images, row) - 1, input_as_image(images[row], settings))
        item.truth = annotator.truth(term.target.take(shown.dataset, np.array([row])), size)
        item.before = annotator.found(old, size)
        item.after = annotator.found(new, size)
        items.append(item)
    return write_page(task.page, len(measured.rows), items, legend, _notes(plan), task.scratch)


def _term_to_show(terms: list[LossTerm]) -> LossTerm:
    for term in terms:
        if term.spec.kind == "detection" or term.pixels or term.labels_rows:
            return term
    raise InvalidInput(
        "This job's model gives no boxes, masks or single labels, so it has no images to show.", "no_images"
    )


@torch.no_grad()
def _outputs(model: OnnxFile, loss: LossFunction, shown: Examples) -> list[Tensor]:
    """Run a file on each row by itself, which bounds the memory. Each output is a batch of one."""
    network = by_reference(reference_runner_for(model, [loss.term.reading]), shown)
    outputs = []
    for flat in shown.in_order(1):
        batch = shown.batch(flat)
        [(output, _)] = forward(network, [loss], replace(batch, targets=[None]))
        outputs.append(output)
    return outputs


@dataclass(frozen=True)
class _Annotator:
    """Turns the target or the output of a batch of one row into its annotation. `size` is that of a mask's picture."""

    loss: LossFunction
    legend: Legend
    min_score: float

    def truth(self, target: Array, size: tuple[int, int]) -> Annotation:
        if isinstance(self.loss, Detection):
            return Annotation(boxes=true_boxes(target[0], self._classes, self.legend))
        return self._of_labels(self.loss.term.labels(target)[0], size)

    def found(self, output: Tensor, size: tuple[int, int]) -> Annotation:
        if isinstance(self.loss, Detection):
            [objects] = self.loss.detections(output)
            found = [
                self.legend.box(corners, self._classes[int(label)], round(score, 4))
                for *corners, label, score in objects[:_MOST_BOXES].tolist()
                if score >= self.min_score
            ]
            return Annotation(boxes=found)
        assert isinstance(self.loss, ClassificationLoss)
        logits = to_numpy(self.loss.logits(output))[0]
        if self.loss.term.class_axis is None:
            return self._of_labels(logits > 0, size)
        return self._of_labels(logits.argmax(axis=-1), size)

    def _of_labels(self, labels: Array, size: tuple[int, int]) -> Annotation:
        if self.loss.term.pixels:
            return Annotation(mask=self.legend.overlay(labels, self._classes, size))
        if labels < 0:  # ignored
            return Annotation()
        return Annotation(label=str(self._classes[int(labels)]))

    @property
    def _classes(self) -> Sequence[object]:
        term = self.loss.term
        return term.spec.classes or range(term.class_count or 2)


def _notes(plan: Plan) -> list[Notice]:
    notes = []
    if plan.folds or any(warning.code == "not_validated" for warning in plan.warnings):
        detail = "The retrained model was trained on these images, so it may do worse on others."
        notes.append(Notice(code="not_held_out", detail=detail))
    if plan.spec.head:
        detail = (
            "Before is the uploaded model with its new last layer, which is untrained for any class that the model "
            "did not know."
        )
        notes.append(Notice(code="new_head", detail=detail))
    return notes
