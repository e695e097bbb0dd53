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
    """The cores that a process may run on, and the quotas on its CPU time."""

    machine: str
    numbers: frozenset[int]
    quotas: dict[str, float]  # in cores, by control group

    @classmethod
    def of_this_process(cls) -> Self:
        numbers = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        return cls(machine=_machine(), numbers=frozenset(numbers), quotas=cgroups.cpu_quotas())

    def share_beside(self, others: Sequence["Cores"]) -> int:
        """How many threads this process gets if it shares the machine with `others`.

        Each core and each quota is divided evenly among those that can use it. The sum is rounded down: with a thread
        too many, the whole control group is throttled for part of every period.
        """
        neighbours = [other for other in others if other.machine == self.machine]
        cores = Fraction(0)
        for number in self.numbers:
            users = 1 + sum(number in neighbour.numbers for neighbour in neighbours)
            cores += Fraction(1, users)
        share = float(cores)
        for group, quota in self.quotas.items():
            users = 1 + sum(group in neighbour.quotas for neighbour in neighbours)
            share = min(share, quota / users)
        return max(1, math.floor(share))


def usable_threads() -> int:
    """How many threads this process may use: what it was granted, or else all that it can run."""
    return _granted or Cores.of_this_process().share_beside([])


def grant(threads: int) -> None:
    """Limit this process to `threads`. Call it before any work, since a pool keeps the size that it starts with."""
    global _granted
    _granted = threads
    for variable in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):  # for pools yet to start, the tokenizer's among them
        os.environ[variable] = str(threads)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)  # the reference runner takes its count from torch
    if arrow := sys.modules.get("pyarrow"):
        arrow.set_cpu_count(threads)


def _machine() -> str:
    """An id for this machine. Containers have host names of their own, but share their kernel's boot id."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()
