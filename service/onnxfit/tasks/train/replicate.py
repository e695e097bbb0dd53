"""One attempt at a job with several replicas."""

from pathlib import Path

from onnxfit.launchers.local import LocalRanks
from onnxfit.launchers.ray.cluster import RayHead
from onnxfit.launchers.relay import relay
from onnxfit.schemas.job_protocol import Assignment, Channel, Retrained


def run(assignment: Assignment, channel: Channel, scratch: Path) -> Retrained | None:
    """None if it stopped on request."""
    if not assignment.ray_address:
        return relay(LocalRanks(assignment, scratch), channel)
    head = RayHead(assignment.ray_address)
    from onnxfit.launchers.ray.driver import RayRanks  # only now is Ray known to be installed

    return relay(RayRanks(head, assignment, scratch), channel)
