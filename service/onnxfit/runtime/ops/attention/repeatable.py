"""Has CUDA's attention add up its gradients in a fixed order.

It does so only where torch is told to refuse non-deterministic kernels. A job tells torch just to warn of those, so
that models with such kernels still train.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from onnxfit.torch_internals.dispatch import wrap_attention_backward


@contextmanager
def strictly_repeatable() -> Iterator[None]:
    """Within this, torch refuses a non-deterministic kernel where it would otherwise only warn."""
    if not (torch.are_deterministic_algorithms_enabled() and torch.is_deterministic_algorithms_warn_only_enabled()):
        yield
        return
    # `use_deterministic_algorithms` would also change one of Inductor's options, in every call.
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("warn")


wrap_attention_backward(strictly_repeatable)
