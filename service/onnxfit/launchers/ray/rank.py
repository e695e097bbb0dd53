"""What runs in each of Ray Train's workers, once they have their process group."""

import socket
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist

import onnxfit
from onnxfit.errors import ReplicaLost, StorageFull, TrainingFailed, first_line
from onnxfit.launchers import rank
from onnxfit.launchers.ray import parcels
from onnxfit.launchers.ray.folders import Folders
from onnxfit.launchers.ray.rank_link import Courier
from onnxfit.processes.inside import Raised, Returned, outcome_of
from onnxfit.runtime import collectives
from onnxfit.schemas.job_protocol import Assignment
from onnxfit.system.model_limits import ModelLimits
from onnxfit.training.team import Team

_SECONDS_FOR_LAST_WORDS = 1  # Ray carries what a rank prints, with a delay


@dataclass(frozen=True)
class Order:
    assignment: Assignment  # with the driver's paths
    model_limits: ModelLimits
    mailbox: Any
    version: str


class Rank:
    def __init__(self, order: Order) -> None:
        self._order, self._rank = order, dist.get_rank()
        rank.begin(self._rank, order.assignment.threads, order.model_limits)
        self._courier = Courier(order.mailbox, self._rank, order.assignment.memory_bytes)

    def live(self) -> None:
        """It never returns: Ray ends it together with the driver."""
        moved = outcome_of(self._move_in)
        outcome = (
            rank.train(moved.value, self._courier.channel, self._folders.work) if isinstance(moved, Returned) else moved
        )
        if isinstance(outcome, Raised):
            if outcome.code == StorageFull.code:
                print(f"Replica {self._rank} has no room in the temporary folder of {socket.gethostname()}.")
            sys.stdout.flush()
            time.sleep(_SECONDS_FOR_LAST_WORDS)
        self._courier.channel.post(outcome)
        threading.Event().wait()

    def _move_in(self) -> Assignment:
        """The assignment as it is on this node."""
        if self._order.version != onnxfit.__version__:
            raise TrainingFailed(
                f"The Ray node {socket.gethostname()} has onnxfit {onnxfit.__version__}, and the worker has "
                f"{self._order.version}. Install the same on both."
            )
        self._folders = Folders()
        try:
            assignment = parcels.with_files(self._order.assignment, self._fetch_once_for_each_node())
        except Exception as error:
            if collectives.lost_contact:
                raise ReplicaLost(f"The replicas could not reach each other: {first_line(error)}") from error
            raise
        # Ray Train has chosen this rank's GPU.
        device = "cpu" if assignment.device == "cpu" else f"cuda:{torch.cuda.current_device()}"
        return replace(assignment, device=device, cache_dir=self._folders.cache)

    def _fetch_once_for_each_node(self) -> dict[Path, Path]:
        team, node = Team.of(self._order.assignment.spec.replicas), ray.get_runtime_context().get_node_id()
        fetcher = team.texts(node).index(node)
        originals = parcels.files_of(self._order.assignment)
        if fetcher == self._rank:
            for number in range(len(originals)):
                self._courier.fetch(number, self._folders.inputs / str(number))
        folder = team.texts(str(self._folders.inputs))[fetcher]  # which also waits for the files
        return {path: Path(folder, str(number)) for number, path in enumerate(originals)}
