"""What a worker has to train on."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onnxfit.children import Limits, run_task
from onnxfit.errors import InvalidInput, listed
from onnxfit.settings import Settings
from onnxfit.store import Store


@dataclass(frozen=True)
class Hardware:
    device: str  # what it was told to use: "auto", "cpu" or "cuda:N"
    devices: list[str]
    threads: int

    def satisfies(self) -> list[str]:
        """The values of a spec's `device` that it can run."""
        has_cuda = any(device.startswith("cuda") for device in self.devices)
        return ["auto", *self.devices, *(["cuda"] if has_cuda else [])]


def find_hardware(store: Store, settings: Settings, workers: int) -> Hardware:
    """The share of each of `workers` workers in this process."""
    return Hardware(settings.device, _devices(store, settings), settings.threads or max(1, _usable_cores() // workers))


def _devices(store: Store, settings: Settings) -> list[str]:
    if settings.device == "cpu":
        return ["cpu"]
    with store.scratch.folder() as scratch:
        present: list[str] = run_task("onnxfit.tasks.devices", Limits.for_tasks(settings), scratch=scratch)
    if settings.device == "auto":
        return present
    if settings.device not in present:
        raise InvalidInput(f"This machine has no device {settings.device!r}. It has {listed(present)}.")
    return ["cpu", settings.device]


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container's CPU quota does not show in the affinity. Without one, the file is missing or says "max".
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
