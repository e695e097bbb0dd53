"""Checks that a Ray cluster can be used from here, and finds its size."""

from onnxfit.messages import ClusterSize
from onnxfit.tasks.launching.on_ray.cluster import Head


def run(address: str) -> ClusterSize:
    return Head(address).size()
