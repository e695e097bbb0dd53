"""Measures how much of what LoRA has learned is lost when it is rounded into quantised matrices."""

from pathlib import Path

import torch

from onnxfit.graph.quantised.tensors import StoredQuantised
from onnxfit.planning.plan import Plan
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.training.evaluation.scoring import evaluate_file, evaluate_module
from onnxfit.training.quantised.validation import evaluate_as_a_file

_MOST_ROWS = 128
_WORTH_TELLING = 0.1  # of what training took off the loss
_NOISE = 0.01  # of the loss


@torch.no_grad()
def loss_from_merging(plan: Plan, module: OnnxModule, scratch: Path) -> str | None:
    """Return a warning if merging the module's adapters loses a notable part of their gain. `plan` is a whole one."""
    if not any(isinstance(plan.model.program.stored[adapter.matrix], StoredQuantised) for adapter in plan.adapters):
        return None
    rows = plan.measured.sample(_MOST_ROWS, plan.spec.seed)
    apart = evaluate_module(plan, module, rows).scores["loss"]
    merged = evaluate_as_a_file(plan, module, rows, scratch).scores["loss"]
    if not merged - apart > _NOISE * abs(apart):
        return None
    before = evaluate_file(plan, module, reference_runner_for(plan.model, plan.readings), rows).scores["loss"]
    if not 0 < _WORTH_TELLING * (before - apart) < merged - apart:
        return None
    return (
        f"LoRA took the loss from {before:.4g} to {apart:.4g}, but rounding it into the quantised matrices leaves "
        f"{merged:.4g}. To keep all that it learned, set `lora.merge` to false, which adds it to the graph as nodes."
    )
