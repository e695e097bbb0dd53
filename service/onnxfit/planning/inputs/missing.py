"""Applies a spec's `missing` to the columns that a job uses."""

from collections.abc import Mapping

import numpy as np

from onnxfit.data.lazy import Array, Column, missing_rows
from onnxfit.errors import InvalidSpec
from onnxfit.planning.inputs.kinds.base import Preparation
from onnxfit.schemas.descriptions import Notice


def rows_to_drop(in_use: Mapping[str, Column], job: Preparation) -> tuple[Array, tuple[Notice, ...]]:
    """Mark the rows that lack a value in any of these columns, with a warning if there are any, or refuse them."""
    lacking = np.zeros(max(map(len, in_use.values()), default=0), bool)
    counts = {}
    for name, column in in_use.items():
        gaps = missing_rows(column)
        if not gaps.any():
            continue
        lacking |= gaps
        counts[name] = int(gaps.sum())
        if job.spec.missing == "error":
            others = f", as in {counts[name]} rows in all" if counts[name] > 1 else ""
            raise InvalidSpec(
                f"Column {name!r}, row {gaps.argmax() + 1}: a value is missing{others}. "
                'Fill them in, or leave those rows out with "missing": "drop".',
                "missing_values",
            )
    if not counts:
        return lacking, ()
    where = ", ".join(f"{count} in {name!r}" for name, count in list(counts.items())[:10])
    if lacking.all():
        raise InvalidSpec(f"Every row lacks a value ({where}), so none is left.", "missing_values")
    which = " of the validation dataset" if job.dataset_id != job.spec.dataset_id else ""
    detail = f"{lacking.sum()} of {len(lacking)} rows{which} lack a value: {where}."
    return lacking, (Notice(code="rows_dropped", detail=detail),)
