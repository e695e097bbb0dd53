"""Turns a compiled step's files into a function of tensors."""

import io
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from onnxfit.cpp.code_cache import CacheEntry, CodeCache
from onnxfit.errors import first_line
from onnxfit.torch_internals.generated_code import load_triton_module
from onnxfit.training.compiling.request import CONSTANTS, WRAPPER, inductor_settings
from onnxfit.training.step.step import NotCompilable

StepFunction = Callable[[list[Tensor]], Sequence[Tensor]]  # as `Trace.graph`; it may empty the list


def load(entry: CacheEntry, cache: CodeCache) -> StepFunction:
    """Load a compiled step from its files. Raises `NotCompilable` if that fails."""
    try:
        constants = {}
        if CONSTANTS in entry:
            constants = torch.load(io.BytesIO(entry[CONSTANTS]))
        os.environ.update(inductor_settings(cache.inductor_folder))
        function: StepFunction = load_triton_module(entry[WRAPPER].decode(), constants).call
    except Exception as error:
        raise NotCompilable(f"the compiled code cannot be loaded: {first_line(error)}") from error
    return function
