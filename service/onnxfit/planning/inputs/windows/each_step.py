"""Notices a forecaster that has an output for each step of the past, as a plain LSTM or TCN has.

Only the last of those has seen the whole window, so the forecast is there. Shapes cannot tell such an output from a
horizon that is as long as the past, so the model runs.
"""

import math
from dataclasses import replace

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Column
from onnxfit.data.windows.columns import WindowColumn, windows_in
from onnxfit.graph.outputs.readings import LastSteps
from onnxfit.targets.output_and_target import squeezed
from onnxfit.targets.probing import Probe, ProbedOutput, probe_readings

_WINDOWS_TRIED = 8


def axis_of_the_past(output: ProbedOutput) -> int | None:
    """Find the axis of a row of the output on which a window's last step changes the last entry, and no other."""
    probe, windows = output.probe, windows_in(output.probe.dataset)
    if windows is None or windows.length == 1 or windows.length not in (output.row_shape or ()) or probe.binding.stream:
        return None
    changed = ColumnDataset({name: _with_another_last_step(each) for name, each in probe.dataset.columns.items()})
    on_changed = replace(output, probe=Probe(probe.model, probe.readings, probe.binding, changed))
    rows = np.linspace(0, len(windows) - 1, _WINDOWS_TRIED).astype(np.int64)
    differs = (output.on_rows(rows) != on_changed.on_rows(rows)).any(axis=0)
    for axis, size in enumerate(differs.shape):
        if size == windows.length and differs.any() and not np.moveaxis(differs, axis, 0)[:-1].any():
            return axis
    return None


def shape_of_a_step(output: ProbedOutput, axis: int) -> tuple[int, ...]:
    """The shape of a row of the output without this axis, and without those of size 1."""
    return squeezed(tuple(size for at, size in enumerate(output.row_shape or ()) if at != axis))


def at_the_last_steps(output: ProbedOutput, targets: int) -> ProbedOutput:
    """Cut an output for each step of the past down to its forecast. Any other stays as it is.

    That is the last step's entry. If each entry is one step of the targets, it is as many as the horizon has.
    """
    probe, axis = output.probe, axis_of_the_past(output)
    windows = windows_in(probe.dataset)
    if windows is None or axis is None or axis not in output.axes:
        return output
    steps = windows.horizon if math.prod(shape_of_a_step(output, axis)) == targets else 1
    reading = replace(output.reading, layout=None, last=LastSteps(output.axes.index(axis), steps))
    return probe_readings(probe.model, [reading], probe.binding, probe.dataset)[0]


def _with_another_last_step(column: Column) -> Column:
    if not isinstance(column, WindowColumn) or column.offsets.max() != -1:
        return column
    return replace(column, offsets=np.where(column.offsets == -1, column.offsets.min(), column.offsets))
