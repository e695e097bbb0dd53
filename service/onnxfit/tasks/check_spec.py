"""Refuses at submission whatever can be known to fail."""

from pathlib import Path

import torch

from onnxfit.errors import InvalidSpec
from onnxfit.messages import CheckedSpec
from onnxfit.planning.plan import make_plan
from onnxfit.runtime.batches import BatchedModule
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.values import CPU
from onnxfit.spec import JobSpec
from onnxfit.training.network import build_module, on_device


def run(spec: JobSpec, files: dict[str, Path], scratch: Path) -> CheckedSpec:
    torch.set_num_threads(1)
    plan = make_plan(spec, files, scratch)
    # Some forms of an operator show that they are unsupported only when they run.
    batch = plan.train.batch(on_device(next(plan.train.in_order(2)), CPU))
    try:
        outputs = BatchedModule(build_module(plan, CPU), plan.train.binding)(batch.inputs, batch.rows)
    except NodeFailed as failure:
        raise InvalidSpec(f"The model cannot be trained. At {failure}.", "unsupported_operator") from failure
    if spec.init == "keep" and any(output.isnan().any() for output in outputs.values()):
        raise InvalidSpec(
            "The model gives NaN for the first rows of this data, before any training. Check its weights and inputs.",
            "model_fails",
        )
    return CheckedSpec(plan.spec, plan.warnings, plan.progress())
