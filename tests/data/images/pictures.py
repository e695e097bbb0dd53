"""Image files, archives of them, and small models that take them."""

import io
import tarfile
import zipfile
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
from onnx import TensorProto
from PIL import Image

from onnxfit.data.boxes import OBJECT, pack
from onnxfit.data.columns import RaggedSource, write_dataset
from onnxfit.graph.configs import read_configs
from onnxfit.graph.files import StoredModel
from onnxfit.planning.inputs.kinds.base import Preparation
from onnxfit.planning.inputs.prepare import prepare
from onnxfit.spec import JobSpec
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


def annotated(folder, image, mask=None, boxes=None):
    """Write a stored dataset. A row of `boxes` is a list of corners, label and whether it is a crowd."""

    def column(name, files, **facts):
        return RaggedSource(name, name, np.cumsum([0, *map(len, files)]), files, facts)

    sides = zip(*((each.height, each.width) for each in image), strict=True)
    size = [each[0] if len(set(each)) == 1 else None for each in sides]
    columns = [column("image", [saved(each) for each in image], shape=[*size, 3])]
    if mask:
        columns.append(column("mask", [saved(each) for each in mask], shape=size, classes=[0, 1]))
    if boxes:
        packed = [pack(np.array(each, OBJECT)) for each in boxes]
        columns.append(column("boxes", packed, shape=[None, 4], classes=["a", "b"], most=max(map(len, boxes))))
    write_dataset(path := Path(mkdtemp(dir=folder)) / "dataset", columns)
    return path


def prepared(folder, model, dataset, files=None, **spec):
    """Prepare a stored dataset for a model. It checks that the filled-in `preprocess`, posted again, stays the same."""
    (folder / "model").write_bytes(model.SerializeToString())
    files = {"d": dataset} | (files or {})
    opened = StoredModel(folder / "model", configs=read_configs(files)).open()

    def with_spec(spec):
        spec = JobSpec(model_id="m", dataset_id="d", **spec)
        return prepare(Preparation(spec, "d", opened, files, folder))

    data = with_spec(spec)
    filled_in = {"preprocess": data.preprocess, "inputs": data.roles.sources(data.dataset)}
    assert with_spec(spec | filled_in).preprocess == data.preprocess
    return data


def taking(shape, kind=TensorProto.FLOAT, others=None):
    """A model that has only inputs to offer. `others` has the shapes of any beside the pixels."""
    inputs = [value("pixels", shape, kind), *(value(name, sides) for name, sides in (others or {}).items())]
    return model_of([node("Identity", ["pixels"], ["y"])], inputs, [value("y", shape, kind)])


def classifier(side=8, outputs=2):
    nodes = [node("Flatten", ["pixels"], ["row"]), node("Gemm", ["row", "W", "b"], ["logits"])]
    stored = {"W": random(0, 3 * side * side, outputs, scale=0.01), "b": np.zeros(outputs, np.float32)}
    return model_of(nodes, {"pixels": ["N", 3, side, side]}, {"logits": ["N", outputs]}, stored)
