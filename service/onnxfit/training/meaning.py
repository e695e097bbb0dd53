"""What a job's weights mean: its input columns, classes, adapters and rows. `resume_from` must keep to these."""

import hashlib
from typing import Any

import numpy as np

from onnxfit.data.binding import columns_of
from onnxfit.errors import InvalidSpec, listed
from onnxfit.planning.plan import Plan


def meaning_of(plan: Plan) -> dict[str, Any]:
    """Describe a job's columns, classes, adapters and rows, as a checkpoint records them."""
    train = (plan.whole or plan).train
    # A dataset is recognised by its size and its first row, which is far cheaper than hashing all of it.
    first_rows = [array.tolist() if array.dtype == object else array.tobytes() for array in train.take(np.arange(1))]
    columns = train.binding.columns()
    if plan.spec.window:  # its inputs' columns are made from the table's
        columns = {name: columns_of(plan.spec.inputs.get(name)) for name in columns}
    return {
        "columns": columns,
        "classes": {term.reading.output: term.spec.classes for term in train.terms},
        "lora": {adapter.matrix: adapter.scale for adapter in plan.adapters},
        "dataset": hashlib.sha256(repr((train.dataset.rows, first_rows)).encode()).hexdigest(),
        "rows": hashlib.sha256(train.rows.tobytes()).hexdigest(),
    }


def check_meaning(plan: Plan, earlier: dict[str, Any]) -> None:
    """Raise `InvalidSpec` if this job would give the earlier job's weights another meaning."""
    now = meaning_of(plan)
    for name, columns in now["columns"].items():
        before = earlier["columns"].get(name, columns)
        if columns != before and set(columns) & set(before):  # columns that all have new names are allowed
            raise InvalidSpec(
                f"The job in `resume_from` fed {name!r} with {listed(before, 30)}. Give those in `inputs`."
            )
    for output, classes in now["classes"].items():
        before = earlier["classes"].get(output) or classes
        if classes and classes != before:
            raise InvalidSpec(
                f"The job in `resume_from` had the classes {listed(before, 30)}. Give those in `classes`."
            )
    if now["lora"] != earlier["lora"]:
        raise InvalidSpec("`resume_from` needs the same `lora` as that job.")
    holds_out = plan.spec.split and plan.spec.split.fraction
    if holds_out and now["dataset"] == earlier["dataset"] and now["rows"] != earlier["rows"]:
        raise InvalidSpec(
            "The job in `resume_from` trained on rows that this `validation` would hold out. Give the same "
            "`validation` and `seed`, or a validation dataset."
        )
