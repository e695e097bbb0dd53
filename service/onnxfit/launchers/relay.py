"""Passes the ranks' messages on to the supervisor, and its stop request to the ranks, wherever they run."""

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


class Ranks(Protocol):
    """The running ranks of a job, as a launcher presents them."""

    seconds_to_notice_a_death: float  # the longest that `receive` may take to raise after a rank has died

    def receive(self) -> Iterator[tuple[int, Message]]:
        """Wait a moment for messages, and yield each with its rank. Raises `TaskDied` once a rank has died."""

    def request_stop(self) -> None:
        """Ask the ranks to save a checkpoint and return. It is called repeatedly, to reach those that start late."""


def relay(ranks: Ranks, channel: Channel) -> Retrained | None:
    """Forward rank 0's reports until it returns its result. Raises the first error of any rank.

    A rank that has finished waits to be killed, so that the others do not take its exit for a death.
    """
    lost_contact = None
    give_up_at = math.inf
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
                case Raised(code=ReplicaLost.code):
                    # This follows from another rank's death or error, which tells the user more. So wait for that.
                    lost_contact = message
                    give_up_at = min(give_up_at, time.monotonic() + ranks.seconds_to_notice_a_death)
                case Raised(kind, detail, code, traceback):
                    if traceback:
                        print(f"In replica {rank}: {traceback}", file=sys.stderr)
                    raise kind(detail, code)
    assert lost_contact
    raise ReplicaLost(lost_contact.detail)
