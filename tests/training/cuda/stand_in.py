"""Stands in for CUDA, so that all the code around it runs on the CPU."""

from onnxfit.runtime.values import from_numpy


class StandInGpu:
    """A capture runs nothing, and a replay calls the work again, on the tensors that it was captured with."""

    def __init__(self, device):
        self.device, self.free = device, 2**40

    def free_bytes(self):
        return self.free

    def peak_bytes(self):
        return 0

    def wait(self):
        pass

    release_unused = await_uploads = wait

    def start_upload(self, arrays):
        return [from_numpy(each).clone() for each in arrays]

    def recorder(self):
        return StandInRecorder()


class StandInRecorder:
    def warm_up(self, work):
        work()

    def capture(self, work):
        return work
