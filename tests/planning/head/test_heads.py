"""A new head gives a valid file for the data's classes, which keeps what the model knew."""

import ast
import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from pydantic import ValidationError
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeClassifier

from onnxfit.archives import is_zip
from onnxfit.errors import InvalidSpec
from onnxfit.graph import files
from tests import models
from tests.jobs import predict
from tests.models import model_of, node, random, value

QUICK = {"head": {}, "epochs": 2, "optimizer": {"learning_rate": 0.02}}
STILL = {"head": {}, "max_steps": 1, "optimizer": {"kind": "sgd", "learning_rate": 1e-20}}
ANIMALS = np.array(["ant", "bee", "cat", "dog", "eel"])


def valid(job):
    onnx.checker.check_model(job.model, full_check=True)
    return job.model


def metadata(model):
    return {entry.key: entry.value for entry in model.metadata_props}


def labelled(*row_shape, classes=5):
    return {"X": random(1, 40, *row_shape, scale=1), "target": ANIMALS[np.arange(40) % classes]}


def ending(nodes, stored, row_shape=(6,), output=("N", 3), batch="N", **options):
    model = model_of(nodes, {"X": [batch, *row_shape]}, {"Y": output}, stored, **options)
    if model.ir_version < 4:
        model.graph.input.extend(value(each.name, each.dims, each.data_type) for each in model.graph.initializer)
    helper.set_model_props(model, {"names": "{0: 'dog', 1: 'fox', 2: 'ant'}"})
    return onnx.shape_inference.infer_shapes(model), labelled(*row_shape)


DENSE, CONV = {"W": random(2, 6, 3), "b": random(3, 3)}, {"W": random(2, 3, 2, 3, 3), "b": random(3, 3)}
POOLED = [node("Conv", ["X", "W", "b"], ["map"]), node("GlobalAveragePool", ["map"], ["pooled"])]
LAST_LAYERS = {
    "gemm": ending([node("Gemm", ["X", "W", "b"], ["Y"], alpha=0.5, beta=2.0)], DENSE),
    "transposed gemm, IR 3": ending(
        [node("Gemm", ["X", "W", "b"], ["Y"], transB=1)], DENSE | {"W": random(2, 3, 6)}, opset=8, ir_version=3
    ),
    "matmul": ending([node("MatMul", ["X", "W"], ["Y"])], {"W": DENSE["W"]}),
    "bias first, sigmoid": ending(
        [node("MatMul", ["X", "W"], ["p"]), node("Add", ["b", "p"], ["s"]), node("Sigmoid", ["s"], ["Y"])], DENSE
    ),
    "tied": ending(
        [
            node("MatMul", ["X", "W"], ["narrow"]),
            node("Transpose", ["W"], ["back"]),
            node("MatMul", ["narrow", "back"], ["wide"]),
            node("MatMul", ["wide", "W"], ["Y"]),
        ],
        {"W": DENSE["W"]},
    ),
    "conv, flatten": ending([*POOLED, node("Flatten", ["pooled"], ["Y"])], CONV, (2, 5, 5)),
    "conv, reshape, fixed batch": ending(
        [*POOLED, node("Reshape", ["pooled", "to"], ["Y"])], CONV | {"to": [4, 3]}, (2, 5, 5), (4, 3), batch=4
    ),
    "conv, computed reshape": ending(
        [
            *POOLED,
            node("Shape", ["X"], ["rows"], end=1),
            node("Concat", ["rows", "three"], ["to"], axis=0),
            node("Reshape", ["pooled", "to"], ["Y"]),
        ],
        CONV | {"three": [3]},
        (2, 5, 5),
    ),
}


@pytest.mark.parametrize("name", LAST_LAYERS)
def test_known_classes_keep_their_scores_in_their_new_places(bench, name):
    model, data = LAST_LAYERS[name]
    new, rows = valid(bench.train(model, data, **STILL)), {"X": data["X"][:4]}

    assert predict(new, rows).shape == (4, 5)
    np.testing.assert_allclose(predict(new, rows)[:, [3, 0]], predict(model, rows)[:, [0, 2]], atol=1e-6)
    assert json.loads(metadata(new)["onnxfit.classes"]) == {"Y": ANIMALS.tolist()}
    assert ast.literal_eval(metadata(new)["names"]) == dict(enumerate(ANIMALS))
    assert ("W" in models.initializers(new)) == (name == "tied")


