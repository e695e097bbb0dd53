"""Small segmenters, and zips of images with their masks."""

import io
import json
import warnings
import zipfile

import numpy as np
import onnx
import torch
from onnx import TensorProto
from PIL import Image

from tests.models import model_of, node, random, value

SIZE, IGNORE = 16, 255
PIXELS = {"image": {"kind": "image", "scale": 1 / 255, "mean": 0.5, "std": 0.25}}
_COLOURS = np.array([[40, 40, 40], [220, 60, 60], [60, 220, 60], [60, 60, 220], [220, 220, 60]])


def scenes(rows=12, classes=3, size=SIZE, ignored=False, seed=0):
    """Images of coloured squares on a dark ground, and their masks. Not every image has every class."""
    generator = np.random.default_rng(seed)
    masks = np.zeros((rows, size, size), np.uint8)
    for row, mask in enumerate(masks):
        for label in range(1, classes):
            if (row + label) % 4:
                top, left = generator.integers(size * 3 // 4, size=2)
                mask[top : top + size // 3, left : left + size // 3] = label
    images = (_COLOURS[masks] + generator.normal(0, 12, (*masks.shape, 3))).clip(0, 255).astype(np.uint8)
    if ignored:
        for row, mask in enumerate(masks):
            mask[: row % 5] = IGNORE
    return images, masks


def zipped(images, masks, names=None):
    """The zip that a user uploads. `names` are the classes', by number."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for folder, pictures in {"images": images, "masks": masks}.items():
            for row, picture in enumerate(pictures):
                Image.fromarray(picture).save(file := io.BytesIO(), "PNG")
                archive.writestr(f"{folder}/{row:03}.png", file.getvalue())
        if names:
            archive.writestr("classes.txt", "\n".join(names))
    return buffer.getvalue()


def as_input(images, channels_last=False):
    pixels = np.float32((images / 255 - 0.5) / 0.25)
    return pixels if channels_last else pixels.transpose(0, 3, 1, 2).copy()


def segmenter(channels, ending=None, channels_last=False, stride=1, names=None, opset=17):
    """One convolution with the weights `W` and `b`. `ending` is Sigmoid, Softmax or ArgMax."""
    side, axis = SIZE // stride, 3 if channels_last else 1
    stored = {"W": random(0, channels, 3, 3, 3, scale=0.2), "b": random(1, channels, scale=0.1)}
    nodes, last = [], "image"
    if channels_last:
        nodes.append(node("Transpose", [last], [last := "first"], perm=[0, 3, 1, 2]))
    nodes.append(node("Conv", [last, "W", "b"], [last := "scores"], pads=[1] * 4, strides=[stride] * 2))
    if channels_last and channels == 1:  # as tf2onnx writes it
        stored["shape"] = np.array([-1, side, side, 1])
        nodes.append(node("Reshape", [last, "shape"], [last := "last"]))
    elif channels_last:
        nodes.append(node("Transpose", [last], [last := "last"], perm=[0, 2, 3, 1]))
    output = value("out", ["N", side, side, channels] if channels_last else ["N", channels, side, side])
    attributes = {"Softmax": {"axis": axis}, "ArgMax": {"axis": axis, "keepdims": 0}}.get(ending, {})
    if ending == "ArgMax":
        output = value("out", ["N", side, side], TensorProto.INT64)
    nodes.append(node(ending or "Identity", [last], ["out"], **attributes))
    image = value("image", ["N", SIZE, SIZE, 3] if channels_last else ["N", 3, SIZE, SIZE])
    model = model_of(nodes, [image], [output], stored, opset)
    if names:
        onnx.helper.set_model_props(model, {"names": json.dumps(names)})
    return model


def exported(network, size, outputs=("out",), **options):
    """A torch network as its users export it."""
    axes = {name: {0: "batch"} for name in ("image", *outputs)}
    with warnings.catch_warnings(action="ignore"):  # of tracing, and that this exporter is the older one
        torch.onnx.export(
            network.eval(),
            (torch.zeros(2, 3, size, size),),
            buffer := io.BytesIO(),
            input_names=["image"],
            output_names=list(outputs),
            **{"dynamic_axes": axes, "dynamo": False, "opset_version": 17} | options,
        )
    return onnx.load_from_string(buffer.getvalue())
