"""A job keeps what the model knew: absent classes, pruned zeros, a class balance, and whatever `preserve` names."""

import warnings

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from skl2onnx import to_onnx
from sklearn import datasets
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier
from torch.nn import functional as F

from onnxfit.errors import InvalidSpec
from tests import models
from tests.jobs import predict
from tests.models import model_of, node, random
from tests.training import plain_torch

SGD = {"kind": "sgd", "learning_rate": 0.05}
IN_ORDER = {"optimizer": SGD, "epochs": 3, "shuffle": False}
PIXELS, DIGITS = datasets.load_digits(return_X_y=True)
PIXELS = np.float32(PIXELS)
OLD, NEW, TEST = np.array_split(np.random.default_rng(0).permutation(len(DIGITS)), 3)
BLURRED = (PIXELS + np.roll(PIXELS.reshape(-1, 8, 8), 1, axis=2).reshape(-1, 64)) / 2


def sgd(weights):
    return torch.optim.SGD(weights.values(), 0.05)


def exported(estimator, x, y):
    with warnings.catch_warnings(action="ignore"):
        return to_onnx(estimator.fit(x, y), np.float32(x[:1]))


def with_weights(model, **weights):
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(numpy_helper.from_array(np.float32(weights[tensor.name]), tensor.name))
    return model


def accuracy(model, x, y):
    found = predict(model, {"X": x})
    return np.mean((found if found.ndim == 1 else found.argmax(axis=1)) == y)


def unnamed_digits(count):
    """A classifier of the first digits that does not name its classes."""
    rows = OLD[DIGITS[OLD] < count]
    fitted = LogisticRegression(max_iter=2000).fit(PIXELS[rows], DIGITS[rows])
    return with_weights(models.mlp((64, count)), W0=fitted.coef_.T, b0=fitted.intercept_)


def pruned(share=0.8):
    matrix = random(0, 10, 10)
    return with_weights(models.mlp(), W0=matrix * (np.abs(matrix) > np.quantile(np.abs(matrix), share)))


@pytest.mark.parametrize("estimator", [LogisticRegression(max_iter=2000), MLPClassifier((64,), random_state=0)])
@pytest.mark.parametrize("rate", ["auto", 0.003])
def test_present_classes_learn_and_absent_ones_stay(bench, estimator, rate):
    model, rows = exported(estimator, PIXELS[OLD], DIGITS[OLD]), NEW[DIGITS[NEW] < 5]
    present, absent = TEST[DIGITS[TEST] < 5], TEST[DIGITS[TEST] >= 5]

    job = bench.train(model, {"X": BLURRED[rows], "target": DIGITS[rows]}, optimizer={"learning_rate": rate})

    learned, kept = (BLURRED[present], DIGITS[present]), (PIXELS[absent], DIGITS[absent])
    assert accuracy(job.model, *learned) > accuracy(model, *learned) + 0.05
    assert accuracy(job.model, *kept) > accuracy(model, *kept) - 0.05
    assert "5, 6, 7, 8, 9" in job.warnings["classes_absent"]


def test_the_loss_with_absent_classes_is_the_documented_one(bench, mode):
    model, data = models.mlp((10, 8, 5)), models.classification(classes=3)
    start = {name: torch.tensor(each).double() for name, each in models.initializers(model).items()}

    def loss(weights, batch):
        logits = plain_torch.forward(weights, batch["X"])
        change = logits - plain_torch.forward(start, batch["X"])
        drift = F.huber_loss(change, change[:, :3].mean(1, keepdim=True).expand_as(change), reduction="none")
        return F.cross_entropy(logits[:, :3], batch["target"]) + 0.1 * drift[:, 3:].mean() + 0.015 * drift[:, :3].mean()

    job = bench.train(model, data, compile=mode, **IN_ORDER)

    plain_torch.assert_same(job, plain_torch.train(model, data, loss, sgd)[0])


