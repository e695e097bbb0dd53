"""The tasks that tell a worker what it has to train on."""

from onnxfit.launchers.ray.cluster import RayHead
from onnxfit.schemas.job_protocol import ClusterSize, Gpus
from onnxfit.schemas.tasks import AskCluster, FindGpus
from onnxfit.training.cuda import usable


@FindGpus.implementation
def find_gpus(task: FindGpus) -> Gpus:
    return usable.find_gpus()


@AskCluster.implementation
def ask_cluster(task: AskCluster) -> ClusterSize:
    return RayHead(task.address).size()
