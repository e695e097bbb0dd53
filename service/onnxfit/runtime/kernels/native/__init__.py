"""Kernels in C++, for layers that torch's operators leave far from the processor's limit.

Each source is built once on each machine, when a job first has a large layer for it. Without a compiler, or outside
`built_on_demand`, the same layers run on torch's operators.
"""

import ctypes
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from onnxfit.cpp import toolchain
from onnxfit.cpp.code_cache import CodeCache, key_for_code_of
from onnxfit.errors import first_line
from onnxfit.runtime.values import is_concrete
from onnxfit.torch_internals import vmap

log = logging.getLogger(__name__)

_BY_CAPABILITY = {"AVX2": (16, "-mavx2"), "AVX512": (32, "-mavx512f")}
# A panel is two vectors of floats wide. It is 0 on a processor that the kernels do not support.
PANEL, _INSTRUCTIONS = _BY_CAPABILITY.get(torch.backends.cpu.get_cpu_capability(), (0, ""))
MAX_THREADS = 4  # the kernels share out coarse pieces of work, of which a layer has few
_FLAGS = ("-std=c++17", "-O2", "-mfma", "-ffp-contract=fast", "-fopenmp", _INSTRUCTIONS, f"-DPANEL={PANEL}")
_BUILD_SECONDS = 300
_SOURCES = Path(__file__).parent
_KERNELS = {
    "attention": ("attention", "attention_backward"),
    "gelu": ("gelu", "gelu_backward"),
    "product": ("product",),
    "recurrent": ("rnn", "gru", "lstm", "recurrent_backward", "lstm_backward"),
    "trees": ("walk_trees", "sum_leaves", "sum_by_leaf"),
    "winograd": ("winograd", "winograd_backward"),
}
_SOURCE_OF = {kernel: source for source, kernels in _KERNELS.items() for kernel in kernels}


class _Libraries:
    """A shared library for each source, built or taken from the cache at its first use."""

    def __init__(self, cache: CodeCache, scratch: Path) -> None:
        self.cache, self.scratch = cache, scratch
        self._loaded: dict[str, ctypes.CDLL | None] = {}
        self.builders: list[threading.Thread] = []
        self._locks = {source: threading.Lock() for source in _KERNELS}

    def of(self, source: str) -> ctypes.CDLL | None:
        """Return a source's library, or None if it cannot be built. This waits for a build that is under way."""
        with self._locks[source]:
            if source not in self._loaded:
                self._loaded[source] = self._load(source)
            return self._loaded[source]

    def missing(self) -> list[str]:
        return sorted(source for source, library in self._loaded.copy().items() if library is None)

    def do_without(self, source: str) -> None:
        with self._locks[source]:
            self._loaded[source] = None

    def _load(self, source: str) -> ctypes.CDLL | None:
        def build() -> bytes:
            return toolchain.build_library([_SOURCES / f"{source}.cpp"], _FLAGS, self.scratch, _BUILD_SECONDS)

        try:
            code = self.cache.library(key_for_code_of(_SOURCES, (source, _FLAGS)), build)
            return toolchain.load_library(code, self.scratch)
        except (OSError, toolchain.BuildFailed) as error:
            log.warning("Large layers run on torch's slower operators: %s", first_line(error))
            return None


_kernels: _Libraries | None = None


@contextmanager
def built_on_demand(cache: CodeCache, scratch: Path) -> Iterator[None]:
    """Enable the kernels within this block. Nothing is compiled until a layer needs them."""
    global _kernels
    before, libraries = _kernels, _Libraries(cache, scratch)
    _kernels = libraries
    try:
        yield
    finally:
        for builder in libraries.builders:  # they use `scratch`
            builder.join()
        _kernels = before


def build_ahead(*sources: str) -> None:
    """Start to build these sources in the background, so that the first layers need not wait for the compiler."""
    libraries = _kernels
    if libraries and PANEL:
        libraries.builders.append(threading.Thread(target=lambda: list(map(libraries.of, sources))))
        libraries.builders[-1].start()


def missing() -> list[str]:
    """The sources that were wanted and could not be had, for a checkpoint."""
    return _kernels.missing() if _kernels else []


def do_without(sources: list[str]) -> None:
    """Go without the sources that an earlier attempt lacked, so that the job rounds as before."""
    for source in sources:
        if _kernels and source in _KERNELS:
            _kernels.do_without(source)


def runs_eagerly(x: Tensor) -> bool:
    """Whether a kernel that is no custom operator may take `x`: no trace, vmap or autocast would have to see it."""
    return is_concrete(x) and not (vmap.in_transform() or torch.is_autocast_enabled("cpu"))


def takes(source: str, x: Tensor, *sizes: int) -> bool:
    """Whether the kernels of a source can run a layer on `x` with these numbers of channels. This may build them."""
    if _kernels is None or not PANEL or not x.is_cpu or x.dtype != torch.float32 or not x.numel():
        return False
    fits = all(size and size % PANEL == 0 for size in sizes) and torch.get_num_threads() <= MAX_THREADS
    return fits and _kernels.of(source) is not None


def call(name: str, *arguments: Tensor | int | None) -> None:
    """Call a kernel by name, which is allowed only where `takes` says so.

    A tensor is passed as its address, so its shape and layout must be those that the kernel expects.
    """
    library = _kernels and _kernels.of(_SOURCE_OF[name])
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
