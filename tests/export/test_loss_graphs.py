import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from onnxfit.export.refusal import NotExportable
from onnxfit.runtime.quantised import compact
from tests import models, segmenters
from tests.export.running import assert_close, runner
from tests.jobs import predict
from tests.losses.test_dice import usual_loss
from tests.models import node, random
from tests.quantised import quantised, rows_for
from tests.training import plain_torch

SGD = {"kind": "sgd", "learning_rate": 0.05}
X = random(1, 40, 10, scale=1)
VALUES, LABELS = random(2, 40, 3, scale=2), np.arange(40) % 3


def focal(output, labels):
    losses = F.cross_entropy(output, labels, reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()


LOSSES = {
    "mae": ({"kind": "mae"}, VALUES, F.l1_loss),
    "huber": ({"kind": "huber", "delta": 0.7}, VALUES, lambda out, to: F.huber_loss(out, to, delta=0.7)),
    "focal": ({"kind": "focal"}, LABELS, focal),
    "cosine": ({"kind": "cosine"}, VALUES, lambda out, to: (1 - F.cosine_similarity(out, to)).mean()),
    "binary": (
        {"kind": "binary_cross_entropy"},
        VALUES > 0,
        lambda o, to: F.binary_cross_entropy_with_logits(o, to * 1.0),
    ),
    "labels": (
        {"kind": "cross_entropy", "label_smoothing": 0.1, "class_weights": [1, 2, 0.5]},
        LABELS,
        lambda out, to: F.cross_entropy(out, to, torch.tensor([1, 2, 0.5]), label_smoothing=0.1),
    ),
    "soft labels": ({"kind": "cross_entropy"}, torch.tensor(VALUES).softmax(1).numpy(), F.cross_entropy),
    "named classes": (
        {"kind": "cross_entropy", "classes": [30, 10, 20]},
        np.array([30, 10, 20])[LABELS],
        lambda out, to: F.cross_entropy(out, to // 10 % 3),
    ),
}


def assert_gradients(content, model, data, loss):
    """`loss` takes the weights and the batch, as tensors."""
    run = runner(content)
    for rows in (1, 2, 7, 12):
        batch = {name: column[20 : 20 + rows] for name, column in data.items()}
        stored = {name: each for name, each in models.initializers(model).items() if each.dtype.kind == "f"}
        weights = {name: torch.tensor(each, requires_grad=True) for name, each in stored.items()}
        tensors = {name: torch.tensor(each, requires_grad=name == "X") for name, each in batch.items()}
        value = loss(weights, tensors)
        value.backward()
        gradients = {f"{name}_grad": each.grad for name, each in (weights | {"X": tensors["X"]}).items()}
        assert_close(run(batch), {"loss": value} | gradients)


@pytest.mark.parametrize(("loss", "target", "plain"), LOSSES.values(), ids=LOSSES)
@pytest.mark.slow
def test_the_gradients_of_every_loss_are_torchs_at_any_batch_size(bench, export, loss, target, plain):
    model, data = models.mlp((10, 5, 3)), {"X": X, "target": target}

    content = export(bench.check(model, data, losses=[loss]).spec, "gradient.onnx")

    assert_gradients(content, model, data, lambda w, b: plain(plain_torch.forward(w, b["X"]), b["target"]))
    assert {each.domain for each in onnx.load_from_string(content).graph.node} == {""}


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 3])
def test_a_loss_on_masks_is_torchs(bench, export, channels):
    model = segmenters.segmenter(channels, stride=2)
    images, masks = segmenters.scenes(classes=max(channels, 2), ignored=True)
    spec = bench.check(model, segmenters.zipped(images, masks), preprocess=segmenters.PIXELS).spec
    image, mask = segmenters.as_input(images), np.where(masks == segmenters.IGNORE, -100, np.int16(masks))

    found = runner(export(spec, "loss.onnx"))({"image": image, "mask": mask})

    logits = F.interpolate(torch.tensor(predict(model, {"image": image})), scale_factor=2, mode="bilinear")
    assert_close(found, {"loss": usual_loss(logits, torch.tensor(masks).long())})


def test_targets_and_sample_weights_come_as_their_columns_hold_them(bench, export):
    model, data = models.mlp((10, 1)), {"X": X, "y": VALUES[:, 0].astype(np.float64), "w": LABELS + 1}
    spec = bench.check(model, data, losses=[{"kind": "mse", "target": "y", "weight": 2}], sample_weight="w").spec

    def loss(weights, batch):
        errors = (plain_torch.forward(weights, batch["X"])[:, 0] - batch["y"]).square()
        return 2 * (errors * batch["w"]).sum() / batch["w"].sum()

    assert_gradients(export(spec, "gradient.onnx"), model, data, loss)


@pytest.mark.slow
def test_a_custom_loss_is_part_of_the_graph(bench, export):
    nodes = [node("Sub", ["output", "target"], ["gap"]), node("Mul", ["gap", "gap"], ["loss"])]
    custom = models.model_of(nodes, {"output": ["N", 3], "target": ["N", 3]}, {"loss": ["N", 3]})
    model, data = models.mlp((10, 3)), {"X": X, "target": VALUES}
    spec = bench.check(model, data, losses=[{"kind": "onnx", "model_id": bench.model_id(custom)}]).spec

    assert_gradients(export(spec, "gradient.onnx"), model, data, plain_torch.mse)


