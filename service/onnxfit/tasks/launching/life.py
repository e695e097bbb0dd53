"""What a rank does, whichever launcher has started it."""

from pathlib import Path

from onnxfit import cores, limits
from onnxfit.children import inside
from onnxfit.messages import Assignment, Channel


def backend_for(device: str) -> str:
    return "gloo" if device == "cpu" else "nccl"


def begin(rank: int, threads: int, model_limits: limits.ModelLimits) -> None:
    inside.become_a_rank(rank)
    cores.grant(threads)
    limits.grant(model_limits)


def train(assignment: Assignment, channel: Channel, scratch: Path) -> inside.Returned | inside.Raised:
    """It needs torch's default process group."""
    return inside.outcome_of("onnxfit.tasks.train", {"assignment": assignment, "channel": channel, "scratch": scratch})
