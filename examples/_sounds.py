"""What the examples on audio share: writing a WAV file, and making a model of nodes and weights."""

from pathlib import Path

import numpy as np
import soundfile
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

RATE = 8000


def write_clip(path: Path, samples: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, RATE)


def whistle(start: float, end: float, samples: int) -> np.ndarray:
    """A tone that glides from one frequency to another."""
    return 0.4 * np.sin(2 * np.pi * np.linspace(start, end, samples).cumsum() / RATE)


def audio_model(nodes: list[NodeProto], weights: dict[str, np.ndarray], output_shape: list[int | str]) -> ModelProto:
    """A model from `waveform`, of any length, to its last node's output. It does not state its sample rate."""
    waveform = helper.make_tensor_value_info("waveform", TensorProto.FLOAT, ["batch", 1, "samples"])
    output = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, output_shape)
    stored = [numpy_helper.from_array(np.float32(values), name) for name, values in weights.items()]
    graph = helper.make_graph(nodes, "audio", [waveform], [output], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