@pytest.mark.parametrize("rows", ["N", 1, pytest.param(4, marks=pytest.mark.slow)])
def test_neither_a_shape_node_nor_a_fixed_batch_fixes_the_batch_size(bench, export, rows):
    nodes = [
        node("Shape", ["X"], ["shape"]),
        node("Gather", ["shape", "zero"], ["rows"]),
        node("Unsqueeze", ["rows", "axes"], ["first"]),
        node("Concat", ["first", "rest"], ["flat_shape"], axis=0),
        node("Reshape", ["X", "flat_shape"], ["flat"]),
        node("Dropout", ["flat"], ["kept"]),
        node("MatMul", ["kept", "W"], ["output"]),
    ]
    stored = {"W": random(3, 10, 3), "zero": np.array(0), "axes": np.array([0]), "rest": np.array([-1])}
    model = models.model_of(nodes, {"X": [rows, 2, 5]}, {"output": [rows, 3]}, stored)
    data = {"X": X.reshape(-1, 2, 5), "target": VALUES}

    content = export(bench.check(model, data).spec, "gradient.onnx")

    assert_gradients(content, model, data, lambda w, b: F.mse_loss(b["X"].flatten(1) @ w["W"], b["target"]))


def test_text_labels_are_taken_as_text_and_an_unknown_one_fails(bench, export):
    model, classes = models.mlp((10, 3), "Softmax"), ["dog", "ant", "cat"]
    labels = np.array(classes)[LABELS]
    spec = bench.check(model, {"X": X, "target": labels}, losses=[{"classes": classes}]).spec

    run = runner(export(spec, "loss.onnx"))

    weights = {name: torch.tensor(each) for name, each in models.initializers(model).items()}
    wanted = plain_torch.cross_entropy(weights, {"X": torch.tensor(X), "target": torch.tensor(LABELS)})
    assert_close(run({"X": X, "target": labels.astype(object)}), {"loss": wanted})
    with pytest.raises(InvalidArgument, match="known labels"):
        run({"X": X[:1], "target": np.array(["eel"], object)})


def test_the_weights_are_those_that_the_job_starts_from(bench, export):
    model, data = models.mlp((10, 1)), models.regression()
    first = bench.train(model, data, optimizer=SGD, epochs=1)
    resumed = bench.check(model, data, optimizer=SGD, epochs=2, resume_from=bench.job_id(first)).spec
    fresh = bench.train(model, data, optimizer=SGD | {"learning_rate": 1e-30}, epochs=1, init="normal")

    for spec, wanted in ((resumed, first), (fresh.spec, fresh)):
        found = models.initializers(onnx.load_from_string(export(spec, "loss.onnx")))
        for name, values in models.initializers(wanted.model).items():
            np.testing.assert_array_equal(found[name], values)


def test_a_gradient_that_cannot_be_exported_is_refused_by_operator_and_node(bench, export):
    nodes = [node("Conv", ["X", "W"], ["maps"], "first layer"), node("Flatten", ["maps"], ["output"])]
    model = models.model_of(nodes, {"X": ["N", 2, 5]}, {"output": ["N", 3]}, {"W": random(3, 1, 2, 3)})
    spec = bench.check(model, {"X": X.reshape(-1, 2, 5), "target": VALUES}).spec

    with pytest.raises(NotExportable, match=r"convolution_backward, which node 'first layer' \(Conv\)"):
        export(spec, "gradient.onnx")


def test_a_label_is_exported_as_the_loss_on_its_scores(bench, export):
    nodes = [node("MatMul", ["X", "W"], ["z"]), node("Softmax", ["z"], ["p"]), node("Log", ["p"], ["log_p"])]
    nodes += [node("Multinomial", ["log_p"], ["drawn"]), node("Identity", ["drawn"], ["Y"])]
    outputs = [models.value("Y", ["N", 1], onnx.TensorProto.INT32)]
    model, data = models.model_of(nodes, {"X": ["N", 10]}, outputs, {"W": random(0, 10, 3)}), {"X": X, "target": LABELS}

    content = export(bench.check(model, data).spec, "gradient.onnx")

    assert_gradients(content, model, data, lambda w, b: F.cross_entropy(b["X"] @ w["W"], b["target"]))


def test_a_mask_for_two_classes_comes_as_its_column_holds_it_with_time_first(bench, export):
    ends = {"X": [5, 2, 4]}, {"Y": [5, 2, 2]}
    model = models.model_of([node("MatMul", ["X", "W"], ["Y"])], *ends, {"W": random(0, 4, 2)})
    data = {"X": random(1, 40, 5, 4), "target": np.uint8(255) * (random(2, 40, 5) > 0)}

    def loss(weights, batch):
        return F.cross_entropy((batch["X"] @ weights["W"]).movedim(2, 1), (batch["target"] > 0).long())

    assert_gradients(export(bench.check(model, data).spec, "gradient.onnx"), model, data, loss)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pairs, unsigned", "dynamic", "4 bits"])
@pytest.mark.parametrize("lora", [None, {"match": ["W0*"]}], ids=["all weights", "lora"])
def test_a_quantised_model_has_its_loss_and_straight_through_gradients(bench, export, monkeypatch, form, lora):
    monkeypatch.setattr(compact, "FEWEST_NUMBERS", 1)
    model = quantised(form)
    data = rows_for(model, 32, seed=9)
    found = runner(export(bench.check(model, data, optimizer=SGD, lora=lora).spec, "gradient.onnx"))(data)

    expected = F.cross_entropy(torch.from_numpy(predict(model, data)), torch.from_numpy(data["target"]))
    assert found["loss"] == pytest.approx(expected.item(), rel=2e-3)
    assert any(values.any() for name, values in found.items() if name.startswith("W0"))
