"""Kernels in C++, for layers that torch's operators leave far from the processor's limit.

They are built once on each machine, when a job first has a large layer for them. Without a compiler, or outside
`kept_in`, the same layers run on torch's operators.
"""

import ctypes
import hashlib
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

_BY_CAPABILITY = {"AVX2": (16, "-mavx2"), "AVX512": (32, "-mavx512f")}
PANEL, _INSTRUCTIONS = _BY_CAPABILITY.get(torch.backends.cpu.get_cpu_capability(), (0, ""))  # two vectors of floats
MOST_THREADS = 4  # they share out coarse pieces of work, of which a layer has few
_FLAGS = ("-std=c++17", "-O2", "-mfma", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
_BUILD_SECONDS = 300

_folder: Path | None = None


@contextmanager
def kept_in(cache_dir: Path) -> Iterator[None]:
    global _folder
    before, _folder = _folder, cache_dir / "layer-kernels"
    try:
        yield
    finally:
        _folder = before


def takes(x: Tensor, *sizes: int) -> bool:
    """Whether the kernels are there for a layer on `x` with these numbers of channels."""
    if _folder is None or not PANEL or not x.is_cpu or x.dtype != torch.float32 or not x.numel():
        return False
    fits = all(size and size % PANEL == 0 for size in sizes) and torch.get_num_threads() <= MOST_THREADS
    return fits and _library(_folder) is not None


def call(name: str, *arguments: Tensor | int | None) -> None:
    """Only where `takes` says so. A tensor stands for its address, so its shape and layout must be the kernel's."""
    library = _folder and _library(_folder)
    assert library
    function = getattr(library, name)
    function.restype = ctypes.c_bool
    words = (
        each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in (torch.get_num_threads(), *arguments)
    )
    if not function(*map(ctypes.c_ssize_t, words)):
        raise MemoryError


def panels(matrix: Tensor) -> Tensor:
    """The right side of a product, as the kernels read it."""
    return matrix.unflatten(1, (-1, PANEL)).transpose(0, 1).contiguous()


@cache
def _library(folder: Path) -> ctypes.CDLL | None:
    here = Path(__file__).parent
    sources = sorted(here.glob("*.cpp"))
    command = [os.environ.get("CXX") or "g++", *_FLAGS, _INSTRUCTIONS, f"-DPANEL={PANEL}"]
    recipe = repr([command, *(each.read_text() for each in (*sources, here / "vectors.h"))])
    path = folder / f"{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    try:
        if not _is_intact(path):
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # it holds code that jobs run
            with TemporaryDirectory(dir=folder) as scratch:
                made = Path(scratch, path.name)
                subprocess.run(
                    [*command, *sources, "-o", made], check=True, capture_output=True, timeout=_BUILD_SECONDS
                )
                code = made.read_bytes()
                made.write_bytes(code + hashlib.sha256(code).digest())  # the loader ignores what follows the code
                made.replace(path)
        return ctypes.CDLL(str(path))
    except (OSError, subprocess.SubprocessError):
        return None


def _is_intact(path: Path) -> bool:
    """To load a file that has been cut short would kill the process."""
    content = path.read_bytes() if path.exists() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]
