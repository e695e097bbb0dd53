"""Checks a model that rounds its activations against onnxruntime.

Where a value lies almost midway between two levels, the two may round it differently, and each later layer spreads that
further. So the outputs alone prove little. Each rounded value is compared instead, and the module goes on with
onnxruntime's. Then a right operator is never more than one level off, however deep the model is.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.files import OnnxFile
from onnxfit.graph.ir import ROUNDING, Node
from onnxfit.graph.outputs.readings import Reading
from onnxfit.graph.stored import Array
from onnxfit.planning.plan import Plan
from onnxfit.planning.sizes import one_call
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.ops.rounding import unrounded
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.runtime.registry import is_random_in_inference
from onnxfit.runtime.rounding import scale_of
from onnxfit.runtime.values import Value, from_numpy, to_numpy

ONLY_THE_WHOLE_DIFFERS = "They agree on each node by itself, but not on the whole model on a batch."

_ROWS = 4
_DYNAMIC_LEVELS = 255
_MARGIN = 3  # between two samples of the same rounding noise


@torch.no_grad()
def first_beyond_a_level(plan: Plan, module: OnnxModule, model: OnnxFile, tolerance: float) -> str | None:
    """Say where the module first differs from `model` by more than a level and `tolerance`, or None if nowhere."""
    graph, defined = plan.program.graph, model.float_form.definitions
    rounding = {node for node in graph.nodes if _rounds(node) and node.outputs[0] in defined}
    drawing = {node for node in graph.nodes if is_random_in_inference(node)}
    feeds, inputs = one_call(plan.train, module, plan.train.binding.fixed_rows or min(_ROWS, len(plan.train.rows)))
    wanted: list[Reading | str] = [*sorted(node.outputs[0] for node in rounding | drawing), *plan.readings]
    theirs = reference_runner_for(model, wanted, exact_products=True).run(feeds)
    wrong: list[Node] = []

    def watch(node: Node, results: Sequence[Value]) -> Mapping[str, Value]:
        ours, name = results[0], node.outputs[0]
        if not (node in rounding or node in drawing) or not isinstance(ours, Tensor):
            return {}
        if node in rounding and _differs(ours, theirs[name], tolerance, _level(node, module, theirs[name])):
            wrong.append(node)
        if ours.shape != theirs[name].shape:
            return {}
        # Where onnxruntime lacks the value before rounding, a loss that reads it gets the rounded one.
        names = [name, *(each for each in node.inputs[:1] if each in defined and node in rounding)]
        return dict.fromkeys(names, from_numpy(theirs[name]).to(ours))

    ours = module.eval()(inputs, watch=watch)
    if wrong:
        return f"The first to differ by more than a level is the result of {_maker(plan, wrong[0]).label}."

    with unrounded():
        fused, plain = module(inputs), module(inputs, watch=lambda *_: {})
    if not drawing and any(_differs(fused[name], to_numpy(plain[name]), tolerance) for name in fused):
        return ONLY_THE_WHOLE_DIFFERS

    # Values inside a subgraph or a function cannot be compared, so there all of the rounding's noise is allowed.
    is_hidden = any(_rounds(node) and node not in rounding for node in graph.walk())
    for name, values in ours.items():
        noise = float((values - plain[name]).abs().max()) if is_hidden else 0.0
        if _differs(values, theirs[name], tolerance, _MARGIN * noise):
            return f"They differ after the last rounding, in {name.partition('::')[0]!r}."
    return None


def _rounds(node: Node) -> bool:
    return node.domain == ROUNDING and node.op_type == "Identity"


def _level(node: Node, module: OnnxModule, values: Array) -> float:
    """Return the distance between two of a rounded value's levels."""
    if len(node.inputs) == 1:
        return float(values.max(initial=0) - values.min(initial=0)) / _DYNAMIC_LEVELS
    return float(np.abs(to_numpy({**module.constants, **module.weights}[node.inputs[1]])).max())


def _differs(ours: Any, theirs: Array, tolerance: float, allowed: float = 0.0) -> bool:
    found, expected = to_numpy(ours).astype(np.float32), theirs.astype(np.float32)
    limit = allowed + tolerance * scale_of(expected)
    return found.shape != expected.shape or not np.allclose(found, expected, tolerance, limit, equal_nan=True)


def _maker(plan: Plan, rounding: Node) -> Node:
    return plan.program.producers.get(rounding.inputs[0], rounding)