def test_forgetting_is_the_plain_loss(bench):
    model, data = models.mlp((10, 8, 5)), models.classification(classes=3)

    job = bench.train(model, data, absent_classes="forget", **IN_ORDER)

    plain_torch.assert_same(job, *plain_torch.train(model, data, plain_torch.cross_entropy, sgd))


@pytest.mark.parametrize("model", [models.mlp((10, 3)), models.mlp((10, 1), "Sigmoid")], ids=["softmax", "sigmoid"])
@pytest.mark.parametrize("rate", ["auto", 0.1])
def test_rows_of_one_class_do_not_teach_one_answer(bench, model, rate):
    data = {"X": models.regression()["X"], "target": np.ones(100, np.int64)}

    job = bench.train(model, data, optimizer={"learning_rate": rate})

    assert list(job.model.graph.initializer) == list(model.graph.initializer)
    assert "learns nothing" in job.warnings["classes_absent"]


def test_a_label_that_no_row_has_keeps_its_score(bench):
    model, x = models.mlp((10, 3), "Sigmoid"), models.regression(200)["X"]
    labels = np.float32(x[:, :3] > 0) * np.float32([1, 1, 0])

    job = bench.train(model, {"X": x, "target": labels}, optimizer={"kind": "sgd", "learning_rate": 2.0})

    before, after = predict(model, {"X": x}), predict(job.model, {"X": x})
    np.testing.assert_allclose(after[:, 2], before[:, 2], atol=1e-6)
    assert np.mean((after[:, :2] > 0.5) == labels[:, :2]) > 0.9


def test_labels_on_a_sigmoid_for_each_class_train_each_against_the_rest(bench, mode):
    model, data = models.mlp((10, 3), "Sigmoid"), models.classification()

    def loss(weights, batch):
        logits, wanted = plain_torch.forward(weights, batch["X"]), F.one_hot(batch["target"], 3).double()
        return 3 * F.binary_cross_entropy_with_logits(logits, wanted)

    job = bench.train(model, data, compile=mode, **IN_ORDER)

    plain_torch.assert_same(job, *plain_torch.train(model, data, loss, sgd))


def test_a_longer_list_of_numbers_keeps_the_old_classes_weights(bench):
    model, data = unnamed_digits(8), {"X": PIXELS[NEW], "target": DIGITS[NEW]}

    kept, fresh = (
        models.initializers(bench.train(model, data, head=head, optimizer={"learning_rate": 0}, epochs=1).model)
        for head in ({"classes": list(range(10))}, {"numbered": False})
    )

    np.testing.assert_array_equal(kept["head.weight"][:, :8], models.initializers(model)["W0"])
    assert np.abs(fresh["head.weight"]).max() < 0.05


@pytest.mark.parametrize("rate", ["auto", 0.01])
@pytest.mark.parametrize("named", [False, True])
def test_a_class_is_added_from_its_own_rows_alone(bench, rate, named):
    known, rows = OLD[DIGITS[OLD] < 6], NEW[DIGITS[NEW] == 6]
    model = exported(LogisticRegression(max_iter=2000), PIXELS[known], DIGITS[known]) if named else unnamed_digits(6)
    data = {"X": PIXELS[rows], "target": DIGITS[rows]}

    job = bench.train(model, data, head={"classes": list(range(7))}, optimizer={"learning_rate": rate})

    old, new = TEST[DIGITS[TEST] < 6], TEST[DIGITS[TEST] == 6]
    assert accuracy(job.model, PIXELS[old], DIGITS[old]) > 0.92
    assert accuracy(job.model, PIXELS[new], DIGITS[new]) > 0.85
    assert job.result.improved


