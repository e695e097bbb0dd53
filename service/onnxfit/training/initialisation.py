"""The weights that training starts from: the file's, or fresh ones to train from scratch."""

import math

import torch
from torch import Tensor

from onnxfit.graph.estimators.mirrored_rows import is_mirrored
from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.graph.roles import Role
from onnxfit.graph.weights import Weight
from onnxfit.planning.plan import Plan
from onnxfit.planning.weights.tied_copies import copied_weights
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import from_numpy


@torch.no_grad()
def start_over(plan: Plan, module: OnnxModule) -> None:
    """Put the job's first weights back. They are read again, since a copy would double the memory that they take."""
    for name in (*plan.changing, *(adapter.part("base") for adapter in plan.adapters)):
        stored = plan.program.stored[name]
        if name in module.compact and isinstance(stored, StoredQuantised):
            module.load_quantised(name, stored.grid, stored.parts())
        else:
            module.weights[name].copy_(from_numpy(stored.read()))
    initialise(plan, module)


def nonzero_places(plan: Plan, name: str) -> Tensor:
    """Return a mask of where the file's weight is not 0."""
    return torch.from_numpy(plan.weights[name].stored.read() != 0)


@torch.no_grad()
def initialise(plan: Plan, module: OnnxModule) -> None:
    """Turn the file's weights into those that training starts from, as `head` and `init` ask."""
    if plan.new_classes:
        for name, head in plan.new_classes.head_for(plan.train.rows).items():
            if name in plan.trained:
                module.weights[name].copy_(from_numpy(head))
    if plan.spec.init == "keep":
        return
    generator = torch.Generator().manual_seed(plan.spec.seed)
    for name in plan.trained:
        weight = plan.weights[name]
        values = torch.empty(weight.stored.shape)
        if plan.spec.init == "normal":
            values.normal_(generator=generator)
        else:
            values = _glorot(weight, values, generator)
        if is_mirrored(plan.model.program, weight.uses[0].node):  # the first class's row is the second's, negated
            values.view(2, -1)[0] = -values.view(2, -1)[1]
        if copied_weights([weight], plan.train.binding.fixed_rows):  # the file has a copy for each row of a batch
            values = values[:1].expand_as(values)
        if name in plan.zeros_kept:
            values = values * nonzero_places(plan, name)
        module.weights[name].copy_(values)
    for mean, variance in plan.statistics.values():
        module.weights[mean].zero_()
        module.weights[variance].fill_(1)


def _glorot(weight: Weight, values: Tensor, generator: torch.Generator) -> Tensor:
    """Fill `values` in place: Glorot uniform for a matrix, 1 for a scale, 0.25 for a PReLU slope, and else 0."""
    operators = {use.node.op_type for use in weight.uses}
    if weight.role is not Role.MATRIX:
        if operators == {"PRelu"}:
            return values.fill_(0.25)
        multiplies = (weight.role is Role.SCALE and "LSTM" not in operators) or operators <= {"Mul", "Div"}
        return values.fill_(1 if multiplies else 0)
    shape = (1, 1, *values.shape)  # so that a scalar or a vector has two last axes
    if values.ndim > 2 and any("Conv" in name for name in operators):
        fans = (values.shape[0] + values.shape[1]) * math.prod(values.shape[2:])
    else:
        fans = shape[-2] + shape[-1]
    bound = math.sqrt(6 / fans)
    return values.uniform_(-bound, bound, generator=generator)
