"""A new head gives a detector other classes, and leaves a file that its callers can still run."""

import ast
import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.numpy_helper import to_array

from onnxfit.errors import InvalidSpec
from onnxfit.planning.planner import make_plan
from tests.detectors import networks
from tests.detectors.networks import FAMILIES
from tests.detectors.scenes import COLOURS, PIXELS, as_yolo, run, scenes, settings

SCENES = scenes(4, ["red"])
OLD = ["cat", "red", "dog"]


def with_head(bench, network, old, new, **export):
    """The exported file, and the one that training starts from."""
    model = network.exported(names=repr(dict(enumerate(old))), **export)
    spec = bench.check(model, as_yolo(new, train=SCENES), **settings(network, head={}, validation=None)).spec
    plan = make_plan(spec, bench.files, bench.scratch())
    return model, onnx.load(plan.source.write_back({}, {}, bench.scratch()))


def metadata(model):
    return {entry.key: entry.value for entry in model.metadata_props}


def as_built_for(network, old, new):
    """The same network as its author would build it for the new classes, each new one the mean of the old."""
    twin, weights = type(network)(len(new)), network.state_dict()
    for name, wanted in twin.state_dict().items():
        if name.startswith(("of_scores", "last")):
            anchors = (len(wanted) - len(weights[name])) // (len(new) - len(old))
            by_anchor = weights[name].reshape(anchors, -1, *wanted.shape[1:]).numpy()
            start = 0 if isinstance(network, networks.Queries) else by_anchor.shape[1] - len(old)
            before, classes, after = np.split(by_anchor, [start, start + len(old)], axis=1)
            rows = [classes[:, old.index(each)] if each in old else classes.mean(axis=1) for each in new]
            joined = np.concatenate([before, np.stack(rows, axis=1), after], axis=1)
            weights[name] = wanted.new_tensor(joined).reshape(wanted.shape)
    twin.load_state_dict(weights)
    return twin


@pytest.mark.parametrize(
    ("old", "new", "export"),
    [(OLD, ["green", "red"], {}), (["red"], list(COLOURS), {"opset": 11}), (OLD, ["red"], {})],
    ids=["fewer", "more", "one"],
)
@pytest.mark.parametrize("family", [each for each in FAMILIES if each is not networks.SsdWithAnNmsForEachClass])
def test_file_gives_what_an_export_for_the_new_classes_would(bench, monkeypatch, family, old, new, export):
    monkeypatch.setattr("onnxfit.planning.head.detector._SPREAD", 0)  # the twin cannot repeat the random draws
    network = family(len(old))
    _, edited = with_head(bench, network, old, new, **export)
    expected = as_built_for(network, old, new).exported(**export)
    onnx.checker.check_model(edited, full_check=True)
    for ours, theirs in zip(run(edited, SCENES[0]), run(expected, SCENES[0]), strict=True):
        for found, wanted in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert list(ast.literal_eval(metadata(edited)["names"]).values()) == new
    (recorded,) = json.loads(metadata(edited)["onnxfit.classes"]).values()
    assert [name for name in recorded if name != "background"] == new
    assert len(recorded) == len(new) + network.background


@pytest.mark.parametrize("family", [networks.Points, networks.Anchored, networks.Ssd])
def test_free_batch_stays_free_and_declared_shapes_follow(bench, family):
    network = family()
    _, edited = with_head(bench, network, OLD, ["green", "red"], rows=None)
    session = onnxruntime.InferenceSession(edited.SerializeToString())
    outputs = session.run(None, {"images": np.zeros((5, 3, networks.HEIGHT, networks.WIDTH), np.float32)})
    for declared, output in zip(session.get_outputs(), outputs, strict=True):
        assert len(output) == 5
        assert all(isinstance(a, str) or a == b for a, b in zip(declared.shape, output.shape, strict=True))


def test_new_classes_start_apart_around_the_mean_of_the_old_and_a_known_one_as_it_was(bench):
    network = networks.Distances()
    _, edited = with_head(bench, network, OLD, ["green", "red", "blue"])
    old = network.of_scores.weight.detach().numpy()
    green, red, blue = next(to_array(each) for each in edited.graph.initializer if each.name == "head.weight")

    np.testing.assert_array_equal(red, old[OLD.index("red")])
    np.testing.assert_allclose((green + blue) / 2, old.mean(axis=0), atol=1e-6)
    assert (green - blue).std() > 2 * old.std()


def test_feature_maps_go_on_sharing_their_layer(bench):
    _, edited = with_head(bench, networks.Distances(), OLD, ["green", "red"])
    layers = [node.input[1:] for node in edited.graph.node if node.op_type == "Conv" and "of_scores" in node.name]
    assert layers == [["head.weight", "head.bias"]] * 2


def test_nms_with_a_branch_for_each_class_keeps_its_number_and_never_gives_the_spare_ones(bench):
    _, edited = with_head(bench, networks.SsdWithAnNmsForEachClass(), OLD, ["green", "red"])
    assert json.loads(metadata(edited)["onnxfit.classes"]) == {"scores": ["background", "green", "red", "unused 1"]}
    assert {label for _, _, labels in run(edited, SCENES[0]) for label in labels} == {1, 2}


def test_such_an_nms_cannot_get_more_classes(bench):
    with pytest.raises(InvalidSpec, match="cannot get more classes") as refusal:
        with_head(bench, networks.SsdWithAnNmsForEachClass(), OLD, list(COLOURS))
    assert refusal.value.code == "head_unsupported"


def test_listed_classes_may_keep_old_ones_that_the_data_lacks(bench):
    model = networks.Points().exported(names=repr(dict(enumerate(OLD))))
    checked = bench.check(model, as_yolo(train=scenes(6)), preprocess=PIXELS, head={"classes": [*OLD, "green", "blue"]})
    assert checked.spec.classes == [*OLD, "green", "blue"]
    assert "'cat', 'dog'" in next(each.detail for each in checked.warnings if each.code == "classes_absent")


def test_zeros_that_fill_a_batch_up_follow_the_classes(bench):
    _, edited = with_head(bench, networks.PointsInAFilledBatch(), OLD, list(COLOURS), rows=None)
    assert {output.shape for (output,) in run(edited, SCENES[0])} == {(1, 8, 120)}


def test_new_class_does_not_start_from_scores_that_are_switched_off(bench):
    _, first = with_head(bench, networks.SsdWithAnNmsForEachClass(), OLD, ["red"])
    spec = bench.check(first, as_yolo(["red", "green"], train=SCENES), preprocess=PIXELS, head={}).spec
    plan = make_plan(spec, bench.files, bench.scratch())
    bias = plan.model.program.stored[plan.model.program.origin(_bias_of_scores(plan.model.proto))].read()
    assert bias[2] == bias[1] > -1


def _bias_of_scores(model):
    return next(node.input[2] for node in model.graph.node if node.op_type == "Conv" and "of_scores" in node.name)


@pytest.mark.parametrize("head", [None, {}])
def test_background_that_the_data_only_lists_is_no_class(bench, head):
    data = as_yolo(["_background_", "red", "green", "blue"], train=SCENES)
    spec = bench.check(networks.Ssd().exported(), data, preprocess=PIXELS, head=head).spec
    assert spec.classes == ["background", "red", "green", "blue"]
