"""A step's arithmetic limit: how much it must compute, and how fast this machine can."""

import time
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_TRIAL_SECONDS = 1


def flops_of_a_step(network, loss, target, **inputs):
    """Those of the matrix products and convolutions, forward and backward."""
    # The counter knows neither the fused attention nor the fused LSTM of the CPU, so both are unfused here.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        loss(network(**inputs), target).backward()
    return counter.get_total_flops()


def has_bf16(device):
    """In hardware. torch emulates it elsewhere, many times slower than fp32."""
    if device != "cpu":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    flags = Path("/proc/cpuinfo").read_text().split() if Path("/proc/cpuinfo").exists() else []
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags)


def peak_rate(device, precision):
    """The best FLOP/s of a large matrix product, and the library that reached it."""
    size = 1024 * torch.get_num_threads() ** (1 / 3) if device == "cpu" else 8192
    size = 64 * round(size / 64)
    left, right = torch.randn(2, size, size, device=device).to(_TYPES[precision])
    products = {"torch.mm": partial(torch.mm, left, right)}
    if device == "cpu" and torch.backends.mkldnn.is_available():
        products["oneDNN"] = partial(torch.ops.mkldnn._linear_pointwise, left, right, None, "none", [], "")
    return max((2 * size**3 / _least_seconds(product, device), name) for name, product in products.items())


def _least_seconds(product, device):
    times = []
    while len(times) < 3 or sum(times) < _TRIAL_SECONDS:
        started = time.perf_counter()
        product()
        if device != "cpu":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)
