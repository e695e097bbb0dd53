"""Tells whether the rows of a batch affect each other's results. Rows may be rebatched only if they do not."""

from collections.abc import Callable, Mapping

import numpy as np

from onnxfit.graph.roles import QUANTISED
from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.runtime.registry import is_random_in_inference

_ROUNDING = 1e-4  # of a value's scale
_MASKED = 1e8  # numbers beyond this stand for infinity, and say nothing of the scale
_REARRANGEMENTS = ([-1], [3, 0], [1, 2, 1])  # other sizes, other places and other neighbours


def known_to_depend_on_the_batch(plan: Plan, examples: Examples) -> bool:
    """Whether the graph or a loss shows that a row's result may change with its batch, without running either."""
    # An uploaded loss may give a number for each row, and still look at the others.
    if any(not term.is_per_row or term.graph for term in examples.terms):
        return True
    # Dynamic quantisation takes its scale from the whole batch.
    return any(is_random_in_inference(node) or node.op_type in QUANTISED for node in plan.program.graph.walk())


def rows_are_independent(run: Callable[[list[Array]], Mapping[str, Array]], flat: list[Array], unit: int = 1) -> bool:
    """Test whether the rows of a flat batch give the same results in other batches.

    `run` returns results with their rows first. Groups of `unit` rows stay together, so only the groups need be
    independent.
    """
    together = run(flat)
    units = np.arange(len(flat[0])).reshape(-1, unit)
    for picks in _REARRANGEMENTS:
        places = units.take(picks, axis=0, mode="wrap").reshape(-1)
        apart = run([column[places] for column in flat])
        if not all(same_but_for_rounding(apart[name], values[places]) for name, values in together.items()):
            return False
    return True


def same_but_for_rounding(actual: Array, expected: Array) -> bool:
    """Whether two arrays are equal, to within floating-point rounding at the scale of `expected`."""
    if actual.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    ordinary = expected[np.abs(expected) < _MASKED]
    scale = np.sqrt(np.square(ordinary).mean()) if ordinary.size else 0
    return np.allclose(actual, expected, rtol=_ROUNDING, atol=_ROUNDING * scale, equal_nan=True)
