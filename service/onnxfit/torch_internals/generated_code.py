"""Runs code that Inductor wrote in another process, which torch has no public call for.

Inductor takes seconds to import, so each function imports what it needs when it is called.
"""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor


def load_triton_module(source: str, constants: dict[str, Tensor]) -> ModuleType:
    """Import a generated module, with these tensors among its globals. Its kernels come from Triton's cache."""
    from torch._inductor import config
    from torch._inductor.codecache import PyCodeCache

    with config.patch(compile_threads=1):  # or Inductor would start a pool of workers
        return PyCodeCache.load_by_key_path(*PyCodeCache.write(source), attrs=constants)


def extern_kernel(name: str) -> Callable[..., Any]:
    """The library function that generated code calls as `extern_kernels.<name>`."""
    importlib.import_module("torch._inductor.lowering")  # it registers them
    return getattr(importlib.import_module("torch._inductor.select_algorithm").extern_kernels, name)
