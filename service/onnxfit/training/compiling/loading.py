"""Turns a compiled step's files into a function of tensors."""

import ctypes
import io
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onnxfit.cpp.code_cache import CacheEntry, CodeCache
from onnxfit.cpp.toolchain import load_library
from onnxfit.errors import first_line
from onnxfit.torch_internals.generated_code import extern_kernel, load_triton_module
from onnxfit.training.compiling.native import NativeFunction, NativeLibrary
from onnxfit.training.compiling.request import CONSTANTS, KERNELS, NATIVE, WRAPPER, inductor_settings
from onnxfit.training.compiling.tracing import NotCompilable

StepFunction = Callable[[list[Tensor]], Sequence[Tensor]]  # as `Trace.graph`; it may empty the list
Caller = Callable[[NativeFunction, Sequence[Tensor | int]], None]


@dataclass(frozen=True)
class CpuCode:
    """A step that is compiled for the CPU: the wrapper's Python code, and the libraries that it calls."""

    source: Any
    constants: dict[str, Tensor]
    kernels: ctypes.CDLL
    native: NativeLibrary

    def bound_to(self, caller: Caller) -> StepFunction:
        """Make the step's function, with each call into compiled code going through `caller`."""

        def native_kernel(number: int) -> Callable[..., None]:
            function = NativeFunction(self.kernels, f"call_{number}")
            return lambda *tensors: caller(function, tensors)

        products = _ExternKernels(partial(caller, self.native.multiply))
        names: dict[str, Any] = {"native_kernel": native_kernel, "extern_kernels": products}
        exec(self.source, names)
        names.update(self.constants)
        call: StepFunction = names["call"]
        return call


@dataclass(frozen=True)
class CompiledStep:
    """A compiled step, ready to call. On the CPU it comes with its code, from which a `Replay` can be recorded."""

    function: StepFunction
    cpu_code: CpuCode | None = None


def load(entry: CacheEntry, cache: CodeCache, scratch: Path) -> CompiledStep:
    """Load a compiled step from its files. Raises `NotCompilable` if that fails."""
    try:
        constants = {}
        if CONSTANTS in entry:
            constants = torch.load(io.BytesIO(entry[CONSTANTS]))
        if KERNELS not in entry:  # it is for a GPU
            os.environ.update(inductor_settings(cache.inductor_folder))
            return CompiledStep(load_triton_module(entry[WRAPPER].decode(), constants).call)
        kernels = load_library(entry[KERNELS], scratch)
        native = NativeLibrary(load_library(entry[NATIVE], scratch))
        code = CpuCode(compile(entry[WRAPPER], WRAPPER, "exec"), constants, kernels, native)
        return CompiledStep(code.bound_to(NativeFunction.__call__), code)
    except Exception as error:
        raise NotCompilable(f"the compiled code cannot be loaded: {first_line(error)}") from error


class _ExternKernels:
    """Replaces Inductor's `extern_kernels`, the library functions that a compiled step calls.

    Matrix libraries are slow on small and on narrow matrices, so native.cpp multiplies those.
    """

    def __init__(self, multiply: Callable[[Sequence[Tensor | int]], None]) -> None:
        self._multiply = multiply
        self._most_multiplications = 2**23 if torch.get_num_threads() == 1 else 2**20

    def mm(self, a: Tensor, b: Tensor, *, out: Tensor) -> None:
        if self._suits_native(a, b):
            self._multiply([*self._words(a, b, out), 0, 0, 0])  # no bias
        else:
            torch.mm(a, b, out=out)

    def addmm(self, bias: Tensor, a: Tensor, b: Tensor, *, alpha: float = 1, beta: float = 1, out: Tensor) -> None:
        if alpha == beta == 1 and self._suits_native(a, b) and bias.data_ptr() != out.data_ptr():
            added = bias.expand_as(out)
            self._multiply([*self._words(a, b, out), added, *added.stride()])
        else:
            torch.addmm(bias, a, b, alpha=alpha, beta=beta, out=out)

    def __getattr__(self, name: str) -> Any:
        if name in ("bmm", "baddbmm", "convolution"):  # the usual ones, without the slow import of Inductor
            return getattr(torch, name)
        return extern_kernel(name)

    @staticmethod
    def _words(a: Tensor, b: Tensor, out: Tensor) -> list[Tensor | int]:
        return [*a.shape, b.shape[1], a, *a.stride(), b, *b.stride(), out, *out.stride()]

    def _suits_native(self, a: Tensor, b: Tensor) -> bool:
        return a.dtype == torch.float32 and 0 < a.numel() * b.shape[1] <= self._most_multiplications
