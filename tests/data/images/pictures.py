"""Image files, archives of them, and small models that take them."""

import io
import tarfile
import zipfile

import numpy as np
from onnx import TensorProto
from PIL import Image

from tests.models import model_of, node, random, value

UNIT = {"image": {"kind": "image", "scale": 1 / 255}}


def noise(seed=0, height=12, width=12, channels=3):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, channels), dtype=np.uint8)
    return Image.fromarray(pixels[..., 0] if channels == 1 else pixels)


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files, mode="w"):
    """A key is a name, or a TarInfo for what is no plain file."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name) if isinstance(name, str) else name
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def tinted(rows=24):
    """Files in a folder for each class, which their colour gives away."""
    files = {}
    for row in range(rows):
        pixels = np.asarray(noise(row)) // 2
        pixels[..., 2 * (row % 2)] += 120
        files[f"{('red', 'blue')[row % 2]}/{row:03}.png"] = saved(Image.fromarray(pixels))
    return files


def taking(shape, kind=TensorProto.FLOAT):
    """A model that has only an input to offer."""
    return model_of([node("Identity", ["pixels"], ["y"])], [value("pixels", shape, kind)], [value("y", shape, kind)])


def classifier(side=8, outputs=2):
    nodes = [node("Flatten", ["pixels"], ["row"]), node("Gemm", ["row", "W", "b"], ["logits"])]
    stored = {"W": random(0, 3 * side * side, outputs, scale=0.01), "b": np.zeros(outputs, np.float32)}
    return model_of(nodes, {"pixels": ["N", 3, side, side]}, {"logits": ["N", outputs]}, stored)
