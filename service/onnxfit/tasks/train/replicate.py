"""One attempt at a job with several replicas."""

from onnxfit.launchers.local import LocalRanks
from onnxfit.launchers.ray.cluster import RayConnection
from onnxfit.launchers.relay import relay
from onnxfit.schemas.descriptions import Activity, Phase
from onnxfit.schemas.job_protocol import Channel, Report, Retrained
from onnxfit.schemas.tasks import Replicate
from onnxfit.system.liveness import Stopped


@Replicate.implementation
def replicate(task: Replicate, channel: Channel) -> Retrained | None:
    """Start the ranks, here or on Ray, and relay their messages. Returns None if the job was asked to stop."""
    assignment, scratch = task.assignment, task.scratch
    channel.send(Report(activity=Activity(phase=Phase.STARTING_REPLICAS)))
    if not assignment.ray_address:
        return relay(LocalRanks(assignment, scratch), channel)
    cluster = RayConnection(assignment.ray_address, scratch)
    from onnxfit.launchers.ray.driver import RayRanks  # only now is Ray known to be installed

    try:
        ranks = RayRanks(cluster, assignment, scratch, channel.stop_requested)
    except Stopped:
        return None
    return relay(ranks, channel)
