"""Which library multiplies large matrices on the CPU: torch's own BLAS, oneDNN, or the kernel in product.cpp.

None wins everywhere, so they are timed, once for each class of shape. They round differently, so the first result is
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

from onnxfit.cpp import toolchain
from onnxfit.runtime.kernels import native
from onnxfit.runtime.kernels.custom_ops import define_custom_op
from onnxfit.runtime.values import untraced
from onnxfit.torch_internals.kernels import has_onednn_linear, onednn_linear

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # left @ right + bias

# What each library's time is multiplied by, so that noise does not decide between equals. The kernel comes first, since
# it plans nothing for a new number of rows, and torch's BLAS next, since it needs no way round through Python.
_HANDICAPS = {"native": 0.9, "blas": 1.0, "onednn": 1.2}
_ROUNDS = 4
_WIDE = 2**17  # numbers in a matrix. The model of a smaller one gains less than it takes to build the kernel.
_SIZE_CLASSES = ((32, 16), (192, 96))  # sizes up to the first number are timed as the second
_LARGE_SIZE = 448  # and all others as this, which is no power of two: those collide in the processor's caches


def blas_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return left.mm(right) if bias is None else torch.addmm(bias, left, right)


def _onednn_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    weight = right.t() if right.is_contiguous() else right.t().contiguous()  # it reads either order in place
    bias = None if bias is None else bias.contiguous()
    return onednn_linear(left.contiguous(), weight, bias)


def _native_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    left, right = (each if 1 in each.stride() else each.contiguous() for each in (left, right))
    bias = None if bias is None else bias.contiguous()
    result = left.new_empty(left.shape[0], right.shape[1])
    native.call("product", *left.shape, right.shape[1], left, *left.stride(), right, *right.stride(), bias, result)
    return result


def _fake_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


# An operator of our own, so that a compiled step keeps it as one call.
onednn_product: Product = define_custom_op("onednn_product", _onednn_product, _fake_product)
native_product: Product = define_custom_op("native_product", _native_product, _fake_product)


def _product_of(library: str) -> Product:
    return {"onednn": onednn_product, "native": native_product}.get(library, blas_product)


def kernel_takes(matrix: Tensor) -> bool:
    """Whether the kernel in C++ competes for a layer with this matrix. This may build it."""
    return matrix.numel() >= _WIDE and native.takes("product", matrix)


class LibraryChoices:
    """One job's choice of library for each class of shape.

    Each choice is a file of its own in `folder`, so that the first job to write it wins.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.chosen: dict[str, str] = {}  # a library's name, by class of shape

    def product_for(
        self, rows: int, inner: int, columns: int, transposed: tuple[bool, bool], with_kernel: bool = False
    ) -> Product:
        """The fastest function for a product of this shape.

        `transposed` says whether the left and the right matrix lie in memory column by column.
        """
        sizes = [_timed_size(each) for each in (rows, inner, columns)]
        layout = "".join("t" if each else "n" for each in transposed)
        name = f"{'x'.join(map(str, sizes))}-{layout}-{torch.get_num_threads()}"
        libraries = ["blas", "onednn"]
        if with_kernel:
            name += "-kernel"
            libraries.append("native")
        if name not in self.chosen:
            self.chosen[name] = self._stored_choice(name, lambda: _fastest(libraries, sizes, transposed))
        return _product_of(self.chosen[name])

    def _stored_choice(self, name: str, measure: Callable[[], str]) -> str:
        """Read this machine's choice for a class of shape, after measuring and storing it if there is none."""
        path = self.folder / _machine() / name
        try:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                with NamedTemporaryFile("w", dir=path.parent) as file, suppress(FileExistsError):
                    file.write(measure())
                    file.flush()
                    os.fsync(file.fileno())
                    os.link(file.name, path)  # unlike a rename, it fails if another job was first
            return path.read_text(errors="replace")
        except OSError:  # a choice that cannot be kept would not be repeated
            return "blas"


current: LibraryChoices | None = None  # outside `chosen_by_timing`, every product goes to torch's own BLAS


@contextmanager
def chosen_by_timing(cache_dir: Path) -> Iterator[None]:
    """Within this, large products go to the library that is fastest on this machine."""
    global current
    before = current
    current = LibraryChoices(cache_dir / "matrix-libraries") if has_onednn() else None
    try:
        yield
    finally:
        current = before


def choices() -> dict[str, str]:
    """The choices made so far, for a checkpoint."""
    return dict(current.chosen) if current else {}


def adopt(earlier: dict[str, str]) -> None:
    """Take over an earlier attempt's choices, so that the job rounds as before, whatever this machine has stored."""
    if current:
        current.chosen |= earlier


def has_onednn() -> bool:
    """Whether there is a second library to choose."""
    return has_onednn_linear()


def _timed_size(size: int) -> int:
    return next((timed for most, timed in _SIZE_CLASSES if size <= most), _LARGE_SIZE)


def _fastest(libraries: list[str], sizes: list[int], transposed: tuple[bool, bool]) -> str:
    """Time the libraries in turn, and name the fastest one.

    The best time of each counts, since other work on the machine only ever adds to a time.
    """
    best = dict.fromkeys(libraries, float("inf"))
    with untraced():
        left = _ones(sizes[:2], transposed[0])
        right = _ones(sizes[1:], transposed[1])
        for library in libraries * _ROUNDS:
            product = _product_of(library)
            with suppress(RuntimeError):  # some builds have oneDNN's operator, but no kernel for this processor
                start = time.perf_counter()
                product(left, right, None)
                best[library] = min(best[library], time.perf_counter() - start)
    return min(libraries, key=lambda library: best[library] * _HANDICAPS[library])


def _ones(shape: list[int], is_transposed: bool) -> Tensor:
    return torch.ones(shape[::-1]).t() if is_transposed else torch.ones(shape)


def _machine() -> str:
    return hashlib.sha256(
        repr(
            (
                toolchain.describe_cpu(toolchain.CPU_MODEL_FIELDS),
                torch.backends.cpu.get_cpu_capability(),
                torch.__version__,
            )
        ).encode()
    ).hexdigest()[:16]
