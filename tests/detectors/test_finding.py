"""A detector's boxes and scores are found in its graph, and read as its callers read them."""

import json

import numpy as np
import pytest
import torch

from onnxfit.errors import InvalidSpec
from onnxfit.losses.detection.candidates import CandidateReader
from onnxfit.planning.planner import make_plan
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.runtime.values import CPU
from onnxfit.training.evaluation.scoring import by_reference
from tests.detectors import networks
from tests.detectors.networks import FAMILIES, SIZES
from tests.detectors.scenes import COLOURS, PIXELS, as_input, as_yolo, scenes, settings

SCENES = scenes(4, ["red"])


def check(bench, network, model=None, **spec):
    data = as_yolo(list(COLOURS)[: network.classes], train=SCENES)
    return bench.check(model or network.exported(), data, **settings(network, validation=None) | spec).spec


def read(bench, spec):
    """The corners and the probabilities that a job's loss sees."""
    plan = make_plan(spec, bench.files, bench.scratch())
    examples, (term,) = plan.train, plan.train.terms
    batch = examples.batch(examples.take(np.arange(4)))
    output = by_reference(reference_runner_for(plan.model, plan.readings), examples)(batch.inputs, 4)
    images = list(
        CandidateReader(term.detector, CPU, ()).each_image(output[term.reading.name].reshape(-1, *term.row_shape)[:4])
    )
    return torch.stack([each.corners for each in images]), torch.stack([each.probabilities for each in images])


def assert_read_as_by_its_callers(bench, network, model):
    corners, probabilities = read(bench, check(bench, network, model))
    true_corners, true_probabilities = network.found(as_input(SCENES[0]))
    if isinstance(network, networks.SsdWithAnNmsForEachClass):
        assert true_corners.min() < 0  # they are read from before the clipping, which would stop their gradient
    torch.testing.assert_close(corners, true_corners, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(probabilities, true_probabilities, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_boxes_and_scores_are_read_as_the_models_callers_read_them(bench, family):
    network = family()
    assert_read_as_by_its_callers(bench, network, network.exported())


@pytest.mark.parametrize("family", FAMILIES)
def test_so_they_are_with_a_single_class_in_an_old_opset(bench, family):
    network = family(classes=1)
    assert_read_as_by_its_callers(bench, network, network.exported(opset=11))


@pytest.mark.parametrize("rows", [None, 3])
@pytest.mark.parametrize("family", [networks.Points, networks.Anchored, networks.SsdRaw, networks.Queries])
def test_so_they_are_in_a_free_or_a_fixed_batch(bench, family, rows):
    network = family()
    assert_read_as_by_its_callers(bench, network, network.exported(rows))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (networks.Points, ("cxcywh", "pixels", "none", False, "aligned")),
        (networks.Anchored, ("cxcywh", "pixels", "none", True, "aligned")),
        (networks.Ssd, ("xyxy", "fractions", "first", False, "overlap")),
        (networks.SsdWithNms, ("yxyx", "pixels", "first", False, "overlap")),
        (networks.Queries, ("cxcywh", "fractions", "last", False, "one_to_one")),
    ],
)
def test_spec_shows_what_was_found_and_can_be_posted_again(bench, family, layout):
    network = family()
    spec = check(bench, network)
    (loss,) = spec.losses
    assert tuple(loss.layout.model_dump(exclude_none=True).values()) == layout
    assert ("background" in loss.classes) == network.background
    assert spec.metrics == ["map50", "map"]
    posted = spec.model_dump(mode="json", exclude={"model_id", "dataset_id"})
    assert check(bench, network, **posted).losses == spec.losses


@pytest.mark.parametrize("family", [family for family in FAMILIES if family.layout])
def test_file_that_leaves_the_decoding_to_its_callers_is_told_what_to_give(bench, family):
    with pytest.raises(InvalidSpec, match='"decoding"') as refusal:
        check(bench, family(), losses=[{}])
    assert refusal.value.code == "decoding_needed"


def test_anchors_can_be_listed_one_by_one(bench):
    network = networks.SsdRaw()
    network.layout = {"decoding": "ssd", "anchors": network.anchors.tolist()}
    assert_read_as_by_its_callers(bench, network, network.exported())


