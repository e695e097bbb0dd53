"""Has CUDA's attention add up its gradients in a fixed order.

It does so only where torch is told to refuse kernels that cannot repeat. A job tells torch just to warn of those, so
that models with such kernels still train.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

_BACKWARD_KERNELS = ("_scaled_dot_product_efficient_attention_backward", "_scaled_dot_product_flash_attention_backward")
_LAST_STOP = torch._C.DispatchKey.BackendSelect  # of the dispatcher, before the device's own kernel
_LIBRARY = torch.library.Library("aten", "IMPL")


@contextmanager
def strictly_repeatable() -> Iterator[None]:
    """Where torch would only warn of a kernel that cannot repeat, it refuses one within this."""
    if not (torch.are_deterministic_algorithms_enabled() and torch.is_deterministic_algorithms_warn_only_enabled()):
        yield
        return
    torch._C._set_deterministic_algorithms(True, warn_only=False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(True, warn_only=True)


def _run_strictly(kernel: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
    with strictly_repeatable():
        return kernel.redispatch(keys.remove(_LAST_STOP), *arguments, **options)


# A compiled step calls these kernels itself, and keeps none of autograd's hooks. Both forms of a step pass here.
for _name in _BACKWARD_KERNELS:
    _kernel = getattr(torch.ops.aten, _name).default
    _LIBRARY.impl(_kernel, partial(_run_strictly, _kernel), _LAST_STOP.name, with_keyset=True)