@pytest.mark.parametrize(
    ("old", "last", "dtype"),
    [(3, "Softmax", np.float16), (7, "LogSoftmax", np.float64), (1, "Sigmoid", np.float32), (1, None, np.float32)],
)
def test_a_new_head_learns_and_has_no_score_before(bench, old, last, dtype):
    data = models.classification(classes=4)
    job = bench.train(models.mlp((10, 16, old), last, dtype), data, **QUICK | {"epochs": 10})

    scores = predict(valid(job), {"X": data["X"].astype(dtype)})
    assert (scores.argmax(1) == data["target"]).mean() == pytest.approx(job.result.after.accuracy)
    assert (job.result.before, job.result.improved, job.result.after.accuracy > 0.8) == (None, True, True)
    assert "classes_guessed" not in job.warnings


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("estimator", [LogisticRegression(), MLPClassifier((8,), max_iter=20, random_state=0)])
@pytest.mark.parametrize(
    ("old", "new", "options"),
    [
        ([0, 1], ["a", "b", "c"], {}),
        (["a", "b", "c"], [3, 7], {}),
        (["a", "b"], ["b", "a"], {"zipmap": False, "output_class_labels": True}),
    ],
)
def test_scikit_learn_gives_the_new_labels(bench, estimator, old, new, options):
    x = random(1, 60, 4, scale=1)
    estimator.fit(x, np.array(old)[x[:, : len(old)].argmax(1)])
    data = {"X": x, "target": np.array(new)[x[:, : len(new)].argmax(1)]}
    job = bench.train(to_onnx(estimator, x[:1], options=options), data, classes=new, **STILL)

    labels, chances, *listed = onnxruntime.InferenceSession(valid(job).SerializeToString()).run(None, {"X": x})
    if options:
        np.testing.assert_allclose(chances[:, ::-1], estimator.predict_proba(x), atol=1e-5)
        assert listed[0].tolist() == new
    else:
        chances = np.array([[row[label] for label in new] for row in chances])
    assert labels.tolist() == [new[place] for place in chances.argmax(1)]
    np.testing.assert_allclose(chances.sum(1), 1, atol=1e-5)


def test_a_classifier_with_no_last_layer_is_not_taken_for_an_encoder(bench):
    data = labelled(6)
    model = to_onnx(DecisionTreeClassifier().fit(*data.values()), data["X"][:1], options={"zipmap": False})
    with pytest.raises(InvalidSpec, match="cannot be replaced"):
        bench.check(model, data, head={})


def encoder(opset=17, dtype=np.float32):
    inputs = [value(name, ["N", "T"], TensorProto.INT64) for name in ("input_ids", "attention_mask")]
    nodes = [node("Gather", ["table", "input_ids"], ["vectors"]), node("Tanh", ["vectors"], ["hidden"])]
    outputs = [value("hidden", ["N", "T", 8], helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))]
    ids = np.random.default_rng(0).integers(0, 20, (40, 6))
    mask = (np.arange(6) <= np.arange(40)[:, None] % 6).astype(np.int64)
    data = {"input_ids": ids, "attention_mask": mask, "target": ids[:, 0] % 3}
    return model_of(nodes, inputs, outputs, {"table": random(1, 20, 8, dtype=dtype)}, opset), data


@pytest.mark.parametrize(
    ("head", "opset", "dtype"),
    [({}, 9, np.float32), ({}, 18, np.float16), ({}, 13, np.float64), ({"pooling": "first"}, 17, np.float32)],
)
def test_an_encoder_gets_a_pooled_head_as_a_further_output(bench, head, opset, dtype):
    model, data = encoder(opset, dtype)
    new = valid(bench.train(model, data, **QUICK | {"head": head}))

    hidden, mask, stored = predict(new, data, "hidden"), data["attention_mask"][..., None], models.initializers(new)
    pooled = hidden[:, 0] if head else (hidden * mask).sum(1) / mask.sum(1)
    wanted = pooled @ stored["head.weight"] + stored["head.bias"]
    np.testing.assert_allclose(predict(new, data, "logits"), wanted, atol=1e-3 if dtype == np.float16 else 1e-6)


def test_a_label_for_each_token_needs_no_pooling(bench):
    model, data = encoder()
    job = bench.train(model, data | {"target": np.where(data["attention_mask"], data["input_ids"] % 3, -100)}, **QUICK)
    assert predict(valid(job), data, "logits").shape == (40, 6, 3)


@pytest.mark.parametrize(("order", "pooling"), [([0, 1, 2, 3], "global_average"), ([0, 2, 3, 1], "mean")])
def test_a_feature_map_is_averaged_over_its_pixels(bench, order, pooling):
    nodes = [POOLED[0], node("Relu", ["map"], ["active"]), node("Transpose", ["active"], ["Y"], perm=order)]
    model, data = model_of(nodes, {"X": ["N", 2, 5, 5]}, {"Y": ["N", 3, 3, 3]}, CONV, 18), labelled(2, 5, 5)
    job = bench.train(model, data, **QUICK)

    stored, maps = models.initializers(valid(job)), predict(job.model, data).transpose(np.argsort(order))
    wanted = maps.mean((2, 3)) @ stored["head.weight"] + stored["head.bias"]
    np.testing.assert_allclose(predict(job.model, data, "logits"), wanted, atol=1e-6)
    assert job.spec.head.pooling == pooling


def test_a_target_with_several_classes_in_a_row_gets_a_score_for_each(bench):
    data = {"X": (x := random(1, 40, 10)), "target": x[:, :4] > 0}
    job = bench.train(models.mlp((10, 8, 3)), data, **QUICK)
    assert (job.spec.losses[0].kind, predict(valid(job), data).shape) == ("binary_cross_entropy", (40, 4))


