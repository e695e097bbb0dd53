"""What the replicas of a job tell each other outside a step. All must make the same calls, in the same order."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.runtime.collectives import exchanging
from onnxfit.system.liveness import Stopped

# For a collective. Validating or compiling may take any time; a death or a hang is for the launcher to notice.
PATIENCE = timedelta(days=7)


class Team:
    """By default, one process that works alone. Only numbers are exchanged, never pickles."""

    def __init__(self, rank: int = 0, size: int = 1, on_host: dist.ProcessGroup | None = None) -> None:
        self.rank, self.size, self._on_host = rank, size, on_host

    @classmethod
    def of(cls, replicas: int) -> Self:
        """For more than one, a launcher has made torch's default process group."""
        if replicas == 1:
            return cls()
        assert dist.get_world_size() == replicas
        with exchanging():  # a wait in NCCL keeps a GPU spinning, and these waits may be long
            on_host = dist.new_group(backend="gloo", timeout=PATIENCE)
        assert isinstance(on_host, dist.ProcessGroup)
        stop_preempting()
        return cls(dist.get_rank(), replicas, on_host)

    @property
    def leads(self) -> bool:
        """The first rank validates, reports, and writes the files."""
        return self.rank == 0

    def any(self, flags: Array) -> Array:
        return self._reduced(flags.astype(np.int64), dist.ReduceOp.MAX) > 0 if self.size > 1 else flags

    def least(self, number: int) -> int:
        return int(self._reduced(np.array([number], np.int64), dist.ReduceOp.MIN)[0]) if self.size > 1 else number

    def jointly(self, question: Callable[[], bool]) -> Callable[[], bool]:
        """True for all as soon as it is for one."""
        return (lambda: bool(self.any(np.array([question()]))[0])) if self.size > 1 else question

    def by_the_leader(self, names: Sequence[str], measure: Callable[[], dict[str, float]]) -> dict[str, float]:
        """So that decisions which follow from the numbers are the same everywhere, whatever the hardware."""
        if self.size == 1:
            return measure()
        found = None
        if self.leads:
            with suppress(Stopped):
                found = measure()
        numbers = [found[name] if found else 0.0 for name in names]
        values = torch.tensor([found is not None, *numbers], dtype=torch.float64)
        with exchanging():
            dist.broadcast(values, 0, self._on_host)
        is_measured, *numbers = values.tolist()
        if not is_measured:
            raise Stopped
        return dict(zip(names, numbers, strict=True))

    def gathered(self, own: Sequence[Tensor]) -> list[list[Tensor]]:
        """For each of these tensors, that of every rank. Ranks may differ in its length, but not in its rows' shape."""
        lengths = np.zeros((len(own), self.size), np.int64)
        lengths[:, self.rank] = [len(each) for each in own]
        found = []
        for tensor, by_rank in zip(own, self._reduced(lengths, dist.ReduceOp.SUM).tolist(), strict=True):
            padded = tensor.new_zeros((max(*by_rank, 1), *tensor.shape[1:]))
            padded[: len(tensor)] = tensor
            parts = [torch.empty_like(padded) for _ in by_rank]
            with exchanging():
                dist.all_gather(parts, padded, self._on_host if tensor.is_cpu else None)
            found.append([part[:length] for part, length in zip(parts, by_rank, strict=True)])
        return found

    def texts(self, own: str) -> list[str]:
        if self.size == 1:
            return [own]
        (by_rank,) = self.gathered([torch.tensor(list(own.encode()), dtype=torch.uint8)])
        return [bytes(each.tolist()).decode() for each in by_rank]

    def _reduced(self, values: Array, operation: "dist.ReduceOp.RedOpType") -> Array:
        with exchanging():
            dist.all_reduce(tensor := torch.from_numpy(values), operation, self._on_host)
        return tensor.numpy()


_SOCKET_THREAD = b"gloo_tcp_loop"


def stop_preempting() -> None:
    """Linux only. The thread that watches the sockets keeps its share of time, but no longer takes a core on waking.

    Otherwise many exchanges, however small, last until the scheduler's next tick, which is milliseconds away.
    """
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # the thread has ended, or a sandbox forbids it
            if (thread / "comm").read_bytes().strip() == _SOCKET_THREAD:
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
