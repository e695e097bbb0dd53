"""What a rank does, whichever launcher has started it: set up its process, join the others, and train."""

from pathlib import Path

import torch.distributed as dist

from onnxfit.processes import inside
from onnxfit.schemas.job_protocol import Assignment, Channel, Retrained
from onnxfit.schemas.tasks import Train
from onnxfit.system import cores
from onnxfit.system.model_limits import ModelLimits, grant_limits
from onnxfit.training.team import PATIENCE


def set_up_process(rank: int, threads: int, model_limits: ModelLimits) -> None:
    """Name this process after its rank, and apply the job's limits to it."""
    inside.become_a_rank(rank)
    cores.grant(threads)
    grant_limits(model_limits)


def init_process_group(assignment: Assignment, rank: int, store: "dist.Store") -> None:  # type: ignore[name-defined]
    """Make torch's default process group with the other ranks, which meet through `store`."""
    backend = "gloo" if assignment.device == "cpu" else "nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=assignment.spec.replicas, timeout=PATIENCE)


def train(assignment: Assignment, channel: Channel, scratch: Path) -> inside.Returned[Retrained | None] | inside.Raised:
    """Run this rank's part of the job, and return its result or error as a message. It needs the process group."""
    return inside.outcome_of(lambda: Train(assignment, scratch).run(channel))
