"""New heads for segmenters. A step with a tiny rate leaves the head as it was made."""

import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torchvision.models import segmentation
from torchvision.models._utils import IntermediateLayerGetter

from onnxfit.errors import InvalidSpec
from tests.jobs import predict
from tests.models import initializers
from tests.segmenters import PIXELS, SIZE, as_input, exported, scenes, segmenter, zipped

STILL = {"optimizer": {"kind": "sgd", "learning_rate": 1e-12}, "max_steps": 1, "batch_size": 2, "batch_norm": "fixed"}
NAMES = ["background", "cat", "dog"]


def with_head(bench, model, classes, names=None, size=SIZE, channels_last=False, **head):
    """The job, and the first output before and after it, with the channels first."""
    images, masks = scenes(rows=4, classes=classes, size=size)
    job = bench.train(model, zipped(images, masks, names), preprocess=PIXELS, head=head, **STILL)
    onnx.checker.check_model(job.model, full_check=True)
    outputs = [predict(each, {"image": as_input(images, channels_last)}) for each in (model, job.model)]
    return job, *(np.moveaxis(each, -1, 1) if channels_last else each for each in outputs)


def recorded_classes(model):
    return json.loads({entry.key: entry.value for entry in model.metadata_props}["onnxfit.classes"])


def test_known_classes_keep_their_weights_in_the_places_that_the_data_gives_them(bench):
    model = segmenter(4, names=["__background__", "cow", "dog", "horse"], stride=2)

    job, before, after = with_head(bench, model, 3, NAMES)
    again = bench.train(
        model, zipped(*scenes(rows=4), NAMES), **job.spec.model_dump(mode="json", exclude={"model_id", "dataset_id"})
    )

    assert recorded_classes(job.model) == {"out": NAMES}
    assert after.shape[1] == 3
    np.testing.assert_allclose(after[:, [0, 2]], before[:, [0, 2]], atol=1e-5)
    assert np.abs(after[:, 1]).max() < 0.5
    np.testing.assert_equal(initializers(again.model), initializers(job.model))


@pytest.mark.parametrize("form", [{}, {"channels_last": True}, {"opset": 11}], ids=str)
def test_one_channel_with_a_sigmoid_becomes_a_softmax_that_keeps_its_odds(bench, form):
    model = segmenter(1, "Sigmoid", **form)

    _, before, after = with_head(bench, model, 3, channels_last="channels_last" in form)

    np.testing.assert_allclose(after.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(after[:, 1] / (after[:, 0] + after[:, 1]), before[:, 0], atol=1e-5)


def test_one_channel_stays_one_for_two_classes(bench):
    job, before, after = with_head(bench, segmenter(1, "Sigmoid"), 2)

    assert job.spec.head.one_channel
    np.testing.assert_allclose(after, before, atol=1e-5)


@pytest.mark.parametrize("channels_last", [False, True])
def test_many_channels_become_two_or_on_request_one(bench, channels_last):
    model, names = segmenter(3, "Softmax", channels_last, names=NAMES), ["background", "dog"]

    _, before, two = with_head(bench, model, 2, names, channels_last=channels_last)
    _, _, one = with_head(bench, model, 2, names, channels_last=channels_last, one_channel=True)

    wanted = before[:, 2:] / (before[:, :1] + before[:, 2:])
    np.testing.assert_allclose(two[:, 1:], wanted, atol=1e-5)
    np.testing.assert_allclose(one, wanted, atol=1e-5)


def test_a_model_that_only_gives_labels_takes_a_head(bench):
    job, before, after = with_head(bench, segmenter(3, "ArgMax", names=NAMES[::-1]), 3, NAMES)

    assert recorded_classes(job.model) == {"out": NAMES}
    np.testing.assert_equal(after, 2 - before)


def test_one_channel_needs_two_classes(bench):
    with pytest.raises(InvalidSpec, match="needs two classes"):
        bench.check(segmenter(3), zipped(*scenes()), preprocess=PIXELS, head={"one_channel": True})


class UNet(nn.Module):
    """It ends in a transposed convolution, and drops the axis of its single channel."""

    def __init__(self):
        super().__init__()
        self.first, self.down = nn.Conv2d(3, 4, 3, 2, 1), nn.Conv2d(4, 4, 3, 2, 1)
        self.up, self.last = nn.ConvTranspose2d(4, 4, 2, 2), nn.ConvTranspose2d(8, 1, 2, 2)

    def forward(self, image):
        skip = self.first(image).relu()
        return self.last(torch.cat([skip, self.up(self.down(skip).relu())], 1)).squeeze(1)


def test_a_u_net_without_a_channel_axis_gets_one(bench):
    torch.manual_seed(0)

    _, before, after = with_head(bench, exported(UNet(), SIZE), 3)

    np.testing.assert_allclose(after[:, 1] - after[:, 0], before, atol=1e-5)


def torchvision_model(name):
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 4, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU())
    if name == "lraspp":
        return segmentation.LRASPP(IntermediateLayerGetter(backbone, {"1": "low", "3": "high"}), 8, 8, 2), ["out"]
    layers, aux = IntermediateLayerGetter(backbone, {"1": "aux", "3": "out"}), segmentation.fcn.FCNHead(8, 2)
    if name == "fcn":
        return segmentation.FCN(layers, segmentation.fcn.FCNHead(8, 2), aux), ["out", "aux"]
    return segmentation.DeepLabV3(layers, segmentation.deeplabv3.DeepLabHead(8, 2), aux), ["out", "aux"]


@pytest.mark.parametrize("name", ["lraspp", "fcn", "deeplab"])
def test_torchvisions_segmenters_take_a_further_class(bench, name):
    torch.manual_seed(0)
    network, outputs = torchvision_model(name)

    job, before, after = with_head(bench, exported(network, 32, outputs), 3, size=32)

    assert (job.spec.head.output, after.shape) == ("out", (4, 3, 32, 32))
    np.testing.assert_allclose(after[:, :2], before, atol=1e-5)


@pytest.mark.slow
def test_segformer_takes_a_further_class_at_a_quarter_of_the_size(bench):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    network = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(**sizes, num_labels=2))

    _, before, after = with_head(bench, exported(network, 64, ["logits"]), 3, size=64)

    assert after.shape == (4, 3, 16, 16)
    np.testing.assert_allclose(after[:, :2], before, atol=1e-5)
