"""A frozen trunk's output is computed once, and the job's results are those of the whole network."""

import shutil
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

from onnxfit.errors import InvalidSpec
from onnxfit.tasks.train import fit, solve
from onnxfit.training import trunk
from tests import models
from tests.data.images import pictures
from tests.jobs import Job
from tests.models import node, random, value
from tests.training import plain_torch

WIDTH = 96
DATA = models.regression(rows=44)
PLAIN = {"epochs": 3, "batch_size": 8, "shuffle": False, "schedule": {"kind": "constant"}, "clip_norm": None}
SGD = PLAIN | {"optimizer": {"kind": "sgd", "learning_rate": 0.002, "momentum": 0}, "losses": [{"kind": "mse"}]}
HEAD = SGD | {"train": ["head"]}


@pytest.fixture(autouse=True)
def trained(monkeypatch):
    """The plan that each job trained. Even a tiny saving counts."""
    plans = []

    def noting(*arguments):
        plan, module = trunk.without_trunk(*arguments)
        plans.append(plan)
        return plan, module

    monkeypatch.setattr(fit, "without_trunk", noting)
    monkeypatch.setattr(solve, "without_trunk", noting)
    monkeypatch.setattr(trunk, "LEAST_WORK_SAVED", 0)
    return plans


def cached(plan):
    return set(plan.train.binding.rows) if plan.whole else set()


def network(*middle, rows="N", **stored):
    """Two layers give `a`, the `middle` nodes make `b` of that, and `head` gives the output."""
    nodes = [
        node("MatMul", ["X", "first"], ["p"]),
        node("Tanh", ["p"], ["q"]),
        node("MatMul", ["q", "second"], ["a"]),
        *(middle or [node("Tanh", ["a"], ["b"])]),
        node("MatMul", ["b", "head"], ["output"]),
    ]
    weights = {"first": random(1, 10, WIDTH), "second": random(2, WIDTH, WIDTH, scale=0.1), "head": random(3, WIDTH, 1)}
    return models.model_of(nodes, {"X": [rows, 10]}, {"output": [rows, 1]}, weights | stored)


def assert_as_plain_torch(job, model, middle=lambda a, w: a.tanh(), names=("head",)):
    def loss(w, batch):
        b = middle((batch["X"] @ w["first"]).tanh() @ w["second"], w)
        return (b @ w["head"] - batch["target"]).square().mean()

    def optimizer(w):
        return torch.optim.SGD([w[name] for name in names], 0.002)

    plain_torch.assert_same(job, *plain_torch.train(model, DATA, loss, optimizer, batch_size=8))


def without_cache(bench, monkeypatch, *arguments, **spec):
    with monkeypatch.context() as patch:
        patch.setattr(trunk, "MOST_BYTES", 0)
        return bench.train(*arguments, **spec)


def assert_alike(job, other):
    assert (job.spec.optimizer, job.result.best_epoch) == (other.spec.optimizer, other.result.best_epoch)
    assert job.warnings == other.warnings
    assert job.curves.keys() == other.curves.keys()
    for name, curve in other.curves.items():
        np.testing.assert_allclose(job.curves[name], curve, rtol=1e-3, atol=1e-5, err_msg=name)
    plain_torch.assert_same(job, models.initializers(other.model))


def test_a_head_trains_as_it_does_on_the_whole_network(bench, trained, mode):
    job = bench.train(network(), DATA, **HEAD, compile=mode)
    assert cached(trained[0]) == {"b"}
    assert set(trained[0].program.stored) == {"head"}
    assert_as_plain_torch(job, network())


def branch(*nodes):
    return helper.make_graph(nodes, "branch", [], [value(nodes[-1].output[0], None)])


