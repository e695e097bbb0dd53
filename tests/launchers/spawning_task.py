"""Starts replicas on the CPU in the way that GPUs need."""

from onnxfit.launchers.local import LocalRanks
from onnxfit.launchers.relay import relay


def run(assignment, channel, scratch):
    return relay(LocalRanks(assignment, scratch, "spawn"), channel)
