"""Checks that a Ray cluster can be used from here, and finds its size."""

from onnxfit.launchers.ray.cluster import RayHead
from onnxfit.schemas.job_protocol import ClusterSize


def run(address: str) -> ClusterSize:
    return RayHead(address).size()