@pytest.mark.parametrize("kind", ["sgd", "adamw", "rmsprop"])
def test_a_pruned_matrix_keeps_its_zeros_and_otherwise_trains_as_in_torch(bench, mode, kind):
    model, data = pruned(), models.regression()
    zeros = models.initializers(model)["W0"] == 0
    made = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW, "rmsprop": torch.optim.RMSprop}[kind]

    def loss(weights, batch):
        return plain_torch.mse(weights | {"W0": weights["W0"] * torch.tensor(~zeros)}, batch)

    job = bench.train(model, data, compile=mode, **IN_ORDER | {"optimizer": {"kind": kind, "learning_rate": 0.01}})

    assert np.array_equal(models.initializers(job.model)["W0"] == 0, zeros)
    plain_torch.assert_same(job, *plain_torch.train(model, data, loss, lambda each: made(each.values(), 0.01)))


@pytest.mark.parametrize(
    ("spec", "are_kept"),
    [
        ({"lora": {"match": ["W0"]}}, True),
        ({"init": "glorot", "keep_zeros": True}, True),
        ({"keep_zeros": False}, False),
    ],
)
def test_zeros_under_other_settings(bench, spec, are_kept):
    before = models.initializers(pruned())["W0"]

    after = models.initializers(bench.train(pruned(), models.regression(), **IN_ORDER, **spec).model)["W0"]

    assert np.array_equal(after == 0, before == 0) == are_kept
    assert (after != before)[before != 0].all()


def test_a_sparse_linear_model_keeps_its_zeros(bench):
    x = models.regression(300)["X"]
    model = exported(Lasso(0.1), x, x[:, :3].sum(axis=1))

    job = bench.train(model, {"X": x, "target": 2 * x[:, :3].sum(axis=1) + 0.3 * x[:, 5]})

    coefficients = next(each.floats for each in job.model.graph.node[0].attribute if each.name == "coefficients")
    np.testing.assert_allclose(coefficients[:3], 2, atol=0.1)
    assert not any(coefficients[3:])


@pytest.mark.parametrize(
    "matrix",
    [
        np.zeros((10, 10)),
        np.eye(10),
        np.round(random(0, 10, 10) * 6) / 6,
        random(0, 10, 10) * (np.arange(10) > 0)[:, None],
    ],
    ids=["zeros", "identity", "once quantised", "a feature that never varied"],
)
def test_other_zeros_are_no_pruning(bench, matrix):
    assert bench.check(with_weights(models.mlp(), W0=matrix), models.regression()).spec.keep_zeros is False


@pytest.mark.parametrize("class_weight", ["balanced", None])
def test_a_model_is_trained_with_the_class_balance_that_it_had(bench, class_weight):
    x, y = datasets.make_classification(4500, 8, weights=[0.9], class_sep=0.7, random_state=0)
    x = np.float32(x)
    model = exported(LogisticRegression(class_weight=class_weight), x[:1500], y[:1500])
    x[:, ::2] *= 1.4

    job = bench.train(model, {"X": x[1500:2500], "target": y[1500:2500]})

    refit = LogisticRegression(class_weight="balanced").fit(x[1500:2500], y[1500:2500])
    rare = x[2500:][y[2500:] == 1]
    assert (job.spec.losses[0].class_weights is not None) == bool(class_weight)
    assert (accuracy(job.model, rare, 1) > refit.predict(rare).mean() - 0.05) == bool(class_weight)


def test_an_untrained_model_has_no_balance_to_keep(bench):
    data = {"X": models.regression(600)["X"], "target": np.int64(np.arange(600) % 10 == 0)}

    assert bench.check(models.mlp((10, 2)), data).spec.losses[0].class_weights is None