GAIN = random(4, WIDTH, scale=1)
SCALED = node("Mul", ["a", "gain"], ["g"])
# The middle nodes, their stored tensors, the same in torch, and what is cached. `gain` trains where there is one.
CUTS = {
    "a model for one row": ([node("Tanh", ["a"], ["b"])], {"rows": 1}, lambda a, w: a.tanh(), {"b"}),
    "the input's shape": (
        [
            SCALED,
            node("Shape", ["X"], ["rows"], end=1),
            node("Cast", ["rows"], ["count"], to=TensorProto.FLOAT),
            node("Div", ["g", "count"], ["b"]),
        ],
        {"gain": GAIN},
        lambda a, w: a * w["gain"] / len(a),
        {"a"},
    ),
    "a shape, in a model for one row": (
        [SCALED, node("Shape", ["q"], ["shape"]), node("Reshape", ["g", "shape"], ["b"])],
        {"gain": GAIN, "rows": 1},
        lambda a, w: a * w["gain"],
        {"a"},
    ),
    "rows on the second axis": (
        [node("Transpose", ["a"], ["t"]), node("Mul", ["t", "gain"], ["g"]), node("Transpose", ["g"], ["b"])],
        {"gain": GAIN[:, None]},
        lambda a, w: a * w["gain"].T,
        {"t::rows_first"},
    ),
    "rows folded into an axis": (
        [
            node("Reshape", ["a", "long"], ["t"]),
            node("Mul", ["t", "gain"], ["g"]),
            node("Reshape", ["g", "wide"], ["b"]),
        ],
        {"gain": GAIN[:8], "long": [-1, 8], "wide": [-1, WIDTH]},
        lambda a, w: (a.reshape(-1, 8) * w["gain"]).reshape(-1, WIDTH),
        {"a"},
    ),
    "a branch that reads the trunk": (
        [node("If", ["yes"], ["b"], then_branch=branch(SCALED), else_branch=branch(node("Neg", ["a"], ["negated"])))],
        {"gain": GAIN, "yes": True},
        lambda a, w: a * w["gain"],
        {"a"},
    ),
    "an input that goes round the trunk": (
        [SCALED, node("ReduceMax", ["X"], ["top"], axes=[1]), node("Add", ["g", "top"], ["b"])],
        {"gain": GAIN},
        None,
        {"a", "X"},
    ),
    "a mean over the batch": (
        [node("ReduceMean", ["a"], ["mean"], axes=[0]), node("Sub", ["a", "mean"], ["b"])],
        {},
        lambda a, w: a - a.mean(0),
        {"a"},
    ),
    "a limit that a batch seldom reaches": (
        [node("ReduceMax", ["a"], ["top"]), node("Max", ["top", "limit"], ["by"]), node("Div", ["a", "by"], ["b"])],
        {"limit": np.float32(2.5)},
        lambda a, w: a / a.max().clamp(min=2.5),
        {"a"},
    ),
    "dropout of nothing": ([node("Dropout", ["a", "ratio"], ["b"])], {"ratio": np.float32(0)}, lambda a, w: a, {"b"}),
    "a softmax over the batch": ([node("Softmax", ["a"], ["b"], axis=0)], {}, lambda a, w: a.softmax(0), set()),
    "a sum of earlier rows": ([node("CumSum", ["a", "axis"], ["b"])], {"axis": 0}, lambda a, w: a.cumsum(0), set()),
    "a scale by the batch size": (
        [
            node("Shape", ["a"], ["rows"], end=1),
            node("Cast", ["rows"], ["count"], to=TensorProto.FLOAT),
            node("Div", ["a", "count"], ["b"]),
        ],
        {},
        lambda a, w: a / len(a),
        set(),
    ),
    "a model for four rows": ([node("Tanh", ["a"], ["b"])], {"rows": 4}, lambda a, w: a.tanh(), set()),
}


