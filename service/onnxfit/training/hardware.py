"""Sets torch up for a job: its device, its threads, and repeatable arithmetic."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from onnxfit.graph.ir import Node
from onnxfit.planning.plan import Plan
from onnxfit.runtime import native
from onnxfit.runtime.libraries import chosen_by_timing
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import Value
from onnxfit.training.cuda.precision import allow_tf32
from onnxfit.training.network import one_call

_NUMBERS_WORTH_THREADS = 2**19


def choose_device(wanted: str, own: str) -> torch.device:
    """`wanted` is the spec's, and `own` the worker's. A worker takes only jobs that it can run."""
    name = wanted if own == "auto" or wanted not in ("auto", "cuda") else own
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda:0" if name in ("auto", "cuda") else name)
    torch.cuda.set_device(device)
    return device


def make_repeatable() -> None:
    """Full single precision, and the same bytes from every run."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    allow_tf32(False)


@contextmanager
def fastest_kernels(cache_dir: Path) -> Iterator[None]:
    """For large layers. A job's checks against onnxruntime run within this too, so that they cover these kernels."""
    with chosen_by_timing(cache_dir), native.kept_in(cache_dir):
        yield


@torch.no_grad()
def useful_threads(plan: Plan, module: OnnxModule, available: int) -> int:
    """A small step is quickest on one thread. Sizes decide and not timing, since the count changes the rounding."""
    sizes: list[int] = []

    def watch(_: Node, results: Sequence[Value]) -> Mapping[str, Value]:
        sizes.extend(each.numel() for each in results if isinstance(each, Tensor))
        return {}

    rows = plan.train.binding.fixed_rows or 2
    module.eval()(one_call(plan, module, rows)[1], watch=watch)
    batch = sum(sizes) * min(plan.spec.batch_size, len(plan.train.rows)) / rows
    sparse = {name for group in plan.groups for name in group.sparse}
    weights = sum(each.numel() for name, each in module.weights.items() if name not in sparse)
    return available if batch + weights > _NUMBERS_WORTH_THREADS else 1
