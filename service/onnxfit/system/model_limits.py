"""The most that a model may ask for. The service grants these to each child process, whose readers enforce them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelLimits:
    """Each field is the setting of that name."""

    max_nodes: int = 1_000_000
    max_nesting: int = 24
    max_tensor_size: int = 64 * 2**30
    max_loop_trips: int = 1_000_000


_granted = ModelLimits()


def grant_limits(limits: ModelLimits) -> None:
    global _granted
    _granted = limits


def granted_limits() -> ModelLimits:
    return _granted
