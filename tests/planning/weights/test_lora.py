"""LoRA ends where a plain torch loop over the two factors does."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from onnxfit.errors import InvalidSpec
from onnxfit.planning.planner import make_plan
from tests import models
from tests.jobs import without_numbers
from tests.models import node, random

RANK, ALPHA, RATE = 2, 3.0, 0.05
MATRICES = ["kernel", "rows", "columns"]
SPEC = {
    "lora": {"match": MATRICES, "rank": RANK, "alpha": ALPHA},
    "optimizer": {"kind": "sgd", "learning_rate": RATE},
    "epochs": 3,
    "batch_size": 16,
    "shuffle": False,
}


def network(dtype=np.float32):
    nodes = [
        node("Conv", ["X", "kernel"], ["map"]),
        node("Flatten", ["map"], ["flat"]),
        node("Gemm", ["flat", "rows", "bias"], ["dense"], transB=1),
        node("Tanh", ["dense"], ["hidden"]),
        node("MatMul", ["hidden", "columns"], ["mixed"]),
        node("MatMul", ["mixed", "last"], ["Y"]),
    ]
    shapes = {"kernel": (4, 2, 3, 3), "rows": (7, 16), "bias": (7,), "columns": (7, 5), "last": (5, 3)}
    stored = {name: random(seed, *shape, dtype=dtype) for seed, (name, shape) in enumerate(shapes.items())}
    kind = models.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    ends = [models.value("X", ["N", 2, 4, 4], kind)], [models.value("Y", ["N", 3], kind)]
    return models.model_of(nodes, *ends, stored), {
        "X": random(8, 48, 2, 4, 4, dtype=dtype),
        "target": np.arange(48) % 3,
    }


def plain_lora(bench, job, data, rates=None, epochs=3):
    """Only the random start, of the factors that meet the inputs and of a head, is taken from onnxfit."""
    stored = make_plan(job.spec, bench.files, bench.scratch()).program.stored
    start = {name: torch.tensor(each.read()).double() for name, each in stored.items()}
    bases = {name: start[f"{name}::lora_base"] for name in MATRICES}
    ups = {name: torch.zeros(len(bases[name]), RANK).double() for name in MATRICES}
    downs = {name: start[f"{name}::lora_down"] for name in MATRICES}
    ups["columns"], downs["columns"] = start["columns::lora_up"], torch.zeros(RANK, 5).double()  # it is `x @ matrix`
    last = "head.weight" if job.spec.head else "last"
    trained = {name: [ups[name], downs[name]] for name in MATRICES} | ({last: [start[last]]} if job.spec.head else {})
    optimizer = torch.optim.SGD(
        {"params": [each.requires_grad_() for each in factors], "lr": (rates or {}).get(name, RATE)}
        for name, factors in trained.items()
    )

    def merged():
        updates = {name: ALPHA / RANK * (ups[name] @ downs[name]).view_as(bases[name]) for name in MATRICES}
        return {name: bases[name] + updates[name] for name in MATRICES} | {last: start[last], "bias": start["bias"]}

    batches = list(zip(torch.tensor(data["X"]).double().split(16), torch.tensor(data["target"]).split(16), strict=True))
    for x, target in batches * epochs:
        weights = merged()
        dense = functional.linear(functional.conv2d(x, weights["kernel"]).flatten(1), weights["rows"], weights["bias"])
        optimizer.zero_grad()
        functional.cross_entropy(dense.tanh() @ weights["columns"] @ weights[last], target).backward()
        optimizer.step()
    return {name: each.detach().numpy() for name, each in merged().items()}


def assert_same(job, wanted, tolerance=2e-6):
    found = models.initializers(job.model)
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, atol=tolerance, err_msg=name)


def test_only_the_picked_matrices_change_each_by_at_most_the_rank(bench, mode):
    model, data = network()
    job = bench.train(model, data, compile=mode, **SPEC)

    assert_same(job, plain_lora(bench, job, data))
    assert without_numbers(job.model) == without_numbers(model)
    assert job.result.trained_weights == MATRICES
    old, new = models.initializers(model), models.initializers(job.model)
    assert [name for name in old if not np.array_equal(old[name], new[name])] == MATRICES
    for name in MATRICES:
        assert np.linalg.matrix_rank((new[name] - old[name]).reshape(len(old[name]), -1), tol=1e-6) == RANK


def test_half_precision_is_rounded_once_when_the_update_is_merged(bench, mode):
    model, data = network(np.float16)
    job = bench.train(model, data, compile=mode, **SPEC)

    assert_same(job, plain_lora(bench, job, data), tolerance=5e-4)
    assert without_numbers(job.model) == without_numbers(model)


def test_it_goes_with_a_head_groups_and_early_stopping(bench, mode):
    model, data = network()
    data["target"] = np.where(data["X"].sum((1, 2, 3)) > 0, 1, 0)
    validation = {"dataset_id": bench.dataset_id(data)}
    groups = [{"match": ["rows"], "optimizer": {"kind": "sgd", "learning_rate": 0.5}}]
    more = {"head": {}, "groups": groups, "validation": validation, "early_stopping": {"patience": 1, "min_delta": 10}}
    job = bench.train(model, data, compile=mode, **SPEC | more)

    assert job.result.best_epoch == job.progress.epoch == 1
    assert_same(job, plain_lora(bench, job, data, {"rows": 0.5}, epochs=1))


def test_a_recurrent_layer_gets_a_low_rank_update_too(bench):
    nodes = [node("GRU", ["X", "W", "R"], ["", "Y"], hidden_size=4)]
    stored = {"W": random(1, 1, 12, 5), "R": random(2, 1, 12, 4)}
    model = models.model_of(nodes, {"X": [3, 1, 5]}, {"Y": [1, 1, 4]}, stored)
    data = {"X": random(3, 8, 3, 5), "target": random(4, 8, 4)}
    job = bench.train(model, data, **SPEC | {"lora": {"match": ["W"], "rank": RANK}})

    assert np.linalg.matrix_rank((models.initializers(job.model)["W"] - stored["W"])[0], tol=1e-6) == RANK


@pytest.mark.parametrize("extra", [{}, {"train": ["bias"]}])
def test_an_automatic_rate_lowers_the_loss(bench, extra):
    job = bench.train(*network(), lora=SPEC["lora"], validation=None, **extra)
    assert job.result.after.loss < 0.9 * job.result.before.loss


def test_with_no_patterns_it_takes_the_linear_layers_and_no_convolution_or_new_head(bench):
    model, data = network()
    assert bench.train(model, data, **SPEC | {"lora": {}}).result.trained_weights == ["rows", "columns", "last"]

    job = bench.train(model, data | {"target": data["target"] % 2}, head={}, freeze=["rows"], **SPEC | {"lora": {}})
    assert set(job.result.trained_weights) == {"columns", "head.weight"}


def test_with_no_patterns_a_model_of_convolutions_is_told_to_name_them(bench):
    ends = {"X": ["N", 2, 4, 4]}, {"Y": ["N", 4, 2, 2]}
    model = models.model_of([node("Conv", ["X", "kernel"], ["Y"])], *ends, {"kernel": random(0, 4, 2, 3, 3)})
    with pytest.raises(InvalidSpec, match=r"no linear layer.*'kernel'.*`lora.match`"):
        bench.check(model, {"X": random(1, 8, 2, 4, 4), "target": random(2, 8, 4, 2, 2)}, lora={})


def test_a_large_matrix_ends_the_same_with_its_update_beside_the_layer(bench, mode, monkeypatch):
    monkeypatch.setattr("onnxfit.planning.weights.lora._LARGE_MATRIX", 1)
    model, data = network()
    job = bench.train(model, data, compile=mode, **SPEC)

    assert "columns" not in make_plan(job.spec, bench.files, bench.scratch()).program.producers
    assert_same(job, plain_lora(bench, job, data))