@pytest.mark.parametrize("case", CUTS)
def test_only_what_is_a_rows_own_is_cached(bench, trained, monkeypatch, unnoticed_mixing, case):
    nodes, stored, middle, expected = CUTS[case]
    model, names = network(*nodes, **stored), ["head", *({"gain"} & set(stored))]
    job = bench.train(model, DATA, **SGD, train=names)
    assert cached(trained[0]) == expected
    if middle:
        assert_as_plain_torch(job, model, middle, names)
    else:
        assert_alike(job, without_cache(bench, monkeypatch, model, DATA, **SGD, train=names))


def test_a_weight_that_the_trunk_shares_with_the_head_ends_the_trunk(bench, trained):
    model = network(node("MatMul", ["a", "second"], ["b"]))
    job = bench.train(model, DATA, **SGD, train=["second"])
    assert cached(trained[0]) <= {"q"}
    assert_as_plain_torch(job, model, lambda a, w: a @ w["second"], ["second"])


NORM = {"scale": GAIN, "shift": GAIN * 0, "mean": GAIN / 10, "variance": GAIN * 0 + 1}
CHANGING = {
    "dropout": (network(node("Dropout", ["a", "ratio"], ["b"]), ratio=np.float32(0.3)), {}, {"a"}),
    "fixed statistics": (network(node("BatchNormalization", ["a", *NORM], ["b"]), **NORM), {}, {"b"}),
    "statistics that follow the data": (
        network(node("BatchNormalization", ["a", *NORM], ["b"]), **NORM),
        {"train": ["head", "shift"], "batch_norm": "update"},
        {"a"},
    ),
    "lora": (network(), {"train": None, "lora": {"match": ["head"], "rank": 1}}, {"b"}),
    "half precision": (network(), {"precision": "bf16"}, set()),
    "less than an epoch": (network(), {"max_steps": 3}, set()),
    "a small share of the work": (network(), {"train": ["second", "head"]}, set()),
    "everything a job can ask for": (
        network(),
        {
            "optimizer": {"kind": "adam", "learning_rate": "auto"},
            "epochs": 6,
            "shuffle": True,
            "accumulation": 2,
            "init": "glorot",
            "penalty": {"l2": 0.01},
            "validation": {"fraction": 0.25},
            "early_stopping": {"patience": 1, "min_delta": 10},
        },
        {"b"},
    ),
}


@pytest.mark.parametrize("case", CHANGING)
def test_a_job_is_the_same_with_the_cache_as_without(bench, trained, monkeypatch, case):
    model, spec, expected = CHANGING[case]
    job = bench.train(model, DATA, **HEAD | spec)
    assert_alike(job, without_cache(bench, monkeypatch, model, DATA, **HEAD | spec))
    assert [cached(plan) for plan in trained] == [expected, set()]


def test_a_validation_dataset_has_its_own_cache(bench, trained, monkeypatch):
    spec = HEAD | {"validation": {"dataset_id": bench.dataset_id(models.regression(rows=60, seed=1))}}
    assert_alike(bench.train(network(), DATA, **spec), without_cache(bench, monkeypatch, network(), DATA, **spec))
    assert cached(trained[0]) == {"b"}


@pytest.mark.parametrize(("names", "expected"), [(["head"], {"pooled"}), (["gain", "head"], {"a", "mask"})])
def test_rows_of_tokens_with_padding(bench, trained, monkeypatch, names, expected):
    nodes = [
        node("Gather", ["table", "ids"], ["q"]),
        node("MatMul", ["q", "second"], ["a"]),
        SCALED,
        node("Unsqueeze", ["mask", "last"], ["kept"]),
        node("Mul", ["g", "kept"], ["masked"]),
        node("ReduceSum", ["masked", "tokens"], ["pooled"], keepdims=0),
        node("MatMul", ["pooled", "head"], ["output"]),
    ]
    stored = {"table": random(1, 20, 512), "second": random(2, 512, WIDTH, scale=0.01), "head": random(3, WIDTH, 1)}
    inputs = [value("ids", ["N", "L"], TensorProto.INT64), value("mask", ["N", "L"])]
    model = models.model_of(nodes, inputs, {"output": ["N", 1]}, stored | {"gain": GAIN, "last": [2], "tokens": [1]})
    draws = np.random.default_rng(0)
    mask = (np.arange(24) < draws.integers(1, 22, (44, 1))).astype(np.float32)
    data = {"ids": draws.integers(20, size=(44, 24)), "mask": mask, "target": DATA["target"]}
    job = bench.train(model, data, **SGD, train=names)
    assert trained[0].whole.train.padding
    assert cached(trained[0]) == expected
    assert_alike(job, without_cache(bench, monkeypatch, model, data, **SGD, train=names))


