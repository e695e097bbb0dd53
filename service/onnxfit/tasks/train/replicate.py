"""One attempt at a job with several replicas."""

from onnxfit.launchers.local import LocalRanks
from onnxfit.launchers.ray.cluster import RayHead
from onnxfit.launchers.relay import relay
from onnxfit.schemas.job_protocol import Channel, Retrained
from onnxfit.schemas.tasks import Replicate


@Replicate.implementation
def replicate(task: Replicate, channel: Channel) -> Retrained | None:
    assignment, scratch = task.assignment, task.scratch
    if not assignment.ray_address:
        return relay(LocalRanks(assignment, scratch), channel)
    head = RayHead(assignment.ray_address)
    from onnxfit.launchers.ray.driver import RayRanks  # only now is Ray known to be installed

    return relay(RayRanks(head, assignment, scratch), channel)
