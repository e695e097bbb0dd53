"""Losses on masks, against plain torch."""

import io
import json
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from PIL import Image

from onnxfit.data.columns import open_dataset
from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import open_model
from onnxfit.planning.inputs.roles import ColumnRoles
from onnxfit.spec import JobSpec
from tests.jobs import predict
from tests.models import initializers, model_of, node, random, value
from tests.segmenters import IGNORE, PIXELS, SIZE, as_input, scenes, segmenter, zipped

RATE = 0.5
ONE_STEP = {
    "optimizer": {"kind": "sgd", "learning_rate": RATE},
    "schedule": {"kind": "constant", "warmup_steps": 0},
    "clip_norm": None,
    "epochs": 1,
    "shuffle": False,
    "batch_size": 12,
}


def dice_loss(probabilities, mask, class_weights=None):
    """For one image: the mean over the classes that it has."""
    kept, losses, weights = mask != IGNORE, [], []
    for label in mask[kept].unique().tolist():
        found, true = probabilities[label][kept], mask[kept] == label
        losses.append(1 - 2 * found[true].sum() / (found.sum() + true.sum()))
        weights.append(class_weights[label] if class_weights else 1.0)
    return torch.stack(losses) @ torch.tensor(weights) / sum(weights)


def usual_loss(logits, masks, class_weights=None, cross_entropy=1.0):
    """An image's Dice counts as much as its labels do."""
    weights = torch.tensor(class_weights or [1.0] * max(logits.shape[1], 2))
    if logits.shape[1] == 1:
        log_probabilities = torch.cat([F.logsigmoid(-logits), F.logsigmoid(logits)], 1)
    else:
        log_probabilities = logits.log_softmax(1)
    dices = torch.stack([dice_loss(*pair, class_weights) for pair in zip(log_probabilities.exp(), masks, strict=True)])
    shares = torch.stack([weights[mask[mask != IGNORE]].sum() for mask in masks])
    entropy = F.nll_loss(log_probabilities, masks, weights, ignore_index=IGNORE)
    return dices @ shares / shares.sum() + cross_entropy * entropy


def assert_one_step(job, model, images, masks, loss, stride=1):
    weights = {name: torch.tensor(initializers(model)[name], requires_grad=True) for name in ("W", "b")}
    logits = F.conv2d(torch.tensor(as_input(images)), weights["W"], weights["b"], stride, 1)
    expected = loss(F.interpolate(logits, (SIZE, SIZE), mode="bilinear"), torch.tensor(masks).long())
    expected.backward()

    assert job.result.before["loss"] == pytest.approx(expected.item(), rel=1e-4)
    for name, weight in weights.items():
        wanted = (weight - RATE * weight.grad).detach()
        np.testing.assert_allclose(initializers(job.model)[name], wanted, atol=2e-5)


@pytest.mark.parametrize(
    ("classes", "form"),
    [
        (2, {"channels": 1}),
        (2, {"channels": 1, "ending": "Sigmoid", "channels_last": True}),
        (2, {"channels": 1, "ending": "Sigmoid", "stride": 2}),
        (2, {"channels": 2}),
        (3, {"channels": 3, "stride": 4}),
        (3, {"channels": 3, "ending": "Softmax", "channels_last": True, "stride": 2}),
        (4, {"channels": 4, "ending": "ArgMax"}),
        (4, {"channels": 4, "stride": 4, "channels_last": True}),  # every axis has the size 4
    ],
    ids=str,
)
def test_masks_train_with_cross_entropy_and_dice_at_their_own_size(bench, classes, form):
    model, (images, masks) = segmenter(**form), scenes(classes=classes, ignored=True)

    job = bench.train(model, zipped(images, masks), preprocess=PIXELS, **ONE_STEP)

    assert (job.spec.target, job.spec.losses[0].kind, job.spec.losses[0].cross_entropy_weight) == ("mask", "dice", 1)
    assert_one_step(job, model, images, masks, usual_loss, form.get("stride", 1))


def binary(logits, masks):
    return F.binary_cross_entropy_with_logits(logits[:, 0][masks != IGNORE], masks[masks != IGNORE].float())


