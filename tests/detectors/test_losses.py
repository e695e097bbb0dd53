"""The detection loss and its scores, against transformers' DETR loss, pycocotools, and what each matching promises."""

import numpy as np
import pytest
import torch
from torchvision import ops

from onnxfit.graph.detectors.tables import Table
from onnxfit.graph.outputs.readings import Reading
from onnxfit.losses import build_loss
from onnxfit.runtime.values import CPU
from onnxfit.spec import Loss
from onnxfit.spec.detectors import DetectorLayout
from onnxfit.targets.detectors.detector import Detector
from onnxfit.targets.terms import LossTerm
from onnxfit.training.evaluation.average_precision import DetectionMetrics
from tests.detectors.scenes import pycocotools_scores

GRID = (torch.cartesian_prod(torch.arange(8), torch.arange(8)).flip(1) + 0.5) / 8
ANCHORS = torch.cat([GRID, torch.full((64, 2), 0.25)], 1)
KINDS = {
    "aligned": {"matching": "aligned"},
    "objectness": {"matching": "aligned", "objectness": True},
    "overlap": {"matching": "overlap", "background": "last"},
    "set": {"matching": "one_to_one", "background": "last"},
    "set of sigmoids": {"matching": "one_to_one"},
}
OBJECTS = [(0.1, 0.1, 0.4, 0.45, 0, 0), (0.5, 0.55, 0.9, 0.9, 2, 0), (0.7, 0.2, 0.72, 0.23, 1, 0)]


def loss_of(kind, absent=()):
    """A loss for three classes, and the reading of a model whose boxes are its anchors."""
    layout = DetectorLayout(**{"box_format": "cxcywh", "units": "fractions", "background": "none"} | KINDS[kind])
    scores = 3 + bool(layout.objectness) + (layout.background != "none")
    tables = ((Table("boxes", 64, 4, 1, (0, 4)),), (Table("scores", 64, scores, 1, (0, scores)),))
    reading = Reading("scores", "detections", tables=tables)
    detector = Detector(reading, layout, (64, 64), ANCHORS.tolist(), None)
    spec = Loss(
        kind="detection", name="scores", classes=["a", "b", "c", "background"][: 3 + (layout.background != "none")]
    )
    term = LossTerm(spec, reading, (64, 4 + scores), False, detector=detector)
    logits = torch.randn(64, scores, generator=torch.Generator().manual_seed(0)) * 0.1
    return build_loss(term, CPU, absent), torch.cat([ANCHORS, logits], 1)[None]


def target_of(*images):
    target = torch.tensor([0.0, 0, 0, 0, -1, 0]).repeat(len(images), max(map(len, images)) + 1, 1)
    for row, objects in zip(target, images, strict=True):
        row[: len(objects)] = torch.tensor(objects).reshape(-1, 6)
    return target


def gradient(loss, output, target):
    output = output.clone().requires_grad_()
    return torch.autograd.grad(loss.elements(output, target).sum(), output)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_minimising_it_finds_every_object_even_one_between_the_anchors(kind):
    loss, output = loss_of(kind)
    boxes, logits = output[..., :4].log().requires_grad_(), output[..., 4:].clone().requires_grad_()
    optimizer = torch.optim.Adam([{"params": [boxes], "lr": 0.03}, {"params": [logits], "lr": 0.1}])
    schedule, target = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 250), target_of(OBJECTS)
    for _ in range(250):
        optimizer.zero_grad()
        loss.elements(output := torch.cat([boxes.exp(), logits], 2), target).sum().backward()
        optimizer.step()
        schedule.step()
    metrics = DetectionMetrics(loss)
    metrics.add(output, target)
    assert metrics.score("map50") == pytest.approx(1)
    assert metrics.score("map") > 0.9


@pytest.mark.parametrize("kind", KINDS)
def test_image_with_no_objects_teaches_lower_scores_and_leaves_the_boxes(kind):
    loss, output = loss_of(kind)
    slopes = gradient(loss, output, target_of([]))
    assert not slopes[..., :4].any()
    assert (slopes[..., 4] >= 0).all()
    assert slopes[..., 4].sum() > 0


