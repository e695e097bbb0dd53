"""The files that the manual's page on `ctc` names: small models that can already read, and their data."""

import json

import numpy as np
import onnx
from onnx import numpy_helper

from tests.models import model_of, node
from tests.transcripts import tiny


def tone_reader():
    """It scores each symbol by the power at its tone."""
    angles = 2 * np.pi * 500 * np.arange(5)[:, None, None] * np.arange(tiny.SOUND) / tiny.RATE
    nodes = [
        node("Unsqueeze", ["input_values", "one"], ["wave"]),
        node("Conv", ["wave", "tones", "bias"], ["bands"], strides=[tiny.SOUND]),
        node("Transpose", ["bands"], ["logits"], perm=[0, 2, 1]),
    ]
    stored = {"tones": np.float32(np.sin(angles) / 8), "bias": np.float32([2, 0.1, 0, -0.1, 0.2]), "one": [1]}
    return model_of(nodes, {"input_values": ["N", "samples"]}, {"logits": ["N", "T", 5]}, stored)


def band_reader():
    """It scores each symbol by the darkness of its band, and has RapidOCR's metadata."""
    model, bands = tiny.line_reader(channels=3), np.zeros((5, 3, 8, 2), np.float32)
    for label in range(1, 5):
        bands[label, :, 2 * label - 2 : 2 * label] = -1
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(bands, "W"))
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(np.float32([7, 0.1, 0, -0.1, 0.2]), "b"))
    model.metadata_props.add(key="character", value="a\nb\nc")
    return model


def write_recognisers(folder):
    (folder / "wav2vec2").mkdir()
    onnx.save(tone_reader(), folder / "wav2vec2/model.onnx")
    (folder / "wav2vec2/vocab.json").write_text(json.dumps(tiny.VOCABULARY))
    (folder / "wav2vec2/preprocessor_config.json").write_text(json.dumps({"sampling_rate": tiny.RATE}))
    (folder / "transcribed.zip").write_bytes(tiny.recordings(tiny.texts(12)))
    onnx.save(band_reader(), folder / "ppocr.onnx")
    (folder / "lines.zip").write_bytes(tiny.pictures(tiny.texts(12)))