@pytest.mark.parametrize(
    ("channels", "loss", "oracle"),
    [
        (3, {"kind": "dice"}, lambda *pair: usual_loss(*pair, cross_entropy=0)),
        (3, {"cross_entropy_weight": 0.3}, lambda *pair: usual_loss(*pair, cross_entropy=0.3)),
        (3, {"class_weights": [0.5, 2.0, 3.0]}, lambda *pair: usual_loss(*pair, [0.5, 2.0, 3.0])),
        (1, {"class_weights": [1.0, 4.0]}, lambda *pair: usual_loss(*pair, [1.0, 4.0])),
        (3, {"kind": "cross_entropy"}, lambda *pair: F.cross_entropy(*pair, ignore_index=IGNORE)),
        (1, {"kind": "binary_cross_entropy"}, binary),
        (1, {"kind": "focal", "gamma": 0}, binary),
    ],
)
def test_other_losses_on_masks_skip_the_ignored_pixels_too(bench, channels, loss, oracle):
    model, (images, masks) = segmenter(channels), scenes(classes=max(channels, 2), ignored=True)

    job = bench.train(model, zipped(images, masks), preprocess=PIXELS, losses=[loss], **ONE_STEP)

    assert_one_step(job, model, images, masks, oracle)


def test_an_output_may_have_all_its_pixels_along_one_axis(bench):
    model, (images, masks) = segmenter(3, channels_last=True, stride=2), scenes()
    model.graph.node[-1].CopyFrom(node("Reshape", ["last", "flat"], ["out"]))
    model.graph.initializer.append(numpy_helper.from_array(np.array([-1, 64, 3]), "flat"))
    model.graph.output[0].CopyFrom(value("out", ["N", 64, 3]))

    job = bench.train(model, zipped(images, masks), preprocess=PIXELS, **ONE_STEP)

    assert_one_step(job, model, images, masks, usual_loss, stride=2)


def test_a_sigmoid_for_each_class_trains_each_against_the_rest(bench):
    model, (images, masks) = segmenter(3, "Sigmoid"), scenes()

    def loss(logits, masks):
        truth = F.one_hot(masks).movedim(-1, 1).float()
        dices = torch.stack([dice_loss(*pair) for pair in zip(logits.sigmoid(), masks, strict=True)])
        return dices.mean() + 3 * F.binary_cross_entropy_with_logits(logits, truth)

    assert_one_step(
        bench.train(model, zipped(images, masks), preprocess=PIXELS, **ONE_STEP), model, images, masks, loss
    )


