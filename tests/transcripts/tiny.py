"""Small recognisers and their data, with a decoder and a loss that share no code with onnxfit."""

import io
import zipfile
from itertools import groupby

import numpy as np
import soundfile
import torch
from PIL import Image
from torch.nn import functional as F

from onnxfit.schemas.tasks import Evaluate
from onnxfit.spec import EvaluationSpec
from tests.models import model_of, node, random

CLASSES = ["<blank>", "a", "b", "c", " "]
VOCABULARY = {"<pad>": 0, "A": 1, "B": 2, "C": 3, "|": 4}
RATE, SOUND = 8000, 160  # the samples of a character
FRAMES, FEATURES = 14, 6
ORDERS = {"rows_first": [0, 1, 2], "time_first": [1, 0, 2], "classes_first": [0, 2, 1]}


def recogniser(order="rows_first", ending="Identity", classes=5, batch="N", matrix=None):
    """From `X` to `scores`, by the one weight `W`."""
    nodes = [
        node("MatMul", ["X", "W"], ["logits"]),
        node(ending, ["logits"], ["ended"]),
        node("Transpose", ["ended"], ["scores"], perm=ORDERS[order]),
    ]
    shape = [[batch, FRAMES, classes][axis] for axis in ORDERS[order]]
    stored = {"W": random(0, FEATURES, classes, scale=1) if matrix is None else np.float32(matrix)}
    return model_of(nodes, {"X": [batch, FRAMES, FEATURES]}, {"scores": shape}, stored)


def texts(rows=40, seed=0):
    generator = np.random.default_rng(seed)
    words = ["".join(generator.choice(list("abc"), generator.integers(1, 3))) for _ in range(2 * rows)]
    return [" ".join(words[2 * row : 2 * row + 1 + row % 2]) for row in range(rows)]


def labels_of(lines, classes=CLASSES):
    return [[classes.index(character) for character in line] for line in lines]


def spoken(lines, seed=0, classes=CLASSES):
    """Each character has a frame with its own feature, and a quiet one after it."""
    paths = np.zeros((len(lines), FRAMES), int)
    for path, labels in zip(paths, labels_of(lines, classes), strict=True):
        path[: 2 * len(labels) : 2] = labels
    features = np.eye(FEATURES, dtype=np.float32)[paths] + random(seed, len(lines), FRAMES, FEATURES, scale=0.1)
    return {"X": features, "target": np.array(lines)}


def ctc(logits, labels, blank=0, frames=None, reduction="mean"):
    """`logits` are [rows, frames, classes]."""
    logits = torch.as_tensor(logits)
    flat = torch.tensor([label for row in labels for label in row], dtype=torch.long)
    frames = [logits.shape[1]] * len(labels) if frames is None else frames
    return F.ctc_loss(logits.log_softmax(-1).transpose(0, 1), flat, frames, list(map(len, labels)), blank, reduction)


def read(logits, classes=CLASSES, blank=0):
    """Decode one row's [frames, classes]."""
    return "".join(classes[label] for label, _ in groupby(np.argmax(logits, -1).tolist()) if label != blank)


def evaluate(bench, model, data, **spec):
    ids = {"model_id": bench.model_id(model), "dataset_id": bench.dataset_id(data)}
    return Evaluate(EvaluationSpec.model_validate(ids | spec), bench.files, bench.scratch()).run()


def picture(line):
    """Each character is 6 pixels wide and 8 high, with a dark band at a height of its own, and 2 clear pixels after."""
    pixels = np.full((8, 8 * len(line)), 255, np.uint8)
    for place, label in enumerate(labels_of([line])[0]):
        pixels[2 * label - 2 : 2 * label, 8 * place : 8 * place + 6] = 0
    return pixels


def pictures(lines, header="file,writer,text", scale=1):
    """A zip with an image of each line, and a table of their texts."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for row, line in enumerate(lines):
            with archive.open(f"lines/{row}.png", "w") as file:
                Image.fromarray(picture(line).repeat(scale, 0).repeat(scale, 1)).save(file, "png")
        archive.writestr(
            "lines.csv", "\n".join([header, *(f"{row}.png,someone,{line}" for row, line in enumerate(lines))])
        )
    return buffer.getvalue()


def line_reader(width="W", channels=1, keras=False):
    """From `image` to `scores`, with a frame for each 2 pixels of the width."""
    nodes = [
        node("Transpose", ["image"], ["planes"], perm=[0, 3, 2, 1] if keras else [0, 1, 2, 3]),
        node("Conv", ["planes", "W", "b"], ["maps"], strides=[1, 2]),
        node("Squeeze", ["maps", "height"], ["columns"]),
        node("Transpose", ["columns"], ["scores"], perm=[0, 2, 1]),
    ]
    stored = {"W": random(0, 5, channels, 8, 2), "b": random(1, 5), "height": [2]}
    shape = ["N", width, 8, channels] if keras else ["N", channels, 8, width]
    return model_of(nodes, {"image": shape}, {"scores": ["N", "T", 5]}, stored)


def tones(line):
    """A tone for each character, and as long a silence after it."""
    time = np.arange(SOUND) / RATE
    sounds = [np.pad(0.5 * np.sin(2 * np.pi * 500 * label * time), (0, SOUND)) for label in labels_of([line])[0]]
    return np.concatenate(sounds).astype(np.float32)


def recordings(lines, written=None):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for row, line in enumerate(lines):
            soundfile.write(clip := io.BytesIO(), tones(line), RATE, "FLOAT", format="WAV")
            archive.writestr(f"{row}.wav", clip.getvalue())
        rows = [f"{row}.wav,someone,{text}" for row, text in enumerate(written or lines)]
        archive.writestr("metadata.csv", "\n".join(["file_name,speaker,sentence", *rows]))
    return buffer.getvalue()