@pytest.mark.parametrize("kind", KINDS)
def test_candidates_in_a_crowd_are_neither_objects_nor_background(kind):
    loss, output = loss_of(kind)
    slopes = gradient(loss, output, target_of([(0, 0, 0.5, 1, 1, 1)]))[0].abs().sum(1)
    is_inner = (GRID[:, 1] > 0.1) & (GRID[:, 1] < 0.9)
    assert not slopes[(GRID[:, 0] < 0.5) & (GRID[:, 0] > 0.1) & is_inner].any()
    assert slopes[GRID[:, 0] > 0.5].any()


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_pushes_an_absent_class_down_where_there_is_no_box(kind):
    loss, output = loss_of(kind, absent=(1,))
    slopes = gradient(loss, output, target_of([]))
    assert (slopes[..., 5 + (kind == "objectness")] <= 0).all()
    assert loss.drift(output, output) == pytest.approx(0, abs=1e-6)
    assert loss.drift(output - torch.eye(output.shape[2])[5 + (kind == "objectness")], output) > 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_batch_is_the_sum_of_its_images(kind):
    loss, output = loss_of(kind)
    images = [OBJECTS, [], OBJECTS[:1]]
    together = loss.elements(output.repeat(3, 1, 1), target_of(*images))
    torch.testing.assert_close(together, torch.cat([loss.elements(output, target_of(each)) for each in images]))
    assert loss.count(target_of(*images), None, 3) == 3 + 1 + 1


@pytest.mark.parametrize("kind", KINDS)
def test_diverged_model_gives_a_loss_that_is_not_finite_and_no_error(kind):
    loss, output = loss_of(kind)
    assert not loss.elements(output * torch.nan, target_of(OBJECTS)).isfinite().any()
    assert not len(loss.detections(output * torch.nan)[0])


def test_loss_of_a_set_is_that_of_transformers_detr():
    from transformers import DetrConfig
    from transformers.loss.loss_for_object_detection import ForObjectDetectionLoss

    loss, output = loss_of("set")
    target = target_of(OBJECTS)
    labels = {"class_labels": target[0, :3, 4].long(), "boxes": ops.box_convert(target[0, :3, :4], "xyxy", "cxcywh")}
    expected = ForObjectDetectionLoss(output[..., 4:], [labels], CPU, output[..., :4], DetrConfig(num_labels=3))[0]
    assert float(loss.value(output, target, None, loss.count(target, None, 1))) == pytest.approx(float(expected), 1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_scores_are_those_of_pycocotools_with_crowds_and_empty_images(seed):
    loss, output = loss_of("aligned")
    torch.manual_seed(seed)
    output = output + torch.randn(12, 64, 7) * torch.tensor([0.02] * 4 + [2] * 3)
    truths = []
    for image in output:
        near = image[image[:, 4:].amax(1).argsort(descending=True)[: 2 * torch.randint(8, ()) : 2]]
        corners = ops.box_convert(near[:, :4] + 0.01 * torch.randn(len(near), 4), "cxcywh", "xyxy").clamp(0, 1)
        truths.append(torch.column_stack([corners, near[:, 4:].argmax(1), torch.rand(len(near)) < 0.2]).tolist())
    metrics = DetectionMetrics(loss)
    for start in (0, 6):
        metrics.add(output[start : start + 6], target_of(*truths[start : start + 6]))
    expected = pycocotools_scores(truths, loss.detections(output), (640, 480))
    assert 0.05 < expected[1] < expected[0] < 0.95
    assert (metrics.score("map50"), metrics.score("map")) == pytest.approx(expected, abs=1e-6)
    assert np.mean([each.map50 for each in metrics.per_class()]) == pytest.approx(expected[0])


def test_image_with_hundreds_of_objects_scores_as_in_pycocotools():
    loss, _ = loss_of("aligned")
    centres = (torch.cartesian_prod(torch.arange(20), torch.arange(20)) + 0.5) / 20
    found = torch.cat([centres, torch.tensor([0.04, 0.04, 5, -20, -20]).expand(400, -1)], 1)
    objects = torch.cat([ops.box_convert(found[:, :4], "cxcywh", "xyxy"), torch.zeros(400, 2)], 1)
    metrics = DetectionMetrics(loss)
    metrics.add(found[None], objects[None])
    every_box = torch.column_stack([objects[:, :5], torch.full((400,), 0.99)])
    expected = pycocotools_scores([objects.tolist()], [every_box.tolist()], (640, 480))
    assert (metrics.score("map50"), metrics.score("map")) == pytest.approx(expected, abs=1e-6)


def test_matching_a_few_objects_at_a_time_changes_nothing(monkeypatch):
    loss, output = loss_of("aligned")
    target = target_of([*OBJECTS, (0.15, 0.1, 0.45, 0.5, 1, 0)])
    at_once = gradient(loss, output, target)
    monkeypatch.setattr("onnxfit.losses.detection.matchings._PAIRS_AT_ONCE", 1)
    torch.testing.assert_close(gradient(loss, output, target), at_once)
