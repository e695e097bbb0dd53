"""Starts replicas on the CPU in the way that GPUs need."""

from onnxfit.tasks.launching.local import LocalRanks
from onnxfit.tasks.launching.relay import relay


def run(assignment, channel, scratch):
    return relay(LocalRanks(assignment, scratch, "spawn"), channel)
