"""Lets a small model be scored on several steps' rows at once. In small batches, Python would take all the time."""

from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.runtime.module import OnnxModule
from onnxfit.training.objective.module import numbers_in_a_call
from onnxfit.training.row_independence import known_to_depend_on_the_batch

_FEWEST_STEPS = 8  # below that, finding out costs more than one scoring saves
_MOST_ROWS = 4096
_MOST_NUMBERS = 2**22  # in all values of a pass


def steps_to_join(plan: Plan, module: OnnxModule, examples: Examples, fewest: int = _FEWEST_STEPS) -> int:
    """Return how many steps' rows to score in one batch. That is 1 if results may depend on the batch."""
    step_rows, fixed_rows = plan.spec.batch_size * plan.spec.accumulation, examples.binding.fixed_rows
    steps = min(len(examples.rows), _MOST_ROWS) // step_rows
    if (
        steps < fewest
        or examples.padding
        or plan.spec.batch_size % (fixed_rows or 1)
        or known_to_depend_on_the_batch(plan, examples)
    ):
        return 1
    rows = fixed_rows or 2
    numbers = 1 + sum(numbers_in_a_call(plan, module, rows))
    return max(1, min(steps, _MOST_NUMBERS * rows // (numbers * step_rows)))
