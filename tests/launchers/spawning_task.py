"""Starts replicas on the CPU in the way that GPUs need."""

from onnxfit.launchers.local import LocalRanks
from onnxfit.launchers.relay import relay
from onnxfit.schemas.tasks import Replicate


class SpawnReplicas(Replicate):
    def run(self, channel):
        return relay(LocalRanks(self.assignment, self.scratch, "spawn"), channel)
