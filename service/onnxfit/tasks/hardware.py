"""The tasks that tell a worker what it has to train on."""

from pathlib import Path

from onnxfit.launchers.ray.cluster import RayConnection
from onnxfit.schemas.job_protocol import ClusterSize, Gpus
from onnxfit.schemas.tasks import AskCluster, FindGpus
from onnxfit.training.cuda import usable


@FindGpus.implementation
def find_gpus(task: FindGpus) -> Gpus:
    return usable.find_gpus()


@AskCluster.implementation
def ask_cluster(task: AskCluster) -> ClusterSize:
    return RayConnection(task.address, Path("/")).size()  # it starts no actor, so any folder will do