@pytest.mark.parametrize(
    ("family", "loss", "words"),
    [
        (networks.SsdRaw, {"layout": {"decoding": "ssd", "anchor_sizes": SIZES[:1]}}, "has 2 feature maps"),
        (networks.SsdRaw, {"layout": {"decoding": "ssd", "anchor_sizes": [[8], [16]]}}, "cells have 2 anchors"),
        (networks.SsdRaw, {"layout": {"decoding": "ssd", "anchors": [[0.5, 0.5, 1, 1]]}}, "has 240 candidates"),
        (networks.Ssd, {"layout": {"decoding": "yolox"}}, "shows no offsets"),
        (networks.Ssd, {"layout": {"background": "none"}}, "come from a softmax"),
        (networks.Ssd, {"boxes": "corners"}, "no float tensor 'corners'"),
        (networks.Ssd, {"output": "boxes"}, "scores end in 'scores'"),
        (networks.Ssd, {"kind": "mse"}, "holds boxes"),
        (networks.Ssd, {"label_smoothing": 0.1}, "takes no `label_smoothing`"),
        (networks.Ssd, {"classes": ["red", "green"]}, "has 3 classes of objects"),
    ],
)
def test_loss_that_does_not_fit_the_model_is_refused_with_the_cause(bench, family, loss, words):
    with pytest.raises(InvalidSpec, match=words):
        check(bench, family(), losses=[loss])


def test_classifier_is_told_that_it_is_no_detector(bench):
    network = networks.Detector()
    network.last = network.layers(8)
    network.forward = lambda images: network.maps(images, network.last)[1].mean(dim=(2, 3))
    with pytest.raises(InvalidSpec, match="no boxes with scores") as refusal:
        check(bench, network)
    assert refusal.value.code == "not_a_detector"


def test_data_is_matched_to_the_models_classes_by_name(bench):
    network = networks.Points()
    model = network.exported(names="{0: 'blue', 1: 'R_ed', 2: 'cat'}")
    spec = check(bench, network, model)  # the data lists green too, but shows none
    assert spec.losses[0].classes == ["blue", "R_ed", "cat"]
    examples = make_plan(spec, bench.files, bench.scratch()).train
    assert set(next(examples.targets(examples.terms[0]))[..., 4].flat) == {-1, 1}


def test_objects_of_a_class_that_the_model_lacks_point_to_a_new_head(bench):
    model = networks.Points().exported(names="{0: 'dog', 1: 'cow', 2: 'cat'}")
    with pytest.raises(InvalidSpec, match=r"'red', which the model lacks.*\"head\": \{\}"):
        bench.check(model, as_yolo(train=SCENES), preprocess=PIXELS)


@pytest.mark.parametrize("size", [(64, 96), (56, 84), (48, 96)])
def test_pixels_are_those_of_the_image_that_the_graph_itself_resizes(bench, size):
    network = networks.Resizing(size)
    assert_read_as_by_its_callers(bench, network, network.exported())


def test_four_sigmoids_are_not_taken_for_a_sets_boxes_where_no_name_tells(bench):
    class Unnamed(networks.QueriesWithSigmoids):
        outputs = ("first", "second")

        def forward(self, images):
            logits, boxes = super().forward(images)
            return boxes, logits.sigmoid()

    (loss,) = check(bench, Unnamed()).losses
    assert (loss.boxes, loss.scores) == ("first", "second")


@pytest.mark.parametrize("head", [None, {}])
def test_two_stage_detector_is_refused(bench, head):
    with pytest.raises(InvalidSpec, match="two-stage"):
        check(bench, networks.TwoStages(), head=head)


def test_layout_that_is_given_in_part_keeps_the_rest_of_the_recorded_one(bench):
    network = networks.SsdRaw()
    model = network.exported(**{"onnxfit.detector": json.dumps(network.layout)})
    (loss,) = check(bench, network, model, losses=[{"layout": {"matching": "aligned"}}]).losses
    assert (loss.layout.decoding, loss.layout.matching) == ("ssd", "aligned")
