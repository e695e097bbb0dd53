"""Whole jobs on detectors, judged by what the returned file finds in onnxruntime on images that it never saw."""

import json

import numpy as np
import onnx
import pytest
import torch
from torchvision import ops

from onnxfit.export.refusal import NotExportable
from onnxfit.schemas.tasks import ExportGraph
from tests.detectors import networks
from tests.detectors.networks import HEIGHT, WIDTH
from tests.detectors.scenes import PIXELS, THREE, as_input, as_yolo, pycocotools_scores, run, scenes, settings
from tests.jobs import Bench

TRAIN, HELD = scenes(128), scenes(32, seed=1)
NO_FLIP = PIXELS["image"] | {"flip": None}
QUICK = {"optimizer": {"learning_rate": 0.003}, "schedule": {"kind": "cosine"}, "epochs": 16}


def with_weights(network, model):
    """The torch network with a file's weights, where the two have the same."""
    stored = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in model.graph.initializer}
    network.load_state_dict(stored)
    return network


def scores_of(corners, probabilities, held=HELD, overlap=0.7):
    """pycocotools' scores for each image's candidates, after NMS."""
    found = []
    for boxes, scores in zip(corners, probabilities, strict=True):
        chosen, labels = torch.nonzero(scores > 0.001, as_tuple=True)
        kept = ops.batched_nms(boxes[chosen], scores[chosen, labels], labels, overlap)
        found.append(torch.column_stack([boxes[chosen].clamp(0, 1), labels, scores[chosen, labels]])[kept].tolist())
    in_fractions = 1 / np.array([WIDTH, HEIGHT] * 2)
    truths = [[[*(box * in_fractions), THREE.index(name), 0] for name, *box in own] for own in held[1]]
    return pycocotools_scores(truths, found, (WIDTH, HEIGHT))


def scores_of_points(model, held=HELD):
    rows = torch.from_numpy(np.concatenate([output for (output,) in run(model, held[0])])).transpose(1, 2)
    corners = ops.box_convert(rows[..., :4], "cxcywh", "xyxy") / torch.tensor([WIDTH, HEIGHT] * 2)
    return scores_of(corners, rows[..., 4:7], held)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    bench = Bench(*(tmp_path_factory.mktemp(name) for name in ("bench", "cache")))
    model = networks.Points(5).exported(rows=None, names=repr(dict(enumerate("abcde"))))
    return model, bench.train(model, as_yolo(train=TRAIN, val=HELD), preprocess=PIXELS, head={}, **QUICK)


def test_reported_scores_are_pycocotools_on_the_returned_file(trained):
    _, job = trained
    loose, strict = scores_of_points(job.model)
    assert loose > 0.8
    assert job.result.measured_on == "validation"
    assert (job.result.after["map50"], job.result.after["map"]) == pytest.approx((loose, strict), abs=0.001)
    assert [each.name for each in job.result.per_class] == THREE
    assert [each.rows for each in job.result.per_class] == [
        sum(name == wanted for own in HELD[1] for name, *_ in own) for wanted in THREE
    ]
    assert job.spec.batch_size == 8
    assert len(job.curves["validation/map50"]) == 16


def test_decoding_keeps_its_bytes(trained):
    model, job = trained

    def float_constants(proto):
        tensors = [node.attribute[0].t for node in proto.graph.node if node.op_type == "Constant"]
        return [each.raw_data for each in tensors if each.data_type == onnx.TensorProto.FLOAT]

    assert len(float_constants(model)) >= 4  # the bins, the points twice, and the strides
    assert float_constants(job.model) == float_constants(model)


@pytest.mark.parametrize(
    ("family", "overlap"), [(networks.Anchored, 0.7), (networks.SsdRaw, 0.5), (networks.Yolox, 0.7)]
)
def test_each_way_of_matching_learns(bench, family, overlap):
    network = family()
    job = bench.train(network.exported(), as_yolo(train=TRAIN, val=HELD), **settings(network, **QUICK))
    with torch.no_grad():
        corners, probabilities = with_weights(network, job.model).found(as_input(HELD[0]))
    loose, _ = scores_of(corners, probabilities[..., -3:], overlap=overlap)
    assert loose > 0.7
    assert job.result.after["map50"] == pytest.approx(loose, abs=0.001)
    assert job.result.before["map50"] < 0.1


def test_retrained_file_needs_no_settings_the_next_time(bench):
    network, data = networks.SsdRaw(), as_yolo(train=scenes(8), val=scenes(4, seed=1))
    first = bench.train(network.exported(), data, **settings(network, **QUICK | {"epochs": 1}))
    assert bench.check(first.model, data).spec.losses == first.spec.losses
    assert json.loads({each.key: each.value for each in first.model.metadata_props}["onnxfit.detector"])["decoding"]


def test_job_with_no_settings_learns_a_drift(bench, trained):
    def dimmed(count, seed):
        images, objects = scenes(count, seed=seed)
        return images // 2 + 20, objects

    model, unseen = trained[1].model, dimmed(48, seed=4)
    job = bench.train(model, as_yolo(train=dimmed(48, seed=2), val=dimmed(24, seed=3)), epochs=8)
    assert job.result.improved
    assert job.spec.preprocess["image"].random_scale == [0.8, 1.25]
    assert scores_of_points(job.model, unseen)[1] > scores_of_points(model, unseen)[1] + 0.1


