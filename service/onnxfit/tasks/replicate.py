"""One attempt at a job with several replicas."""

from pathlib import Path

from onnxfit.messages import Assignment, Channel, Retrained
from onnxfit.tasks.launching.local import LocalRanks
from onnxfit.tasks.launching.on_ray.cluster import Head
from onnxfit.tasks.launching.relay import relay


def run(assignment: Assignment, channel: Channel, scratch: Path) -> Retrained | None:
    """None if it stopped on request."""
    if not assignment.ray_address:
        return relay(LocalRanks(assignment, scratch), channel)
    head = Head(assignment.ray_address)
    from onnxfit.tasks.launching.on_ray.driver import RayRanks  # only now is Ray known to be installed

    return relay(RayRanks(head, assignment, scratch), channel)
