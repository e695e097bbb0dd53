"""Sets torch up for a job: its device, its threads, repeatable arithmetic, and the memory allocator.

glibc hands large blocks back to the kernel at once, which then has to map and zero each page again in every step. So
while a job trains, the memory that one step frees is kept for the next.
"""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from onnxfit.errors import TrainingFailed, about_unusable
from onnxfit.planning.plan import Plan
from onnxfit.runtime.kernels import native
from onnxfit.runtime.kernels.code_cache import CodeCache
from onnxfit.runtime.kernels.matmul_backend import chosen_by_timing
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import CPU
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import JobSpec
from onnxfit.training.cuda.precision import allow_tf32
from onnxfit.training.cuda.usable import find_gpus
from onnxfit.training.determinism import use_deterministic_kernels
from onnxfit.training.objective.module import numbers_in_a_call

_NUMBERS_WORTH_THREADS, _ROWS_WORTH_THREADS = 2**19, 2**13


def choose_device(wanted: str, own: str) -> torch.device:
    """`wanted` is the spec's, and `own` the worker's. The driver may have changed since the worker last looked."""
    name = wanted if own == "auto" or wanted not in ("auto", "cuda") else own
    if name == "cpu":
        return CPU
    gpus = find_gpus()
    if suitable := [each for each in gpus.usable if name in ("auto", "cuda", each)]:
        device = torch.device(suitable[0])
        torch.cuda.set_device(device)
        return device
    if name == "auto":
        return CPU
    unusable = {each: reason for each, reason in gpus.unusable.items() if name in ("cuda", each)}
    detail = " ".join(about_unusable(unusable)) or f"torch does not find the device {name!r}."
    raise TrainingFailed(detail, "unusable_device")


def gpus_passed_over(spec: JobSpec, own: str, device: torch.device) -> list[Notice]:
    """A warning if `auto` has taken the CPU on a machine with a GPU that torch cannot use."""
    if (spec.device, own, device) != ("auto", "auto", CPU):
        return []
    return find_gpus().warnings_on_cpu()


def make_repeatable() -> None:
    """Full single precision, and the same bytes from every run."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    use_deterministic_kernels(True)
    allow_tf32(False)


@contextmanager
def fastest_kernels(cache: CodeCache, scratch: Path) -> Iterator[None]:
    """For large layers. A job's checks against onnxruntime run within this too, so that they cover these kernels."""
    with chosen_by_timing(cache.folder), native.built_on_demand(cache, scratch):
        yield


def useful_threads(plan: Plan, module: OnnxModule, available: int) -> int:
    """A small step is quickest on one thread. Sizes decide and not timing, since the count changes the rounding."""
    rows = plan.train.binding.fixed_rows or 2
    _, computed = numbers_in_a_call(plan, module, rows)
    batch = computed * min(plan.spec.batch_size, len(plan.train.rows)) / rows
    sparse = {name for group in plan.groups for name in group.sparse}
    weights = sum(each.numel() for name, each in module.weights.items() if name not in sparse)
    return available if batch + weights > _NUMBERS_WORTH_THREADS else 1


def solver_threads(plan: Plan, available: int) -> int:
    """The solver's passes are over all rows."""
    weights = sum(math.prod(plan.program.stored[name].shape) for name in plan.trained)
    return available if len(plan.train.rows) > _ROWS_WORTH_THREADS or weights > _NUMBERS_WORTH_THREADS // 8 else 1


_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h
_NEVER = -1
# Once a threshold has been set, glibc stops adapting them. These are the values that it would have reached.
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        for setting, value in _USUAL.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)