@pytest.mark.parametrize(
    "split",
    [{"batch_size": 4, "accumulation": 3}, {"compile": "on"}, pytest.param({"replicas": 2}, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_step_is_the_same_however_its_batch_is_split(bench, forking, split):
    model, (images, masks) = segmenter(3, stride=2), scenes(ignored=True)

    job = bench.train(model, zipped(images, masks), preprocess=PIXELS, **ONE_STEP | split)

    assert_one_step(job, model, images, masks, usual_loss, stride=2)


@pytest.mark.parametrize(("channels", "released"), [(1, "binary_cross_entropy"), (3, "cross_entropy")])
def test_masks_as_arrays_keep_their_loss_and_may_ask_for_dice_with_row_weights(bench, channels, released):
    model, (images, masks) = segmenter(channels), scenes(classes=max(channels, 2))
    data, weights = {"image": as_input(images), "mask": masks.astype(np.int64)}, np.arange(12) % 3

    def loss(logits, masks):
        rows = [usual_loss(logits[row, None], masks[row, None], cross_entropy=0) for row in range(12)]
        return torch.stack(rows) @ torch.tensor(weights).float() / weights.sum()

    spec = bench.check(model, data).spec
    job = bench.train(model, data | {"w": weights}, losses=[{"kind": "dice"}], sample_weight="w", **ONE_STEP)

    assert (spec.target, spec.losses[0].kind, spec.metrics[:3]) == ("mask", released, ["dice", "iou", "accuracy"])
    assert_one_step(job, model, images, masks, loss)


def test_a_class_that_no_mask_shows_is_left_out_of_the_loss(bench):
    model, (images, masks) = segmenter(4), scenes(classes=3)

    job = bench.train(model, zipped(images, masks), preprocess=PIXELS, **ONE_STEP)

    assert "classes 3" in job.warnings["classes_absent"]
    for name in ("W", "b"):
        np.testing.assert_allclose(initializers(job.model)[name][3], initializers(model)[name][3], atol=1e-7)
    logits = torch.tensor(predict(model, {"image": as_input(images)}))[:, :3]
    assert job.curves["train/loss"] == pytest.approx([usual_loss(logits, torch.tensor(masks).long()).item()], rel=1e-4)


def test_classes_are_matched_by_name_and_one_without_pixels_needs_no_place(bench):
    model, (images, masks) = segmenter(3, names=["dog", "__background__", "Cat"]), scenes()
    data = zipped(images, masks, ["background", "cat", "dog", "unused"])

    job = bench.train(model, data, preprocess=PIXELS, **ONE_STEP)

    assert job.spec.classes == ["dog", "__background__", "Cat"]
    assert_one_step(job, model, images, np.array([1, 2, 0])[masks], usual_loss)


@pytest.mark.parametrize(
    "values", [[0, 1, 2], [0, 100, 200], [0, 128, 255], [[0, 0, 0], [0, 200, 0], [200, 0, 0]]], ids=str
)
def test_a_validation_dataset_that_lacks_a_class_keeps_the_meaning_of_the_others(bench, values):
    (images, masks), values = scenes(), np.uint8(values)
    without = np.where(masks == 1, 0, masks)
    validation = {"dataset_id": bench.dataset_id(zipped(images, values[without]))}

    job = bench.train(segmenter(3), zipped(images, values[masks]), preprocess=PIXELS, validation=validation, **ONE_STEP)

    assert [each.rows for each in job.result.per_class] == np.bincount(without.flat).tolist()


def test_a_spec_may_name_the_colours_of_masks(bench):
    (images, masks), colours = scenes(), np.uint8([[0, 0, 0], [0, 200, 0], [200, 0, 0]])
    model, names = segmenter(3), ["ground", "tree", "roof"]

    job = bench.train(model, zipped(images, colours[masks]), preprocess=PIXELS, classes=names, **ONE_STEP)

    assert [each.name for each in job.result.per_class] == names
    assert_one_step(job, model, images, masks, usual_loss)


@pytest.mark.parametrize(
    ("model", "names", "spec", "message"),
    [
        (segmenter(2), None, {}, r"row 1: 2 marks a class that the model lacks.*\"head\": \{\}"),
        (segmenter(3, names=["background", "cat", "cow"]), ["background", "cat", "dog"], {}, "and not 'dog'"),
        (segmenter(1), None, {"losses": [{"kind": "mse"}]}, "masks hold classes"),
    ],
)
def test_masks_that_do_not_suit_the_job_are_refused(bench, model, names, spec, message):
    with pytest.raises(InvalidSpec, match=message):
        bench.check(model, zipped(*scenes(), names), preprocess=PIXELS, **spec)


def test_the_output_of_a_network_without_padding_is_not_stretched_over_the_mask(bench):
    nodes, stored = [node("Conv", ["image", "W"], ["out"])], {"W": random(0, 3, 3, 5, 5)}
    model = model_of(nodes, {"image": ["N", 3, SIZE, SIZE]}, {"out": ["N", 3, 12, 12]}, stored)

    with pytest.raises(InvalidSpec, match="must have the masks' height and width"):
        bench.check(model, zipped(*scenes()), preprocess=PIXELS)


def test_of_several_outputs_the_main_one_is_trained(bench):
    stored = {name: random(seed, 3, 3, 1, 1) for seed, name in enumerate(["A", "B", "C", "D"])}
    nodes = [
        node("Conv", ["image", "A"], ["early"]),
        node("Conv", ["early", "B"], ["main"]),
        node("Conv", ["main", "C"], ["coarse"], strides=[2, 2]),
        node("Conv", ["main", "D"], ["aux"]),
    ]
    outputs = {name: ["N", 3, "h", "w"] for name in ("early", "coarse", "aux", "main")}
    model = model_of(nodes, {"image": ["N", 3, SIZE, SIZE]}, outputs, stored)

    assert bench.check(model, zipped(*scenes()), preprocess=PIXELS).spec.losses[0].output == "main"


def test_with_boxes_and_masks_the_model_decides_which_is_the_target(bench):
    images, _ = scenes(rows=2)
    square = {"category_id": 1, "bbox": [2, 2, 8, 8], "segmentation": [[2, 2, 10, 2, 10, 10, 2, 10]]}
    coco = {
        "images": [{"id": row, "file_name": f"{row}.png", "width": SIZE, "height": SIZE} for row in range(2)],
        "annotations": [square | {"id": row, "image_id": row} for row in range(2)],
        "categories": [{"id": 1, "name": "cell"}],
    }
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("annotations.json", json.dumps(coco))
        for row, image in enumerate(images):
            Image.fromarray(image).save(file := io.BytesIO(), "PNG")
            archive.writestr(f"{row}.png", file.getvalue())
    dataset, spec = open_dataset(bench.read(buffer.getvalue()).path), JobSpec(model_id="model", dataset_id="data")
    nodes, stored = [node("Reshape", ["image", "shape"], ["output0"])], {"shape": np.array([-1, 6, 128])}
    lists = model_of(nodes, {"image": ["N", 3, SIZE, SIZE]}, {"output0": ["N", 6, 128]}, stored)

    for model in (segmenter(1), segmenter(2, "ArgMax", channels_last=True)):
        checked = bench.check(model, buffer.getvalue(), preprocess=PIXELS).spec
        assert (checked.target, checked.inputs, checked.classes) == ("mask", {"image": "image"}, ["background", "cell"])
    assert ColumnRoles.of(spec, open_model(bench.inspect(lists).path), dataset).target == "boxes"
