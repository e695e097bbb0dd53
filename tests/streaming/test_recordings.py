"""A streaming model on audio files and spans, against streaming each recording through onnxruntime."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
from onnx import TensorProto, helper
from sklearn.metrics import log_loss

from tests.models import node, value

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    yield runpy.run_path(str(EXAMPLES / "voice_detector.py"))
    sys.modules.pop("_service")  # benchmarks/ has one too


def under_an_if(model):
    """Put the whole graph into the branch for one sample rate, as Silero's file has it."""
    graph = model.graph
    for each in graph.node:
        each.input[:] = [f"inner_{name}" if name == "new_state" else name for name in each.input]
        each.output[:] = [f"inner_{name}" if name in ("speech", "new_state") else name for name in each.output]
    results = [value("inner_speech", None), value("inner_new_state", None)]
    branch = helper.make_graph(list(graph.node), "branch", [], results)
    switch = node("If", ["is_usual"], ["speech", "new_state"], then_branch=branch, else_branch=branch)
    del graph.node[:]
    graph.node.extend([node("Equal", ["sr", "usual"], ["is_usual"]), switch])
    graph.initializer.append(helper.make_tensor("usual", TensorProto.INT64, [], [8000]))
    graph.input.append(value("sr", [], TensorProto.INT64))
    return model


def streamed_loss(model, folder):
    session, found, truth = onnxruntime.InferenceSession(model.SerializeToString()), [], []
    for path in folder.glob("*.wav"):
        samples, state = soundfile.read(path, dtype="float32")[0], np.zeros((1, 1, 12), np.float32)
        spans = np.loadtxt(path.with_suffix(".txt"), usecols=(0, 1))
        for at, frame in enumerate(np.pad(samples, (0, -len(samples) % 128)).reshape(-1, 1, 128)):
            speech, state = session.run(None, {"frame": frame, "state": state, "sr": np.array(8000)})
            found.append(speech.item())
            truth.append(any(start <= (at + 0.5) * 128 / 8000 < end for start, end in spans))
    return log_loss(truth, found)


def test_a_detector_under_an_if_needs_only_the_rate_and_the_frames(bench, example, tmp_path):
    example["write_model_and_data"](tmp_path, recordings=10)
    folder, model = tmp_path / "recordings", under_an_if(onnx.load(tmp_path / "vad.onnx"))
    upload = Path(shutil.make_archive(str(folder), "zip", folder))
    frames = {"audio": {"kind": "audio", "rate": 8000, "frame_step": 128}}

    job = bench.train(model, upload, preprocess=frames, optimizer={"learning_rate": 0.05}, epochs=4, compile="off")

    assert (job.spec.state, job.spec.losses[0].kind) == ({"state": "new_state"}, "binary_cross_entropy")
    assert job.result.before.loss == pytest.approx(streamed_loss(model, folder), rel=2e-3)
    assert job.result.after.loss == pytest.approx(streamed_loss(job.model, folder), rel=2e-3)
    assert job.result.after.loss < 0.8 * job.result.before.loss
