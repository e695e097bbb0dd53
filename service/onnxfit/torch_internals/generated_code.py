"""Runs code that Inductor wrote in another process, which torch has no public call for.

Inductor takes seconds to import, so it is imported only at the call.
"""

from types import ModuleType

from torch import Tensor


def load_triton_module(source: str, constants: dict[str, Tensor]) -> ModuleType:
    """Import a generated module, with these tensors among its globals. Its kernels come from Triton's cache."""
    from torch._inductor import config
    from torch._inductor.codecache import PyCodeCache

    with config.patch(compile_threads=1):  # or Inductor would start a pool of workers
        return PyCodeCache.load_by_key_path(*PyCodeCache.write(source), attrs=constants)
