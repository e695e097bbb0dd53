from collections import Counter

import pytest
import torch

from onnxfit.training.compiling.compilation import Compilation
from onnxfit.training.cuda import gpu
from onnxfit.training.cuda.feeding import DeviceFeeder
from onnxfit.training.execution import engine
from tests.training.cuda.stand_in import StandInGpu, StandInRecorder


class Device:
    """Runs jobs through the code for a GPU, and counts what that does."""

    def __init__(self, bench, monkeypatch, name):
        self.bench, self.monkeypatch, self.name, self.seen = bench, monkeypatch, name, Counter()
        self.gpu, self.recorder = (gpu.Gpu, gpu.GraphRecorder) if name == "cuda" else (StandInGpu, StandInRecorder)
        if name != "cuda":
            monkeypatch.setattr(engine, "gpu_for", StandInGpu)
            # With no GPU to compile for, the very graph that would be compiled runs in torch.
            monkeypatch.setattr(Compilation, "load", lambda self: lambda flat: self.trace.graph(*flat))
        capture, start_upload, gathered = self.recorder.capture, self.gpu.start_upload, DeviceFeeder._from_resident

        def counting_capture(recorder, work):
            replay = capture(recorder, work)
            self.seen["graphs"] += 1
            return lambda: (self.seen.update(replays=1), replay())

        def counting_upload(own, arrays):
            self.seen["rows sent"] += len(arrays[0])
            return start_upload(own, arrays)

        def counting_gather(feeder, rows):
            self.seen["resident steps"] += len(rows)
            return gathered(feeder, rows)

        monkeypatch.setattr(self.recorder, "capture", counting_capture)
        monkeypatch.setattr(self.gpu, "start_upload", counting_upload)
        monkeypatch.setattr(DeviceFeeder, "_from_resident", counting_gather)

    def train(self, model, data, **spec):
        self.seen.clear()
        return self.bench.train(model, data, device=self.name, **spec)

    def train_on_cpu(self, model, data, **spec):
        with self.monkeypatch.context() as patch:
            patch.setattr(engine, "gpu_for", gpu.gpu_for)
            return self.bench.train(model, data, device="cpu", **spec)


@pytest.fixture
def cuda(bench, monkeypatch):
    assert torch.cuda.is_available(), "`make test-gpu` needs a CUDA device"
    return Device(bench, monkeypatch, "cuda")


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, bench, monkeypatch):
    return request.getfixturevalue("cuda") if request.param == "cuda" else Device(bench, monkeypatch, "cpu")
