"""How many steps' rows a small model can be measured on at once. In small batches, Python would take all the time."""

from onnxfit.graph.roles import QUANTISED
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.registry import draws_in_inference
from onnxfit.training.objective.module import numbers_in_a_call

_FEWEST_STEPS = 8  # below that, finding out costs more than it saves
_MOST_ROWS = 4096
_MOST_NUMBERS = 2**22  # in all values of a pass


def steps_to_join(plan: Plan, module: OnnxModule, examples: Examples) -> int:
    """1 where a loss or an output is known to depend on which rows share a batch."""
    step_rows, fixed_rows = plan.spec.batch_size * plan.spec.accumulation, examples.binding.fixed_rows
    steps = min(len(examples.rows), _MOST_ROWS) // step_rows
    if (
        steps < _FEWEST_STEPS
        or examples.padding
        or plan.spec.batch_size % (fixed_rows or 1)
        or any(term.row_shape is None or term.graph for term in examples.terms)
        or any(draws_in_inference(node) or node.op_type in QUANTISED for node in plan.program.graph.walk())
    ):
        return 1
    rows = fixed_rows or 2
    numbers = 1 + sum(numbers_in_a_call(plan, module, rows))
    return max(1, min(steps, _MOST_NUMBERS * rows // (numbers * step_rows)))