def test_class_that_has_no_boxes_in_the_data_is_kept_unless_it_is_to_be_forgotten(bench, trained):
    images, objects = scenes(48, seed=2)
    data = as_yolo(train=(images, [[each for each in own if each[0] != "blue"] for own in objects]))
    model, blue = trained[1].model, scenes(32, ["blue"], seed=5)
    spec = {"optimizer": {"learning_rate": 0.002}, "schedule": {"kind": "cosine"}, "epochs": 10}
    kept, forgotten = (bench.train(model, data, absent_classes=each, **spec) for each in ("keep", "forget"))
    before = scores_of_points(model, blue)[0]
    assert "'blue'" in kept.warnings["classes_absent"]
    assert scores_of_points(kept.model, blue)[0] > before - 0.1
    assert scores_of_points(forgotten.model, blue)[0] < before - 0.2


@pytest.mark.parametrize(
    ("given", "shift"),
    [({}, 0.1), ({"optimizer": {"learning_rate": 0.01}}, None), ({"preprocess": {"image": NO_FLIP}}, None)],
)
def test_only_a_job_that_leaves_all_to_us_is_augmented_and_its_spec_repeats_that(bench, given, shift):
    model, data = networks.Ssd().exported(), as_yolo(train=scenes(40))
    spec = bench.check(model, data, **{"preprocess": PIXELS} | given).spec
    assert (spec.preprocess["image"].random_shift or None) == shift
    assert spec.epochs == (10 if "optimizer" in given else 150)  # 600 steps, on the 32 images that train
    assert "optimizer" in given or spec.validation.every_epochs == 15
    posted = spec.model_dump(mode="json", exclude={"model_id", "dataset_id"})
    again = bench.check(model, data, **posted).spec
    assert (again.preprocess, again.validation) == (spec.preprocess, spec.validation)


@pytest.mark.parametrize(
    ("given", "norm"),
    [
        ({}, 0.1),
        ({"clip_norm": 5}, 5),
        ({"clip_norm": None}, None),
        ({"optimizer": {"kind": "sgd"}}, None),
        ({"optimizer": {"learning_rate": 0.01}}, None),
    ],
)
def test_gradients_are_clipped_where_the_rate_is_ours_and_their_scale_does_not_matter(bench, given, norm):
    job = bench.train(networks.Ssd().exported(), as_yolo(train=scenes(16)), preprocess=PIXELS, epochs=1, **given)
    assert job.spec.clip_norm == norm


def test_interrupted_job_with_augmentation_ends_with_the_same_bytes(bench):
    model, data = networks.Ssd().exported(), as_yolo(train=scenes(24), val=scenes(4, seed=1))
    pixels = {"image": PIXELS["image"] | {"flip": "both", "random_scale": [0.7, 1.3], "brightness": 0.2}}
    spec = QUICK | {"preprocess": pixels, "epochs": 3, "head": {}}
    stopped = bench.train(model, data, stop_at=4, **spec)
    assert stopped.result is None
    stopped.stop_at = None
    assert bench.attempt(stopped).path.read_bytes() == bench.train(model, data, **spec).path.read_bytes()


def test_accumulation_gives_the_steps_of_the_larger_batch(bench):
    model, data = networks.Points().exported(rows=None), as_yolo(train=scenes(16))
    spec = {"preprocess": PIXELS, "optimizer": {"kind": "sgd", "learning_rate": 0.01}, "epochs": 2}
    whole = bench.train(model, data, batch_size=8, **spec)
    in_parts = bench.train(model, data, batch_size=2, accumulation=4, **spec)
    np.testing.assert_allclose(in_parts.step_curves["train/loss"], whole.step_curves["train/loss"], rtol=1e-4)


def test_asking_to_compile_says_why_the_step_stays_eager(bench):
    job = bench.train(networks.Ssd().exported(), as_yolo(train=scenes(4)), preprocess=PIXELS, compile="on", **QUICK)
    assert "matches boxes anew" in job.warnings["not_compiled"]


@pytest.mark.slow
@pytest.mark.usefixtures("forking")
def test_replicas_take_the_steps_of_one_process(bench):
    model, data = networks.Points().exported(rows=None), as_yolo(train=scenes(13), val=scenes(5, seed=1))
    spec = {"preprocess": PIXELS, "optimizer": {"kind": "sgd", "learning_rate": 0.01}, "epochs": 2, "head": {}}
    alone, together = (bench.train(model, data, replicas=count, **spec) for count in (1, 2))
    np.testing.assert_allclose(together.step_curves["train/loss"], alone.step_curves["train/loss"], rtol=1e-4)
    assert together.result.after["map50"] == pytest.approx(alone.result.after["map50"], abs=0.001)


@pytest.mark.parametrize("graph", ["loss.onnx", "gradient.onnx", "step.txt"])
def test_graphs_of_the_loss_are_refused_with_the_cause(bench, graph):
    spec = bench.check(networks.Ssd().exported(), as_yolo(train=scenes(4)), preprocess=PIXELS, **QUICK).spec
    with pytest.raises(NotExportable, match="matches boxes anew"):
        ExportGraph(graph, spec, bench.files, 1, bench.cache_dir, 2**30, bench.scratch()).run()