@pytest.mark.parametrize("classifies", [False, True])
def test_preserve_pulls_towards_the_starting_weights_and_outputs(bench, mode, classifies):
    model, data = (
        (models.mlp((10, 8, 3)), models.classification()) if classifies else (models.mlp(), models.regression())
    )
    start = {name: torch.tensor(each).double() for name, each in models.initializers(model).items()}

    def loss(weights, batch):
        now, then = (plain_torch.forward(each, batch["X"]) for each in (weights, start))
        if not classifies:
            return plain_torch.mse(weights, batch) + 0.7 * F.mse_loss(now, then)
        distance = F.kl_div(now.log_softmax(1), then.softmax(1), reduction="batchmean")
        return plain_torch.cross_entropy(weights, batch) + 0.7 * distance

    def penalty(weights):
        return 0.2 * sum((weights[name] - start[name]).square().sum() for name in start)

    spec = IN_ORDER | {"preserve": {"weights": 0.2, "outputs": 0.7}, "accumulation": 2, "batch_size": 16}
    job = bench.train(model, data, compile=mode, **spec)

    plain_torch.assert_same(job, plain_torch.train(model, data, loss, sgd, penalty=penalty)[0])
    assert {"train/penalty/weights", "train/penalty/outputs"} <= job.curves.keys()
    stopped = bench.train(model, data, stop_at=5, compile=mode, **spec)
    stopped.stop_at = None
    assert bench.attempt(stopped).model == job.model


def test_old_rows_are_replayed_and_reported(bench):
    model = exported(MLPClassifier((64,), random_state=0), PIXELS[OLD], DIGITS[OLD])
    mirrored = PIXELS.reshape(-1, 8, 8)[:, :, ::-1].reshape(-1, 64)
    data, spec = {"X": mirrored[NEW], "target": DIGITS[NEW]}, {"optimizer": {"learning_rate": 0.003}, "epochs": 20}
    old = bench.dataset_id({"X": PIXELS[OLD], "target": DIGITS[OLD]})

    replayed, measured = (
        bench.train(model, data, preserve={"dataset_id": old, "share": share}, mismatch="train", **spec)
        for share in (0.5, 0)
    )

    assert accuracy(replayed.model, mirrored[TEST], DIGITS[TEST]) > 0.85
    assert (
        accuracy(replayed.model, PIXELS[TEST], DIGITS[TEST])
        > 0.85
        > accuracy(measured.model, PIXELS[TEST], DIGITS[TEST])
    )
    assert (replayed.result.preserved.rows, measured.result.preserved.rows) == (120, 599)
    assert "old_rows_got_worse" in measured.warnings
    assert measured.result.preserved.after.accuracy == pytest.approx(accuracy(measured.model, PIXELS[OLD], DIGITS[OLD]))
    assert measured.result.preserved.before.accuracy == pytest.approx(accuracy(model, PIXELS[OLD], DIGITS[OLD]))


def test_the_automatic_rate_does_not_give_up_the_old_rows(bench):
    """The new rows contradict the old ones, so what is gained on one side is lost on the other."""
    old = models.regression(300, seed=1)
    model, data = exported(Ridge(), old["X"], old["target"]), models.regression(300)
    data["target"] += 1

    job = bench.train(model, data, preserve={"dataset_id": bench.dataset_id(old)})

    assert job.result.preserved.after.r2 >= job.result.preserved.before.r2 - 0.03
    assert job.result.after.loss <= job.result.before.loss


def test_old_rows_need_the_columns_in_use_and_no_others(bench):
    model = model_of([node("MatMul", ["X", "W"], ["y"])], {"X": ["N", 2]}, {"y": ["N", 1]}, {"W": random(0, 2, 1)})
    new = "date,a,b,target\n" + "".join(f"2026-01-{day:02},{day % 3},{day % 5},{day % 4}\n" for day in range(1, 29))

    def check(old):
        return bench.check(model, new.encode(), preserve={"dataset_id": bench.dataset_id(old)})

    assert check(b"Target,b,a\n1,0.5,2\n0,1.5,1\n2,3,3\n").spec.validation.order_by == "date"
    with pytest.raises(InvalidSpec, match="The old rows lack the columns 'b'"):
        check(b"target,a\n1,2\n0,1\n2,3\n")
    with pytest.raises(InvalidSpec, match=r"Column 'a', row 30: a value is missing.*counted from 29"):
        check(b"target,b,a\n1,0.5,2\n0,1.5,\n2,3,3\n")
