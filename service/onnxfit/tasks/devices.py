"""Finds the GPUs that a worker can train on."""

from onnxfit.schemas.job_protocol import Gpus
from onnxfit.training.cuda.usable import find_gpus


def run() -> Gpus:
    return find_gpus()
