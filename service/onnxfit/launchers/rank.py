"""What a rank does, whichever launcher has started it."""

from pathlib import Path

from onnxfit.processes import inside
from onnxfit.schemas.job_protocol import Assignment, Channel, Retrained
from onnxfit.schemas.tasks import Train
from onnxfit.system import cores
from onnxfit.system.model_limits import ModelLimits, grant_limits


def backend_for(device: str) -> str:
    return "gloo" if device == "cpu" else "nccl"


def begin(rank: int, threads: int, model_limits: ModelLimits) -> None:
    inside.become_a_rank(rank)
    cores.grant(threads)
    grant_limits(model_limits)


def train(assignment: Assignment, channel: Channel, scratch: Path) -> inside.Returned[Retrained | None] | inside.Raised:
    """It needs torch's default process group."""
    return inside.outcome_of(lambda: Train(assignment, scratch).run(channel))
