"""Quantised detectors and segmenters, with their own classes and with new ones."""

import numpy as np
import onnx
import pytest

from tests import segmenters
from tests.detectors import networks
from tests.detectors.scenes import as_input, as_yolo, scenes, settings
from tests.jobs import predict, without_numbers
from tests.quantised import integer_operators, static

TRAIN, HELD = scenes(128), scenes(32, seed=1)
QUICK = {"optimizer": {"learning_rate": 0.003}, "schedule": {"kind": "cosine"}, "epochs": 16}


def detector(network, quantise, **options):
    """In 7 bits, whose scores are the same on every processor."""
    return quantise(network.exported(), rows={"images": as_input(TRAIN[0][:1]).numpy()}, reduce_range=True, **options)


@pytest.mark.parametrize(
    ("family", "quantise", "kinds"),
    [
        (networks.SsdRaw, static, None),
        (networks.Yolox, integer_operators, ["Conv"]),
        (networks.Ssd, static, None),
        (networks.Ssd, integer_operators, None),
    ],
)
def test_a_detector_learns_its_objects(bench, family, quantise, kinds):
    network = family()
    model = detector(network, quantise, op_types_to_quantize=kinds)
    job = bench.train(model, as_yolo(train=TRAIN, val=HELD), **settings(network, **QUICK))

    assert without_numbers(job.model) == without_numbers(model)
    assert job.result.before["map50"] < 0.1
    assert job.result.after["map50"] > 0.65


@pytest.mark.parametrize("quantise", [static, integer_operators])
def test_a_detector_gets_more_classes(bench, quantise):
    network = networks.SsdRaw(1)
    model = detector(network, quantise, per_channel=True)
    job = bench.train(model, as_yolo(train=TRAIN, val=HELD), **settings(network, head={}, **QUICK))

    onnx.checker.check_model(job.model, full_check=True)
    assert job.result.after["map50"] > 0.65


@pytest.mark.parametrize("quantise", [static, integer_operators])
@pytest.mark.parametrize(("channels", "ending"), [(3, "Softmax"), (5, None), (5, "ArgMax")])
def test_a_segmenter_learns_its_masks(bench, quantise, channels, ending):
    images, masks = segmenters.scenes(24)
    model = quantise(segmenters.segmenter(channels, ending), rows={"image": segmenters.as_input(images)})
    spec = {"preprocess": segmenters.PIXELS, "optimizer": {"learning_rate": 0.05}, "epochs": 30, "batch_size": 8}
    job = bench.train(model, segmenters.zipped(images, masks), head=None if channels == 3 else {}, **spec)

    images, masks = segmenters.scenes(seed=1)
    found = predict(job.model, {"image": segmenters.as_input(images)})
    assert np.mean((found if ending == "ArgMax" else found.argmax(axis=1)) == masks) > 0.97
