"""Checks that no label names an action that its row's mask forbids. Its loss would dwarf that of all other rows."""

import numpy as np

from onnxfit.data.binding import columns_of
from onnxfit.data.lazy import row_number
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.outputs.decisions import decisions_behind
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.planning.examples import Examples
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.probing import Probe
from onnxfit.targets.terms import LossTerm
from onnxfit.transformer_names import attention_mask, is_mask

_FORBIDDEN = 5e3  # masks lower a score by at least 10,000, where a model's own opinion differs by tens
_ROWS_AT_ONCE, _MOST_ROWS = 2**10, 2**17


def check_labels_are_allowed(model: OnnxFile, examples: Examples) -> None:
    """Refuse a row whose label is an action that the row's mask forbids."""
    masks = [name for name in examples.binding.rows if is_mask(name)]
    masks = [name for name in masks if "action" in name.lower() or not attention_mask([name])]
    for term in examples.terms:
        chooses = term.class_axis is not None and decisions_behind(model.program, term.reading.output)
        if masks and chooses and not term.soft_labels and not term.pixels:
            try:
                _check(model, examples, term, masks)
            except ReferenceRunFailed as failure:
                raise InvalidSpec(f"The model does not run on this data: {failure}", "model_fails") from None


def _check(model: OnnxFile, examples: Examples, term: LossTerm, masks: list[str]) -> None:
    """Run the model on the rows that mask some actions, and look for a label whose score the mask has lowered."""
    assert term.target is not None
    assert term.class_axis is not None
    assert term.row_shape is not None
    dataset, binding = examples.dataset, examples.binding
    axis = term.class_axis + 1
    probe = Probe(model, [term.reading], binding, dataset)
    checked = examples.rows[:_MOST_ROWS]
    for rows in np.split(checked, range(_ROWS_AT_ONCE, len(checked), _ROWS_AT_ONCE)):
        given = np.hstack([binding.rows[name].take(dataset, rows).reshape(len(rows), -1) for name in masks])
        rows = rows[(given != given[:, :1]).any(axis=1)]
        if not len(rows):
            continue
        scores = probe.run(rows, binding.fixed_rows)[term.reading.output].reshape(-1, *term.row_shape)[: len(rows)]
        labels = np.expand_dims(term.target.take(dataset, rows), axis)
        gaps = scores.max(axis, keepdims=True) - np.take_along_axis(scores, labels.clip(0), axis)
        is_forbidden = ((gaps > _FORBIDDEN) & (labels != IGNORED)).reshape(len(rows), -1).any(axis=1)
        if is_forbidden.any():
            column = columns_of(term.spec.target)[0]
            raise InvalidSpec(
                f"Column {column!r}, row {row_number(dataset.columns[column], rows[is_forbidden][0])}: the mask "
                f"{listed(masks)} forbids this label, so the model can never give it. Check which value of the mask "
                f"allows a class, or set the label to {IGNORED}, which is ignored.",
                "bad_target",
            )
