"""What tells this processor from others. Machines of several kinds may share one cache."""

import platform
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import torch

MODEL = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
INSTRUCTIONS = ("flags", "Features")


def described(fields: tuple[str, ...]) -> list[str]:
    """Its kind, and these fields of the first core where the system lists them."""
    found = [platform.machine(), torch.backends.cpu.get_cpu_capability()]
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return found + [line for line in takewhile(str.strip, lines) if line.startswith(fields)]
    return [*found, platform.processor()]
