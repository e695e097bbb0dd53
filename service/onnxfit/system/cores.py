"""How many threads may compute at once: in this process, and in each of the workers that share a machine."""

import math
import os
import socket
import sys
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from onnxfit.system import cgroups

_granted: int | None = None


class Cores(BaseModel, frozen=True):
    """Where a process may run, and for how much of the time."""

    machine: str
    numbers: frozenset[int]
    quotas: dict[str, float]  # in cores, by control group

    @classmethod
    def of_this_process(cls) -> Self:
        numbers = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        return cls(machine=_machine(), numbers=frozenset(numbers), quotas=cgroups.cpu_quotas())

    def share_beside(self, others: Sequence["Cores"]) -> int:
        """Each core and each quota is divided evenly among those that can use it.

        The sum is rounded down: a thread too many has the whole group stopped for part of every period.
        """
        rivals = [each for each in others if each.machine == self.machine]
        cores = sum(Fraction(1, 1 + sum(number in each.numbers for each in rivals)) for number in self.numbers)
        quotas = (quota / (1 + sum(group in each.quotas for each in rivals)) for group, quota in self.quotas.items())
        return max(1, math.floor(min([float(cores), *quotas])))


def usable_threads() -> int:
    """For this process: what it was granted, or else all that it can run."""
    return _granted or Cores.of_this_process().share_beside([])


def grant(threads: int) -> None:
    """Hold this process to `threads`. Call it before any work, since a pool keeps the size that it starts with."""
    global _granted
    _granted = threads
    for variable in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):  # for pools yet to start, the tokenizer's among them
        os.environ[variable] = str(threads)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)  # the judge follows torch
    if arrow := sys.modules.get("pyarrow"):
        arrow.set_cpu_count(threads)


def _machine() -> str:
    """Containers have host names of their own, but share their kernel's id."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()
