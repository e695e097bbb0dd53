"""Recovery from a failed capture of a CUDA graph."""

from contextlib import suppress

import torch


def stop_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """Stop torch's allocator from serving a graph's memory pool.

    `CUDAGraph.capture_end` is the public way, but in some releases it raises before it gets that far.
    """
    with suppress(RuntimeError, AttributeError):  # other releases have done it by now
        torch._C._cuda_endAllocateToPool(device.index, pool)
