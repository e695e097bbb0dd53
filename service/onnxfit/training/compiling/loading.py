"""Turns a compiled step's files into a function of tensors."""

import ctypes
import importlib
import io
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onnxfit.errors import first_line
from onnxfit.runtime.kernels.code_cache import CodeCache, Entry
from onnxfit.runtime.kernels.toolchain import load_library
from onnxfit.training.compiling.native import Function, Native
from onnxfit.training.compiling.request import CONSTANTS, KERNELS, NATIVE, WRAPPER, inductor_settings
from onnxfit.training.compiling.tracing import NotCompilable

StepFunction = Callable[[list[Tensor]], Sequence[Tensor]]  # as `Trace.graph`; it may empty the list
Caller = Callable[[Function, Sequence[Tensor | int]], None]


@dataclass(frozen=True)
class CpuCode:
    source: Any
    constants: dict[str, Tensor]
    kernels: ctypes.CDLL
    native: Native

    def bound_to(self, caller: Caller) -> StepFunction:
        """The step, with each call into compiled code made through `caller`."""

        def native_kernel(number: int) -> Callable[..., None]:
            function = Function(self.kernels, f"call_{number}")
            return lambda *tensors: caller(function, tensors)

        products = _Products(partial(caller, self.native.multiply))
        names: dict[str, Any] = {"native_kernel": native_kernel, "extern_kernels": products}
        exec(self.source, names)
        names.update(self.constants)
        call: StepFunction = names["call"]
        return call


@dataclass(frozen=True)
class CompiledStep:
    function: StepFunction
    cpu_code: CpuCode | None = None


def load(entry: Entry, cache: CodeCache, scratch: Path) -> CompiledStep:
    try:
        constants = torch.load(io.BytesIO(entry[CONSTANTS])) if CONSTANTS in entry else {}
        if KERNELS not in entry:
            from torch._inductor.codecache import PyCodeCache  # slow to import

            os.environ.update(inductor_settings(cache.inductor_folder))
            with torch._inductor.config.patch(compile_threads=1):
                module = PyCodeCache.load_by_key_path(*PyCodeCache.write(entry[WRAPPER].decode()), attrs=constants)
            return CompiledStep(module.call)
        kernels, native = load_library(entry[KERNELS], scratch), Native(load_library(entry[NATIVE], scratch))
        code = CpuCode(compile(entry[WRAPPER], WRAPPER, "exec"), constants, kernels, native)
        return CompiledStep(code.bound_to(Function.__call__), code)
    except Exception as error:
        raise NotCompilable(f"the compiled code cannot be loaded: {first_line(error)}") from error


class _Products:
    """Inductor's `extern_kernels`. Matrix libraries are slow on small and on narrow matrices, so ours takes those."""

    def __init__(self, multiply: Callable[[Sequence[Tensor | int]], None]) -> None:
        self._multiply = multiply
        self._most_multiplications = 2**23 if torch.get_num_threads() == 1 else 2**20

    def mm(self, a: Tensor, b: Tensor, *, out: Tensor) -> None:
        if self._is_ours(a, b):
            self._multiply([*self._words(a, b, out), 0, 0, 0])
        else:
            torch.mm(a, b, out=out)

    def addmm(self, bias: Tensor, a: Tensor, b: Tensor, *, alpha: float = 1, beta: float = 1, out: Tensor) -> None:
        if alpha == beta == 1 and self._is_ours(a, b) and bias.data_ptr() != out.data_ptr():
            added = bias.expand_as(out)
            self._multiply([*self._words(a, b, out), added, *added.stride()])
        else:
            torch.addmm(bias, a, b, alpha=alpha, beta=beta, out=out)

    def __getattr__(self, name: str) -> Any:
        if name in ("bmm", "baddbmm", "convolution"):
            return getattr(torch, name)
        importlib.import_module("torch._inductor.lowering")  # it registers the rest, and is slow to import
        return getattr(importlib.import_module("torch._inductor.select_algorithm").extern_kernels, name)

    @staticmethod
    def _words(a: Tensor, b: Tensor, out: Tensor) -> list[Tensor | int]:
        return [*a.shape, b.shape[1], a, *a.stride(), b, *b.stride(), out, *out.stride()]

    def _is_ours(self, a: Tensor, b: Tensor) -> bool:
        return a.dtype == torch.float32 and 0 < a.numel() * b.shape[1] <= self._most_multiplications
