"""Refuses inputs that would show a forecaster what it is to predict."""

from collections.abc import Collection, Mapping

import numpy as np

from onnxfit.data.lazy import Array
from onnxfit.data.windows.columns import Windows
from onnxfit.errors import InvalidSpec, listed
from onnxfit.planning.inputs.windows.layouts import Layout

_WINDOWS_TRIED, _FEWEST_CHANGES = 256, 16


def refuse_targets_ahead(layouts: Mapping[str, Layout], targets: Collection[str]) -> None:
    """Refuse an input that takes a target over the horizon."""
    for name, layout in layouts.items():
        if layout.is_future and (leaked := [each for each in layout.columns if each in targets]):
            raise InvalidSpec(
                f"The input {name!r} takes steps of the horizon, where {listed(leaked)} is what the model is to "
                "predict. In `inputs`, give it columns that are known ahead, or a constant. If it takes the past, "
                "leave it out of `window.future`."
            )


def refuse_shifted_targets(layouts: Mapping[str, Layout], targets: Collection[str], windows: Windows) -> None:
    """Refuse a column that is a target moved by some steps, if an input would then hold a part of the horizon."""
    tried = np.unique(np.linspace(0, len(windows) - 1, _WINDOWS_TRIED).astype(np.int64))
    for name, layout in layouts.items():
        last_step = windows.table_rows(tried, layout.offsets(windows.horizon)[-1:])[:, 0]
        for column in (each for each in layout.columns if each not in targets):
            values = windows.table.columns[column].take(last_step, axis=0).reshape(-1, 1)
            if target := next((each for each in targets if _foretell(values, each, windows, tried)), None):
                raise InvalidSpec(
                    f"The column {column!r} repeats the target {target!r} from another step, so the input {name!r} "
                    "would hold what the model is to predict. Leave it out with `ignore`, or name the input's columns "
                    "in `inputs`."
                )


def _foretell(values: Array, target: str, windows: Windows, tried: Array) -> bool:
    """Whether one value for each of these windows always equals the target at one step of the horizon."""
    column = windows.table.columns[target]
    if (values.dtype.kind == "U") != (column.dtype.kind == "U"):
        return False
    rows = windows.table_rows(tried, np.arange(-1, windows.horizon))
    steps = column.take(rows.reshape(-1), axis=0).reshape(rows.shape)
    last, ahead = steps[:, :1], steps[:, 1:]
    # A target that hardly changes is also equal to its own past.
    return bool(((values == ahead).all(axis=0) & ((ahead != last).sum(axis=0) >= _FEWEST_CHANGES)).any())