@pytest.mark.parametrize(("flip", "expected"), [(None, {"b"}), ("horizontal", set())])
def test_images_are_cached_unless_they_vary(bench, trained, flip, expected):
    nodes = [
        node("Flatten", ["image"], ["flat"]),
        node("MatMul", ["flat", "first"], ["b"]),
        node("MatMul", ["b", "head"], ["output"]),
    ]
    stored = {"first": random(1, 192, WIDTH, scale=0.05), "head": random(2, WIDTH, 2)}
    model = models.model_of(nodes, {"image": ["N", 3, 8, 8]}, {"output": ["N", 2]}, stored)
    settings = {"image": {"kind": "image", "preset": "imagenet", "flip": flip}}
    job = bench.train(model, pictures.zipped(pictures.tinted()), **PLAIN, train=["head"], preprocess=settings)
    assert cached(trained[0]) == expected
    assert job.result.improved


def test_a_resumed_job_gives_the_same_bytes(bench, trained):
    spec = HEAD | {"optimizer": {"kind": "adam", "learning_rate": "auto"}, "epochs": 1, "batch_size": 2}
    whole, stopped = bench.train(network(), DATA, **spec), bench.train(network(), DATA, stop_at=1, **spec)
    assert stopped.result is None
    stopped.stop_at = None
    assert bench.attempt(stopped).path.read_bytes() == whole.path.read_bytes()
    assert all(map(cached, trained))


def test_a_job_goes_on_from_one_that_chose_otherwise(bench, trained, monkeypatch):
    first = bench.train(network(), DATA, **HEAD | {"epochs": 1})
    second = without_cache(bench, monkeypatch, network(), DATA, **HEAD | {"epochs": 2}, resume_from=bench.job_id(first))
    third = bench.train(network(), DATA, **HEAD, resume_from=bench.job_id(second))
    assert [bool(cached(plan)) for plan in trained] == [True, False, True]
    plain_torch.assert_same(third, models.initializers(bench.train(network(), DATA, **HEAD).model))
    with pytest.raises(InvalidSpec, match="would hold out"):
        bench.train(network(), DATA, **HEAD, validation={"fraction": 0.25}, resume_from=bench.job_id(second))


def test_a_stop_request_ends_the_fill(bench, trained, monkeypatch):
    spec, data = HEAD | {"epochs": 1, "batch_size": 100}, models.regression(rows=1000)
    whole, asked = bench.train(network(), data, **spec), count()
    with monkeypatch.context() as patch:
        patch.setattr(Job, "stop_requested", lambda _: next(asked) >= 2)
        stopped = bench.train(network(), data, **spec)
    assert (stopped.result, stopped.progress.step, cached(trained[1])) == (None, 0, set())
    assert bench.attempt(stopped).path.read_bytes() == whole.path.read_bytes()


def test_a_full_disk_means_no_cache(bench, trained, monkeypatch):
    usage = shutil.disk_usage(bench.folder)._replace(free=len(DATA["X"]) * WIDTH * 4)
    # For the cache alone, since so little room would have this small job refused.
    monkeypatch.setattr("onnxfit.training.trunk.cache.shutil", SimpleNamespace(disk_usage=lambda _: usage))
    assert_as_plain_torch(bench.train(network(), DATA, **HEAD), network())
    assert not cached(trained[0])
