"""Finds the operators whose CUDA kernels add up in any order, so that two runs of a job round differently."""

import numpy as np
import torch
from torch import Tensor

from onnxfit.planning.plan import Plan
from onnxfit.runtime.values import on_device
from onnxfit.training.objective.objective import Objective

# From the list in `torch.use_deterministic_algorithms`: autograd's name for a kernel, and the operators that may call
# it. Bilinear and trilinear resizing are absent, as torch computes them with other kernels when it is to repeat.
_CALLERS = {
    "AvgPool3D": ("AveragePool", "LpPool"),
    "CudnnGridSampler": ("GridSample", "DeformConv"),
    "GridSampler2D": ("GridSample", "DeformConv"),
    "GridSampler3D": ("GridSample", "DeformConv"),
    "ReflectionPad1D": ("Pad",),
    "ReflectionPad2D": ("Pad",),
    "ReflectionPad3D": ("Pad",),
    "UpsampleBicubic2D": ("Resize", "Upsample"),
    "UpsampleLinear1D": ("Resize", "Upsample"),
}
if torch.__version__ < "2.14":
    _CALLERS["MaxPool3DWithIndices"] = ("MaxPool",)


def unrepeatable_operators(plan: Plan, objective: Objective) -> list[str]:
    """Name the operators of the model and its losses that have no deterministic CUDA kernel.

    A pass over a few rows shows which kernels a gradient goes through.
    """
    programs = [plan.program, *(term.graph.program for term in plan.train.terms if term.graph)]
    nodes = [node for program in programs for node in program.graph.walk()]
    # Products into indexed places have no fixed order in the forward pass either.
    unrepeatable = {node.op_type for node in nodes if node.attributes.get("reduction") == "mul"}
    suspects = {node.op_type for node in nodes} & {name for names in _CALLERS.values() for name in names}
    if suspects:
        for kernel in _backward_kernels(_losses_of_a_few_rows(plan, objective)):
            unrepeatable |= suspects.intersection(_CALLERS.get(kernel, ()))
    return sorted(unrepeatable)


def _losses_of_a_few_rows(plan: Plan, objective: Objective) -> list[Tensor]:
    rows = np.resize(plan.train.rows, min(2, plan.spec.batch_size))
    batch = on_device(plan.train.take(rows), objective.device)
    objective.network.eval()  # so that no statistics change
    return objective.values(batch)


def _backward_kernels(losses: list[Tensor]) -> set[str]:
    """Autograd's names for all kernels in these losses' backward pass."""
    seen = set()
    pending = [loss.grad_fn for loss in losses]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {node.name().partition("Backward")[0] for node in seen}
