"""Runs a streaming model along rows in onnxruntime, one call for each step, as its callers do."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxfit.data.feeds import Binding
from onnxfit.data.streams import Steps
from onnxfit.graph.reference_runner import ReferenceRunner
from onnxfit.graph.stored import Array
from onnxfit.runtime.stepping import shaped_like
from onnxfit.system import liveness


def run_steps(runner: ReferenceRunner, binding: Binding, inputs: Mapping[str, Array], rows: int) -> dict[str, Array]:
    """Compute the runner's values for each row, in the form that `Steps` describes."""
    steps = binding.stream
    assert isinstance(steps, Steps)
    wanted = runner.names
    runner, state = runner.carrying(steps.state)
    constants = {name: feed.for_rows(1) for name, feed in binding.constants.items()}
    whole = [{name: values[row, ...] for name, values in inputs.items()} for row in range(rows)]
    one_by_one = [constants | row | steps.by_step(row) for row in whole]
    by_row = None
    if steps.batch_axes and rows > 1 and not runner.rounds_by_batch:
        by_row = _side_by_side(runner, steps, state, wanted, one_by_one)
    if by_row is None:
        alone = [_along(runner, steps, state, wanted, feeds) for feeds in one_by_one]
        by_row = {name: np.stack([each[name] for each in alone]) for name in wanted}
    return {name: np.stack(list(map(steps.result_of, whole, values))) for name, values in by_row.items()}


def first_step(feeds: Mapping[str, Array], steps: Steps) -> dict[str, Array]:
    """Cut feeds that have an axis for the steps down to those for the first call."""
    return {name: np.array(values[0]) if name in steps.stepped else values for name, values in feeds.items()}


def _along(
    runner: ReferenceRunner, steps: Steps, state: Mapping[str, str], wanted: list[str], feeds: Mapping[str, Array]
) -> dict[str, Array]:
    """Make a call for each step, and stack the results."""
    stepped = {name: feeds[name] for name in steps.stepped if name in feeds}
    current = dict(feeds)
    kept: dict[str, list[Any]] = {name: [] for name in wanted}
    for step in range(min(map(len, stepped.values()), default=steps.count)):
        liveness.tick()
        current |= {name: np.asarray(values[step], order="C") for name, values in stepped.items()}
        results = runner.run(current)
        current |= {name: shaped_like(results[output], current[name]) for name, output in state.items()}
        for name, earlier in kept.items():
            earlier.append(results[name])
    return {name: np.stack(values) for name, values in kept.items()}


def _side_by_side(
    runner: ReferenceRunner, steps: Steps, state: Mapping[str, str], wanted: list[str], rows: list[dict[str, Array]]
) -> dict[str, Array] | None:
    """Take each step of all rows in one call. Returns None if a result has no axis for the rows."""
    assert steps.batch_axes
    feeds = dict(rows[0])
    for name, axis in steps.batch_axes.items():
        if name in feeds:
            feeds[name] = np.concatenate([row[name] for row in rows], axis + (name in steps.stepped))
    of_one, of_all = (runner.run(first_step(each, steps)) for each in (rows[0], feeds))
    axes = {name: _axis_of_the_rows(np.shape(of_one[name]), np.shape(of_all[name]), len(rows)) for name in wanted}
    if None in axes.values():
        return None
    results = _along(runner, steps, state, wanted, feeds)
    return {name: np.stack(np.split(results[name], len(rows), 1 + (axis or 0))) for name, axis in axes.items()}


def _axis_of_the_rows(of_one: tuple[int, ...], of_all: tuple[int, ...], rows: int) -> int | None:
    for axis, size in enumerate(of_one):
        if size == 1 and of_all == (*of_one[:axis], rows, *of_one[axis + 1 :]):
            return axis
    return None
