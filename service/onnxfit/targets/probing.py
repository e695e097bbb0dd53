"""Runs the model on a few real rows, to learn what its outputs look like. Declared shapes may be missing or wrong."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding
from onnxfit.data.lazy import Array
from onnxfit.data.streams import Steps
from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.ir import Program
from onnxfit.graph.outputs.decisions import decisions_behind
from onnxfit.graph.outputs.readings import Reading, RowLayout
from onnxfit.graph.reference_runner import ReferenceRunFailed, ReferenceRunner
from onnxfit.graph.stored import is_float
from onnxfit.runtime.batches import run_reference
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.targets.row_layouts import RowPlacement, find_rows, rows_first

_MOST_ROWS, _FEWEST_ROWS = 256, 32
_MOST_NUMBERS, _MOST_PRODUCTS = 2**22, 2**30
_LONG_ROW, _FEW_TOKENS = 64, 16


class Probe:
    """Computes `readings` for any rows of a dataset, with the reference runner."""

    def __init__(self, model: OnnxFile, readings: list[Reading], binding: Binding, dataset: ColumnDataset) -> None:
        self.model, self.readings, self.binding, self.dataset = model, readings, binding, dataset

    @cached_property
    def runner(self) -> ReferenceRunner:
        return reference_runner_for(self.model, self.readings)

    def run(self, rows: Array, fixed_rows: int | None, tokens: int | None = None) -> dict[str, Any]:
        """Return the readings for these rows, or for their first `tokens`, by output.

        With `fixed_rows`, the model runs on groups of that size, and each result has a first axis for the groups.
        """
        inputs = {name: feed.take(self.dataset, rows) for name, feed in self.binding.rows.items()}
        if tokens:
            inputs = {name: values[:, :tokens] for name, values in inputs.items()}
        results = run_reference(self.runner, replace(self.binding, fixed_rows=fixed_rows), inputs, len(rows))
        return {reading.output: results[reading.name] for reading in self.readings}


@dataclass(frozen=True)
class ProbedOutput:
    """The type, shape and layout of an output, as seen on real rows. For a label, they are those of its scores."""

    reading: Reading
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...] | None  # None for one number that stands for the whole batch
    needs_single_rows: bool  # the graph claims to take any batch, but only one row at a time comes out right
    sample: Callable[[], Array]  # gives the output for a few rows
    axes: tuple[int | None, ...]  # for each of its axes, the one in `row_shape`; None for that of the rows
    probe: Probe

    @property
    def name(self) -> str:
        return self.reading.output

    def on_rows(self, rows: Array) -> Array:
        """Run the model on these rows of the dataset, and return the output with an entry for each row."""
        assert self.row_shape is not None
        try:
            fixed_rows = 1 if self.needs_single_rows else self.probe.binding.fixed_rows
            output = self.probe.run(rows, fixed_rows)[self.name]
        except ReferenceRunFailed as failure:
            raise InvalidSpec(f"The model does not run on this data: {failure}", "model_fails") from None
        return rows_first(output, self.reading.layout).reshape(-1, *self.row_shape)[: len(rows)]


def probe_outputs(model: OnnxFile, names: list[str], binding: Binding, dataset: ColumnDataset) -> list[ProbedOutput]:
    """Probe the outputs `names`, and return those that are float tensors, or labels with float scores."""
    with _refusing_failures():
        readings = [_with_branches(model, name, binding, dataset) for name in names]
    return probe_readings(model, readings, binding, dataset)


def probe_readings(
    model: OnnxFile, readings: list[Reading], binding: Binding, dataset: ColumnDataset
) -> list[ProbedOutput]:
    """Probe these readings, and return those that are float tensors."""
    probe = Probe(model, readings, binding, dataset)
    outputs: dict[str, ProbedOutput] = {}
    is_complete = False
    with _refusing_failures():
        if outputs := _in_short_rows(probe):
            is_complete = True
        elif binding.fixed_rows is None:
            outputs, is_complete = _in_any_batch(probe)
        if not is_complete:
            outputs = _in_groups(probe) | outputs
    return [outputs[reading.output] for reading in readings if reading.output in outputs]


@contextmanager
def _refusing_failures() -> Iterator[None]:
    try:
        yield
    except ReferenceRunFailed as failure:
        raise InvalidSpec(f"The model does not run on the first rows of this data: {failure}", "model_fails") from None


def rows_to_try(program: Program, rows: Array, numbers_in_a_row: int) -> Array:
    """Pick as many of `rows` as a model of this size computes quickly.

    They are evenly spread, since data may be sorted.
    """
    by_work = max(_MOST_PRODUCTS // (program.size + 1), _FEWEST_ROWS)
    by_size = max(_MOST_NUMBERS // (numbers_in_a_row + 1), 2)
    return rows[_spread(len(rows), min(len(rows), by_work, by_size, _MOST_ROWS))]


def _spread(rows: int, count: int) -> Array:
    return np.linspace(0, rows - 1, count).round().astype(np.int64)


def _with_branches(model: OnnxFile, name: str, binding: Binding, dataset: ColumnDataset) -> Reading:
    """Return the output's reading. For a label with several branches, it runs the model to count their classes."""
    decisions = decisions_behind(model.program, name)
    if len(decisions) < 2 or decisions[0].axis is None:
        return Reading(name)
    probe = Probe(model, [Reading(name, "branch_shapes")], binding, dataset)
    shapes = probe.run(np.arange(1), binding.fixed_rows or 1)[name].reshape(len(decisions), -1)
    return Reading(name, branches=tuple(shapes[:, decisions[0].axis].tolist()))


