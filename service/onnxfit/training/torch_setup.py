"""Sets torch up for a job: its device, repeatable arithmetic, its kernels, and its threads."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from onnxfit.cpp.code_cache import CodeCache
from onnxfit.errors import TrainingFailed, explain_unusable_gpus
from onnxfit.losses import loss_class
from onnxfit.planning.plan import Plan
from onnxfit.runtime.kernels import native
from onnxfit.runtime.kernels.matmul_backend import chosen_by_timing
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import CPU
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import JobSpec
from onnxfit.torch_internals.dispatch import DispatchMode
from onnxfit.training.cuda.precision import allow_tf32
from onnxfit.training.cuda.usable import find_gpus
from onnxfit.training.determinism import use_deterministic_kernels
from onnxfit.training.objective.module import numbers_in_a_call

# Below these sizes, one thread is quicker than several.
_NUMBERS_WORTH_THREADS = 2**19
_ROWS_WORTH_THREADS = 2**13
_MOST_NUMBERS_TAPED = 2**22  # in a larger step, Python takes too small a share of the time to matter
_FEW_CALLS = 300  # in a forward pass. Such a step is recorded in about a tenth of a second.
_STEPS_TO_REPAY_A_TAPE = 16  # a job has a tape for its short last batch, and for each of these other shapes:
_SHAPES_OF_PADDED_ROWS = 8

_BYTES_WORTH_BUILDING_AHEAD = 2**24


def choose_device(wanted: str, own: str) -> torch.device:
    """Return the device to train on, given the one `wanted` by the spec and the worker's `own`.

    The GPUs are looked for again, since the driver may have changed since the worker last did.
    """
    name = wanted
    if own != "auto" and wanted in ("auto", "cuda"):
        name = own
    if name == "cpu":
        return CPU
    gpus = find_gpus()
    if suitable := [gpu for gpu in gpus.usable if name in ("auto", "cuda", gpu)]:
        device = torch.device(suitable[0])
        torch.cuda.set_device(device)
        return device
    if name == "auto":
        return CPU
    unusable = {gpu: reason for gpu, reason in gpus.unusable.items() if name in ("cuda", gpu)}
    detail = " ".join(explain_unusable_gpus(unusable)) or f"torch does not find the device {name!r}."
    raise TrainingFailed(detail, "unusable_device")


def unused_gpu_warnings(spec: JobSpec, own: str, device: torch.device) -> list[Notice]:
    """Warn if `auto` has chosen the CPU on a machine with a GPU that torch cannot use."""
    if (spec.device, own, device) != ("auto", "auto", CPU):
        return []
    return find_gpus().warnings_on_cpu()


def make_repeatable() -> None:
    """Make torch compute in full single precision, and give the same bytes in every run."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS needs this to be deterministic
    use_deterministic_kernels(True)
    allow_tf32(False)


@contextmanager
def fastest_kernels(cache: CodeCache, scratch: Path) -> Iterator[None]:
    """Within this block, large layers use native kernels and the matrix library that was timed fastest.

    A job's checks against onnxruntime run within it too, so that they cover these kernels.
    """
    with chosen_by_timing(cache.folder), native.built_on_demand(cache, scratch):
        yield


def build_kernels_ahead(model: Path, device: torch.device) -> None:
    """For a large model, have a spare core build a transformer's kernels while the job is planned."""
    if device == CPU and model.stat().st_size > _BYTES_WORTH_BUILDING_AHEAD:
        native.build_ahead("product", "attention", "gelu")


def useful_threads(plan: Plan, module: OnnxModule, available: int) -> int:
    """Choose the number of threads for a job's steps. A small step is quickest on one.

    Sizes decide and not timing, since the number of threads changes the rounding.
    """
    if _dense_weights(plan, module) > _NUMBERS_WORTH_THREADS:  # so a large model need not be run
        return available
    if _numbers_in_a_step(plan, module) > _NUMBERS_WORTH_THREADS:
        return available
    return 1


def gains_from_a_tape(plan: Plan, module: OnnxModule) -> bool:
    """Whether `compile: auto` compiles a step for the CPU. Sizes decide here too, so that a job's bytes repeat."""
    if plan.train.binding.clips or any(loss_class(term).why_not_traceable for term in plan.train.terms):
        return False
    if _dense_weights(plan, module) > _MOST_NUMBERS_TAPED:
        return False
    with _CallCounter() as counter:
        if _numbers_in_a_step(plan, module) > _MOST_NUMBERS_TAPED:
            return False
    # A loop over time may make thousands of calls, and only a job with enough steps earns their recording back.
    shapes = _SHAPES_OF_PADDED_ROWS if plan.train.padding else 1
    return counter.calls <= _FEW_CALLS or plan.length.steps >= _STEPS_TO_REPAY_A_TAPE * (shapes + 1)


class _CallCounter(DispatchMode):
    """Counts the calls of torch's operators."""

    calls = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        return operator(*args, **(kwargs or {}))


def _numbers_in_a_step(plan: Plan, module: OnnxModule) -> float:
    """Count the dense weights, and the results of all nodes for a batch."""
    rows = plan.train.binding.fixed_rows or 2
    _, computed = numbers_in_a_call(plan, module, rows)
    return computed * min(plan.spec.batch_size, len(plan.train.rows)) / rows + _dense_weights(plan, module)


def _dense_weights(plan: Plan, module: OnnxModule) -> int:
    sparse = {name for group in plan.groups for name in group.sparse}
    statistics = {name for names in plan.statistics.values() for name in names}  # trials may yet make them constants
    left_out = sparse | statistics
    frozen = sum(math.prod(each.shape) for each in module.compact.values())
    return frozen + sum(weight.numel() for name, weight in module.weights.items() if name not in left_out)


def solver_threads(plan: Plan, available: int) -> int:
    """Choose the number of threads for the solver, whose passes are over all rows."""
    weights = sum(math.prod(plan.program.stored[name].shape) for name in plan.trained)
    if len(plan.train.rows) > _ROWS_WORTH_THREADS or weights > _NUMBERS_WORTH_THREADS // 8:
        return available
    return 1
