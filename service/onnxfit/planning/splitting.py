"""Divides the rows between training and validation, as a spec asks."""

from dataclasses import replace

from onnxfit.data import splits
from onnxfit.data.binding import find_column
from onnxfit.data.lazy import Array
from onnxfit.planning.examples import Examples
from onnxfit.spec import Validation


def split(examples: Examples, validation: Validation, seed: int) -> tuple[Examples, Examples]:
    assert validation.fraction is not None
    dataset, fraction = examples.dataset, validation.fraction
    if validation.group_by is not None:
        name = find_column(dataset, validation.group_by, "validation.group_by")
        kept, held = splits.hold_out_groups(name, dataset.columns[name][examples.rows], fraction, seed)
    elif validation.order_by is not None:
        name = find_column(dataset, validation.order_by, "validation.order_by")
        kept, held = splits.hold_out_latest(name, dataset.columns[name][examples.rows], fraction)
    else:
        kept, held = splits.hold_out(len(examples.rows), fraction, seed, _class_of_each_row(examples))
    return replace(examples, rows=examples.rows[kept]), replace(examples, rows=examples.rows[held])


def _class_of_each_row(examples: Examples) -> Array | None:
    for term in examples.terms:
        if term.labels_rows and term.target:
            return term.labels(term.target.take(examples.dataset, examples.rows))
    return None
