"""The limits on a model's size and work. The service grants them to each child process, whose readers enforce them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelLimits:
    """The most that a model may ask for. Each field is the setting of that name."""

    max_nodes: int = 1_000_000
    max_nesting: int = 24
    max_tensor_size: int = 64 * 2**30
    max_loop_trips: int = 1_000_000


_granted = ModelLimits()


def grant_limits(limits: ModelLimits) -> None:
    """Set the limits for this process."""
    global _granted
    _granted = limits


def granted_limits() -> ModelLimits:
    """The limits for this process: those that it was granted, or else the defaults."""
    return _granted
