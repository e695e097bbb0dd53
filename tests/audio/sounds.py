"""Audio files, archives of them, and small models that take them."""

import io

import numpy as np
import soundfile
from onnx import TensorProto

from onnxfit.schemas.tasks import Evaluate
from onnxfit.spec import EvaluationSpec
from tests.models import model_of, node, random, value

RATE = 8000
AT_ITS_RATE = {"audio": {"kind": "audio", "rate": RATE}}


def tone(hertz, samples, rate=RATE):
    return np.float32(0.5 * np.sin(2 * np.pi * hertz * np.arange(samples) / rate))


def saved(samples, rate=RATE, kind="WAV", subtype=None):
    """A WAV file holds floats by default, so that it decodes to the very same numbers."""
    soundfile.write(buffer := io.BytesIO(), samples, rate, subtype or ("FLOAT" if kind == "WAV" else None), format=kind)
    return buffer.getvalue()


def hums(rows=12, shortest=200, longest=600):
    """Low and high tones of different lengths, by their paths in class folders, in the order of the rows."""
    lengths = np.random.default_rng(rows).integers(shortest, longest, rows)
    lengths[1] = lengths[0]
    clips = {}
    for row, length in enumerate(lengths):
        clips[f"{row % 2}/{row:03}.wav"] = tone((300, 1500)[row % 2], length) + random(row, length, scale=0.05)
    return dict(sorted(clips.items()))


def as_files(clips):
    return {name: saved(samples) for name, samples in clips.items()}


def scores(bench, model, data, **spec):
    ids = {"model_id": bench.model_id(model), "dataset_id": bench.dataset_id(data)}
    request = EvaluationSpec.model_validate(ids | {"preprocess": AT_ITS_RATE} | spec)
    return Evaluate(request, bench.files, bench.scratch()).run().scores


def train(bench, model, data, **spec):
    return bench.train(model, data, **{"preprocess": AT_ITS_RATE} | spec)


def _features(shape):
    """Nodes from `audio` to `hidden`, which has 4 channels, and a frame of 40 samples for each 20."""
    nodes = [
        node("Reshape", ["audio", "one_channel"], ["samples"]),
        node("Conv", ["samples", "bank", "bias"], ["bands"], strides=[20]),
        node("Mul", ["bands", "bands"], ["hidden"]),
    ]
    stored = {"one_channel": [0 if len(shape) > 1 else 1, 1, -1], "bank": random(0, 4, 1, 40), "bias": random(1, 4)}
    return nodes, stored


def classifier(shape=("N", "samples")):
    """It takes the mean over time, which any padding would change."""
    nodes, stored = _features(shape)
    nodes += [
        node("ReduceMean", ["hidden"], ["mean"], axes=[2], keepdims=0),
        node("Gemm", ["mean", "W", "b"], ["logits"]),
    ]
    stored |= {"W": random(2, 4, 2), "b": random(3, 2)}
    return model_of(nodes, {"audio": list(shape)}, {"logits": ["N", 2]}, stored)


def frame_classifier(classes=1, ending="Identity", shape=("N", "samples")):
    """It gives [rows, frames, classes], and centres each channel over time first."""
    nodes, stored = _features(shape)
    nodes += [
        node("ReduceMean", ["hidden"], ["mean"], axes=[2]),
        node("Sub", ["hidden", "mean"], ["centred"]),
        node("Transpose", ["centred"], ["by_frame"], perm=[0, 2, 1]),
        node("MatMul", ["by_frame", "W"], ["logits"]),
        node(ending, ["logits"], ["scores"]),
    ]
    stored["W"] = random(2, 4, classes)
    return model_of(nodes, {"audio": list(shape)}, {"scores": ["N", "frames", classes]}, stored)


def denoiser(samples="samples", channels=1):
    nodes = [
        node("Conv", ["audio", "W1", "b1"], ["first"], pads=[4, 4]),
        node("Tanh", ["first"], ["hidden"]),
        node("Conv", ["hidden", "W2", "b2"], ["denoised"], pads=[4, 4]),
    ]
    stored = {"W1": random(0, 4, channels, 9), "b1": random(1, 4), "W2": random(2, channels, 4, 9)}
    shape = ["N", channels, samples]
    return model_of(nodes, {"audio": shape}, {"denoised": shape}, stored | {"b2": random(3, channels)})


def taking(shape, name="audio", kind=TensorProto.FLOAT, beside=(), **metadata):
    """A model that only declares its inputs."""
    inputs = [value(name, shape, kind), *beside]
    model = model_of([node("Identity", [name], ["output"])], inputs, [value("output", shape, kind)])
    for key, text in metadata.items():
        model.metadata_props.add(key=key, value=text)
    return model
