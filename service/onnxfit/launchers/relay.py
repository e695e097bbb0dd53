"""Passes on what the ranks say, wherever they run."""

import math
import sys
import time
from collections.abc import Iterator
from typing import Protocol

from onnxfit.errors import ReplicaLost
from onnxfit.processes.inside import Alive, Raised, Returned
from onnxfit.schemas.job_protocol import Channel, Report, Retrained
from onnxfit.system import liveness

Message = Report | Alive | Returned[Retrained | None] | Raised
_SECONDS_FOR_A_CAUSE = 3


class Ranks(Protocol):
    def receive(self) -> Iterator[tuple[int, Message]]:
        """Waits a moment, and gives each message with its rank. Raises `TaskDied` once a rank has died."""

    def request_stop(self) -> None:
        """It is called again and again, so that it reaches the ranks that have yet to start."""


def relay(ranks: Ranks, channel: Channel) -> Retrained | None:
    """The first rank's result, or the first error of any. Ranks wait to be ended, so that none is missed too early."""
    lost, give_up_at = None, math.inf
    while time.monotonic() < give_up_at:
        if channel.stop_requested():
            ranks.request_stop()
        for rank, message in ranks.receive():
            liveness.tick()
            match message:
                case Report() if rank == 0:
                    channel.send(message)
                case Returned(result) if rank == 0:
                    return result
                case Raised(code=ReplicaLost.code):  # only a consequence
                    lost, give_up_at = message, min(give_up_at, time.monotonic() + _SECONDS_FOR_A_CAUSE)
                case Raised(kind, detail, code, traceback):
                    if traceback:
                        print(f"In replica {rank}: {traceback}", file=sys.stderr)
                    raise kind(detail, code)
    assert lost
    raise ReplicaLost(lost.detail)