def test_a_last_layer_inside_a_function_is_replaced(bench):
    model, data = ending([node("Dense", ["X", "W"], ["Y"], domain="local")], {"W": DENSE["W"]}, domains={"local": 1})
    body = [node("MatMul", ["x", "w"], ["y"])]
    model.functions.append(helper.make_function("local", "Dense", ["x", "w"], ["y"], body, model.opset_import[:1]))
    assert predict(valid(bench.train(model, data, **QUICK)), data).shape == (40, 5)


def test_a_model_too_large_for_one_file_gets_a_head(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(files, "LARGEST_PROTO", 1000)
    onnx.save(models.mlp((10, 600, 30)), path := tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    job = bench.train(path, models.classification(), **QUICK)
    assert is_zip(job.path)
    assert bench.inspect(job.path).description.outputs[0].shape == ["N", 3]


@pytest.mark.parametrize(
    ("spec", "trained"),
    [
        ({"freeze": ["*"]}, {"head.weight", "head.bias"}),
        ({"train": ["b0"]}, {"b0", "head.weight", "head.bias"}),
        ({"freeze": ["head*"]}, {"W0", "b0"}),
        ({"lora": {"match": ["*"], "rank": 2}}, {"W0", "head.weight", "head.bias"}),
    ],
)
def test_the_head_trains_unless_freeze_names_it(bench, spec, trained):
    job = bench.train(models.mlp((10, 8, 2)), models.classification(), **QUICK | spec)
    assert set(job.result.trained_weights) == trained


@pytest.mark.parametrize("make", [encoder, lambda: LAST_LAYERS["gemm"]])
def test_posting_the_spec_again_or_resuming_repeats_the_run(bench, make):
    model, data = make()
    validation = {"dataset_id": bench.dataset_id({name: each[:2] for name, each in data.items()})}
    first = bench.train(model, data, validation=validation, **QUICK)
    spec = first.spec.model_dump(mode="json")
    half = bench.job_id(bench.train(model, data, **spec | {"epochs": 1}))

    for again in (bench.train(model, data, **spec), bench.train(model, data, **spec | {"resume_from": half})):
        assert again.path.read_bytes() == first.path.read_bytes()


def test_a_job_cannot_resume_with_its_classes_in_another_order(bench):
    model, data = LAST_LAYERS["gemm"]
    earlier = bench.job_id(bench.train(model, data, **QUICK))
    with pytest.raises(InvalidSpec, match="resume_from"):
        bench.check(model, data, head={"classes": ANIMALS[::-1].tolist()}, resume_from=earlier)


def rectified(size):
    nodes = [node("Conv", ["X", "W"], ["map"]), node("Relu", ["map"], ["on"]), node("GlobalMaxPool", ["on"], ["Y"])]
    return model_of(nodes, {"X": ["N", 2, 5, 5]}, {"Y": ["N", 3, 1, 1]}, {"W": random(1, 3, 2, size, size)}), labelled(
        2, 5, 5
    )


def test_pooled_features_are_not_mistaken_for_scores(bench):
    assert bench.check(*rectified(3), head={}).spec.head.kind == "add"


def test_a_segmenter_gets_scores_for_each_pixel(bench):
    nodes = [POOLED[0], node("Resize", ["map", "", "", "sizes"], ["Y"], mode="linear")]
    model, data = ending(nodes, CONV | {"sizes": [1, 3, 5, 5]}, (2, 5, 5), (1, 3, 5, 5), batch=1)
    job = bench.train(model, data | {"target": (data["X"][:, 0] > 0).astype(int)}, **QUICK)
    assert predict(valid(job), {"X": data["X"][:1]}).shape == (1, 2, 5, 5)


def two_outputs(last):
    nodes = [node("MatMul", ["X", "W"], ["Y"]), last]
    return model_of(nodes, {"X": ["N", 6]}, {"Y": ["N", 3], "Z": ["N", 3]}, DENSE | {"V": random(4, 6, 3)})


@pytest.mark.parametrize(
    ("model", "data", "spec", "message"),
    [
        (models.mlp((6, 3)), labelled(6, classes=1), {}, "at least two classes"),
        (models.mlp(), models.regression(), {}, "class label"),
        (models.mlp((6, 3)), labelled(6), {"head": {"classes": 4}}, "the target has 5"),
        (models.mlp((6, 3)), labelled(6), {"head": {"classes": ["ant", "bee"]}}, "'cat'"),
        (models.mlp((6, 3)), labelled(6), {"require": [{"metric": "accuracy"}]}, "at_least"),
        (two_outputs(node("MatMul", ["X", "V"], ["Z"])), labelled(6), {}, "head.output"),
        (two_outputs(node("Mul", ["Y", "b"], ["Z"], "scaling")), labelled(6), {}, "'scaling'"),
        (*rectified(1), {}, "head.kind"),
        (*encoder(), {"head": {"kind": "replace"}}, "can be replaced"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(bench, model, data, spec, message):
    with pytest.raises((InvalidSpec, ValidationError), match=message):
        bench.check(model, data, **{"head": {}} | spec)