def few_tokens(probe: Probe) -> int | None:
    """How many tokens long rows may be cut to, for a cheap run. None unless each input has an entry for each token."""
    binding, mask = probe.binding, probe.binding.mask
    if mask is None or binding.fixed_rows or binding.row_axes or math.prod(mask.feed.row_shape) < _LONG_ROW:
        return None
    if any(feed.take(probe.dataset, np.arange(1)).shape[1:] != mask.feed.row_shape for feed in binding.rows.values()):
        return None
    return _FEW_TOKENS


def _in_short_rows(probe: Probe) -> dict[str, ProbedOutput]:
    """Probe long rows of tokens cheaply: batches of their first few tokens, and then a single whole row.

    Returns nothing unless the model takes any length, and every output plainly has its rows first.
    """
    if not (tokens := few_tokens(probe)):
        return {}
    short, is_complete = _in_any_batch(probe, tokens)
    if not is_complete or any(output.axes[:1] != (None,) for output in short.values()):
        return {}
    whole = probe.run(np.arange(1), None)
    if any(whole[name].shape[:1] != (1,) or whole[name].ndim != len(each.axes) for name, each in short.items()):
        return {}
    return {
        name: replace(output, row_shape=whole[name].shape[1:], sample=whole[name].view, probe=probe)
        for name, output in short.items()
    }


def _in_any_batch(probe: Probe, tokens: int | None = None) -> tuple[dict[str, ProbedOutput], bool]:
    """Probe with batches of 2 and 3 rows, which are cut to so many `tokens` if that is given.

    Returns the outputs that grow along their first axis or are one number, and whether that is all of them.
    """

    def on_first_rows(count: int) -> dict[str, Array]:
        return _floats(probe.run(np.arange(count) % probe.dataset.rows, None, tokens))

    try:
        pairs = {name: values.shape for name, values in on_first_rows(2).items()}  # a decoder's scores are large
        triples = on_first_rows(3)
    except ReferenceRunFailed:
        return {}, False
    outputs = {}
    for reading in (each for each in probe.readings if each.output in pairs):
        pair, triple = pairs[reading.output], triples[reading.output]
        of_two, of_three = RowPlacement.in_front(pair, 2), RowPlacement.in_front(triple.shape, 3)
        if math.prod(pair) == triple.size == 1:
            outputs[reading.output] = ProbedOutput(reading, triple.dtype, None, False, triple.view, (), probe)
        elif of_two and of_three and of_two.layout.row_shape == of_three.layout.row_shape:
            shape, axes = of_two.layout.row_shape, of_two.axes
            outputs[reading.output] = ProbedOutput(reading, triple.dtype, shape, False, triple.view, axes, probe)
    return outputs, bool(pairs) and len(outputs) == len(pairs)


def _in_groups(probe: Probe) -> dict[str, ProbedOutput]:
    """Probe with batches of the model's fixed size, or else with single rows."""
    size = probe.binding.fixed_rows or 1
    is_free = probe.binding.fixed_rows is None
    rows = _spread(probe.dataset.rows, size)
    # The second group is the first with each row moved on by one place, which shows where an output has its rows.
    both = np.concatenate([rows, np.roll(rows, 1)]) if size > 1 else np.arange(2) % probe.dataset.rows
    groups = _floats(probe.run(both, size))
    outputs = {}
    for reading in (each for each in probe.readings if each.output in groups):
        values = groups[reading.output]
        if isinstance(probe.binding.stream, Steps) and values.size:  # the graph's own axes follow that of the steps
            axes = tuple(range(1, values.ndim - 1))
            outputs[reading.output] = ProbedOutput(
                reading, values.dtype, values.shape[1:], False, values.view, axes, probe
            )
        elif placed := find_rows(values, size, inputs_have_rows_first=not probe.binding.row_axes):
            layout: RowLayout | None = placed.layout if placed.layout.outer > 1 else None
            shape = placed.layout.row_shape
            sample = rows_first(values, layout)
            moved = replace(reading, layout=layout)
            outputs[reading.output] = ProbedOutput(moved, values.dtype, shape, is_free, sample.view, placed.axes, probe)
        elif values[0].size == 1:
            outputs[reading.output] = ProbedOutput(reading, values.dtype, None, is_free, values.view, (), probe)
    return outputs


def _floats(results: dict[str, Any]) -> dict[str, Array]:
    return {name: value for name, value in results.items() if isinstance(value, np.ndarray) and is_float(value.dtype)}
