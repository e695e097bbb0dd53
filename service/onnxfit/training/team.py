"""Communication between a job's replicas outside a step. All must make the same calls, in the same order."""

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
from onnxfit.runtime.collectives import recording_lost_contact
from onnxfit.system.liveness import Stopped

# The timeout of a collective. Validating or compiling may take any time; the launcher notices a death or a hang.
PATIENCE = timedelta(days=7)
_SOCKET_THREAD = b"gloo_tcp_loop"


class Team:
    """The replicas of a job, as one of them sees them. By default, it is one process that works alone.

    Only numbers are exchanged, never pickles.
    """

    def __init__(self, rank: int = 0, size: int = 1, on_host: dist.ProcessGroup | None = None) -> None:
        self.rank, self.size, self._on_host = rank, size, on_host

    @classmethod
    def of(cls, replicas: int) -> Self:
        """Join a team of this size. For more than one, a launcher must have made torch's default process group."""
        if replicas == 1:
            return cls()
        assert dist.get_world_size() == replicas
        with recording_lost_contact():  # a wait in NCCL keeps a GPU spinning, and these waits may be long
            on_host = dist.new_group(backend="gloo", timeout=PATIENCE)
        assert isinstance(on_host, dist.ProcessGroup)
        _stop_gloo_preempting()
        return cls(dist.get_rank(), replicas, on_host)

    @property
    def leads(self) -> bool:
        """Whether this is the first rank, which validates, reports, and writes the files."""
        return self.rank == 0

    def any(self, flags: Array) -> Array:
        """Return each flag as True if it is set on any replica."""
        if self.size == 1:
            return flags
        return self._all_reduce(flags.astype(np.int64), dist.ReduceOp.MAX) > 0

    def least(self, number: int) -> int:
        """Return the smallest of the replicas' numbers."""
        if self.size == 1:
            return number
        return int(self._all_reduce(np.array([number], np.int64), dist.ReduceOp.MIN)[0])

    def jointly(self, question: Callable[[], bool]) -> Callable[[], bool]:
        """Wrap a question so that it is True on all replicas as soon as it is on one."""
        if self.size == 1:
            return question
        return lambda: bool(self.any(np.array([question()]))[0])

    def by_the_leader(self, names: Sequence[str], measure: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Run `measure` on the leader, and broadcast its scores. All raise `Stopped` if the leader is stopped.

        Decisions that follow from the scores are then the same on all replicas, whatever their hardware.
        """
        if self.size == 1:
            return measure()
        scores = None
        if self.leads:
            with suppress(Stopped):
                scores = measure()
        numbers = [0.0] * len(names)
        if scores:
            numbers = [scores[name] for name in names]
        values = torch.tensor([scores is not None, *numbers], dtype=torch.float64)
        with recording_lost_contact():
            dist.broadcast(values, 0, self._on_host)
        is_measured, *numbers = values.tolist()
        if not is_measured:
            raise Stopped
        return dict(zip(names, numbers, strict=True))

    def gathered(self, own: Sequence[Tensor]) -> list[list[Tensor]]:
        """Gather each of these tensors from every rank. Ranks may differ in its length, but not in its other axes."""
        lengths = np.zeros((len(own), self.size), np.int64)
        lengths[:, self.rank] = [len(tensor) for tensor in own]
        gathered = []
        for tensor, by_rank in zip(own, self._all_reduce(lengths, dist.ReduceOp.SUM).tolist(), strict=True):
            padded = tensor.new_zeros((max(*by_rank, 1), *tensor.shape[1:]))
            padded[: len(tensor)] = tensor
            parts = [torch.empty_like(padded) for _ in by_rank]
            with recording_lost_contact():
                dist.all_gather(parts, padded, self._on_host if tensor.is_cpu else None)
            gathered.append([part[:length] for part, length in zip(parts, by_rank, strict=True)])
        return gathered

    def texts(self, own: str) -> list[str]:
        """Gather a string from every rank."""
        if self.size == 1:
            return [own]
        (by_rank,) = self.gathered([torch.tensor(list(own.encode()), dtype=torch.uint8)])
        return [bytes(each.tolist()).decode() for each in by_rank]

    def _all_reduce(self, values: Array, operation: "dist.ReduceOp.RedOpType") -> Array:
        tensor = torch.from_numpy(values)
        with recording_lost_contact():
            dist.all_reduce(tensor, operation, self._on_host)
        return tensor.numpy()


def _stop_gloo_preempting() -> None:
    """Keep gloo's socket thread from taking a core each time that it wakes. This works only on Linux.

    The thread keeps its share of time. Without this, many exchanges, however small, last until the scheduler's next
    tick, which is milliseconds away.
    """
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # the thread has ended, or a sandbox forbids it
            if (thread / "comm").read_bytes().strip() == _SOCKET_THREAD:
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
