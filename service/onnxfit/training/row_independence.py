"""Tells whether the rows of a batch affect each other's results. Rows may be rebatched only if they do not."""

from collections.abc import Callable, Mapping

import numpy as np

from onnxfit.graph.quantised.rounding import rounds_activations
from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.runtime.registry import is_random_in_inference

_REARRANGEMENTS = ([-1], [3, 0], [1, 2, 1])  # other sizes, other places and other neighbours


def known_to_depend_on_the_batch(plan: Plan, examples: Examples) -> bool:
    """Whether the graph or a loss shows that a row's result may change with its batch, without running either."""
    # An uploaded loss may give a number for each row, and still look at the others.
    if any(not term.is_per_row or term.graph for term in examples.terms):
        return True
    # Dynamic quantisation takes its scale from the whole batch.
    return rounds_activations(plan.program) or any(map(is_random_in_inference, plan.program.graph.walk()))


def rows_are_independent(
    run: Callable[[list[Array]], Mapping[str, Array]],
    flat: list[Array],
    same: Callable[[Array, Array], bool],
    unit: int = 1,
) -> bool:
    """Test whether the rows of a flat batch give the same results in other batches.

    `run` returns results with their rows first. `same` compares two of them, as strictly as the caller needs. Groups
    of `unit` rows stay together, so only the groups need be independent.
    """
    together = run(flat)
    units = np.arange(len(flat[0])).reshape(-1, unit)
    for picks in _REARRANGEMENTS:
        places = units.take(picks, axis=0, mode="wrap").reshape(-1)
        apart = run([column[places] for column in flat])
        if not all(same(apart[name], values[places]) for name, values in together.items()):
            return False
    return True
