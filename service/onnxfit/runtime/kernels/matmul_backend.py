"""Which library multiplies large matrices on the CPU: torch's own BLAS, or oneDNN.

Neither wins everywhere, so they are timed, once for each class of shape. They round differently, so the first result is
stored, and holds for every later job on the machine.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch
from torch import Tensor

from onnxfit.runtime.kernels import toolchain
from onnxfit.runtime.kernels.custom_ops import whole_kernel
from onnxfit.runtime.values import untraced

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # left @ right + bias

_MARGIN = 1.2  # how much faster oneDNN must be, so that noise does not decide
_ROUNDS = 6
_SIZE_CLASSES = ((32, 16), (192, 96))  # sizes up to the first number are timed as the second
_LARGE_SIZE = 480  # and all others as this, which is no power of two: those collide in the processor's caches


def blas_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return left.mm(right) if bias is None else torch.addmm(bias, left, right)


def _onednn_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    weight = right.t() if right.is_contiguous() else right.t().contiguous()  # it reads either order in place
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), weight, bias, "none", [], "")


def _outline(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


# An operator of our own, since torch's compiler takes oneDNN's only with a weight that never changes.
onednn_product: Product = whole_kernel("onednn_product", _onednn_product, _outline)


class Libraries:
    """One job's choices. Each is a file of its own in `folder`, so that the first to write it wins."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.chosen: dict[str, str] = {}  # "blas" or "onednn", by class of shape

    def product_for(self, rows: int, inner: int, columns: int, transposed: tuple[bool, bool]) -> Product:
        """`transposed` says whether the left and the right matrix lie in memory column by column."""
        sizes = [_timed_size(each) for each in (rows, inner, columns)]
        layout = "".join("t" if each else "n" for each in transposed)
        name = f"{'x'.join(map(str, sizes))}-{layout}-{torch.get_num_threads()}"
        if name not in self.chosen:
            self.chosen[name] = self._settled(name, lambda: _faster(sizes, transposed))
        return onednn_product if self.chosen[name] == "onednn" else blas_product

    def _settled(self, name: str, measure: Callable[[], str]) -> str:
        path = self.folder / _machine() / name
        try:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                with NamedTemporaryFile("w", dir=path.parent) as file, suppress(FileExistsError):
                    file.write(measure())
                    file.flush()
                    os.fsync(file.fileno())
                    os.link(file.name, path)
            return path.read_text(errors="replace")
        except OSError:  # a choice that cannot be kept would not be repeated
            return "blas"


current: Libraries | None = None  # outside `chosen_by_timing`, every product goes to torch's own BLAS


@contextmanager
def chosen_by_timing(cache_dir: Path) -> Iterator[None]:
    global current
    before, current = current, Libraries(cache_dir / "matrix-libraries") if has_onednn() else None
    try:
        yield
    finally:
        current = before


def choices() -> dict[str, str]:
    """Those made so far, for a checkpoint."""
    return dict(current.chosen) if current else {}


def adopt(earlier: dict[str, str]) -> None:
    """Round as an earlier attempt at this job did, whatever is stored for this machine."""
    if current:
        current.chosen |= earlier


def has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available()) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _timed_size(size: int) -> int:
    return next((timed for most, timed in _SIZE_CLASSES if size <= most), _LARGE_SIZE)


def _faster(sizes: list[int], transposed: tuple[bool, bool]) -> str:
    """They take turns, and each is judged by its best time, since other work on the machine only ever adds to one."""
    best = dict.fromkeys((blas_product, onednn_product), float("inf"))
    with untraced():
        left, right = (
            torch.ones(shape[::-1]).t() if is_transposed else torch.ones(shape)
            for shape, is_transposed in zip((sizes[:2], sizes[1:]), transposed, strict=True)
        )
        try:
            for product in [*best] * _ROUNDS:
                start = time.perf_counter()
                product(left, right, None)
                best[product] = min(best[product], time.perf_counter() - start)
        except RuntimeError:  # some builds have the operator, but no kernel for this processor
            return "blas"
    return "onednn" if best[onednn_product] * _MARGIN < best[blas_product] else "blas"


def _machine() -> str:
    return hashlib.sha256(repr((toolchain.described(toolchain.MODEL), torch.__version__)).encode()).hexdigest()[:16]
