"""Kernels in C++, for layers that torch's operators leave far from the processor's limit.

They are built once on each machine, when a job first has a large layer for them. Without a compiler, or outside
`built_on_demand`, the same layers run on torch's operators.
"""

import ctypes
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from onnxfit.cpp import toolchain
from onnxfit.cpp.code_cache import CodeCache, key_for_code_of
from onnxfit.errors import first_line

log = logging.getLogger(__name__)

_BY_CAPABILITY = {"AVX2": (16, "-mavx2"), "AVX512": (32, "-mavx512f")}
# A panel is two vectors of floats wide. It is 0 on a processor that the kernels do not support.
PANEL, _INSTRUCTIONS = _BY_CAPABILITY.get(torch.backends.cpu.get_cpu_capability(), (0, ""))
MAX_THREADS = 4  # the kernels share out coarse pieces of work, of which a layer has few
_FLAGS = ("-std=c++17", "-O2", "-mfma", "-ffp-contract=fast", "-fopenmp", _INSTRUCTIONS, f"-DPANEL={PANEL}")
_BUILD_SECONDS = 300
_SOURCES = Path(__file__).parent


class _LazyLibrary:
    """The kernels' shared library, built or taken from the cache at its first use. It is None if that fails."""

    def __init__(self, cache: CodeCache, scratch: Path) -> None:
        self.cache, self.scratch = cache, scratch

    @cached_property
    def library(self) -> ctypes.CDLL | None:
        try:
            code = self.cache.library(key_for_code_of(_SOURCES, _FLAGS), self._build)
            return toolchain.load_library(code, self.scratch)
        except (OSError, toolchain.BuildFailed) as error:
            log.warning("Large layers run on torch's slower operators: %s", first_line(error))
            return None

    def _build(self) -> bytes:
        return toolchain.build_library(sorted(_SOURCES.glob("*.cpp")), _FLAGS, self.scratch, _BUILD_SECONDS)


_kernels: _LazyLibrary | None = None


@contextmanager
def built_on_demand(cache: CodeCache, scratch: Path) -> Iterator[None]:
    """Enable the kernels within this block. Nothing is compiled until a layer needs them."""
    global _kernels
    before, _kernels = _kernels, _LazyLibrary(cache, scratch)
    try:
        yield
    finally:
        _kernels = before


def takes(x: Tensor, *sizes: int) -> bool:
    """Whether the kernels can run a layer on `x` with these numbers of channels. This may build them."""
    if _kernels is None or not PANEL or not x.is_cpu or x.dtype != torch.float32 or not x.numel():
        return False
    fits = all(size and size % PANEL == 0 for size in sizes) and torch.get_num_threads() <= MAX_THREADS
    return fits and _kernels.library is not None


def call(name: str, *arguments: Tensor | int | None) -> None:
    """Call a kernel by name, which is allowed only where `takes` says so.

    A tensor is passed as its address, so its shape and layout must be those that the kernel expects.
    """
    library = _kernels and _kernels.library
    assert library
    function = getattr(library, name)
    function.restype = ctypes.c_bool
    words = [torch.get_num_threads()]
    for argument in arguments:
        words.append(argument.data_ptr() if isinstance(argument, Tensor) else argument or 0)
    if not function(*map(ctypes.c_ssize_t, words)):
        raise MemoryError


def panels(matrix: Tensor) -> Tensor:
    """Pack the right side of a matrix product as the kernels read it: in panels of `PANEL` columns."""
    return matrix.unflatten(1, (-1, PANEL)).transpose(0, 1).contiguous()
