import re

import numpy as np
import onnx
import pytest
import torch

from tests import models
from tests.export.running import assert_close, runner
from tests.models import node, random
from tests.training import plain_torch

OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
    "adam": (torch.optim.Adam, {"amsgrad": True, "weight_decay": 0.01}),
    "adamw": (torch.optim.AdamW, {"weight_decay": 0.1}),
    "rmsprop": (torch.optim.RMSprop, {"centered": True, "momentum": 0.5}),
    "adagrad": (torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
}


def follow(content, weights, gradients, rates, extras=lambda step: {}):
    """The weights after one update for each of `gradients`, with the state starting as the doc string says."""
    graph, run = onnx.load_from_string(content).graph, runner(content)
    takes, state = {each.name for each in graph.input}, dict(weights)
    for slot, start in re.findall(r"`<weight>_(\w+)` starts from ([\d.]+)\.", graph.doc_string):
        state |= {
            key: np.full_like(each, start) for name, each in weights.items() if (key := f"{name}_{slot}") in takes
        }
    for step, each in enumerate(gradients, start=1):
        inputs = state | {f"{name}_grad": values for name, values in each.items()} | extras(step)
        inputs |= {name: np.array(rate) for name, rate in rates.items()}
        moved = run(inputs | ({"step": np.array(step)} if "step" in takes else {}))
        state = {name: moved[f"{name}_next"] for name in state}
    return {name: state[name] for name in weights}


def made_up_gradients(weights):
    return [{name: random([step, w.size], *w.shape) for name, w in weights.items()} for step in range(4)]


def as_leaves(weights):
    return {name: torch.tensor(each, requires_grad=True) for name, each in weights.items()}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.slow
def test_the_update_of_every_optimizer_is_torchs(bench, export, kind):
    model, (plain, options) = models.mlp((10, 1)), OPTIMIZERS[kind]
    weights = models.initializers(model)
    gradients, leaves = made_up_gradients(weights), as_leaves(weights)
    gradients[0]["W0"][0] = 0  # this is 0 / 0 if the epsilon is lost
    optimizer = plain(leaves.values(), lr=0.03, **options)
    for each in gradients:
        for name, leaf in leaves.items():
            leaf.grad = torch.tensor(each[name])
        optimizer.step()

    content = export(bench.check(model, models.regression(), optimizer={"kind": kind, **options}).spec, "update.onnx")

    assert_close(follow(content, weights, gradients, {"learning_rate": 0.03}), leaves)


def test_an_update_clips_and_gives_each_group_its_own_rule_rate_and_decay(bench, export):
    model = models.mlp((10, 1))
    group = {"match": ["W0"], "optimizer": {"kind": "adam"}, "penalty": {"l1": 0.001, "l2": 0.01, "mode": "decay"}}
    spec = bench.check(
        model, models.regression(), optimizer={"kind": "sgd"}, groups=[group], clip_value=0.5, clip_norm=0.8
    ).spec
    weights = models.initializers(model)
    gradients, leaves = made_up_gradients(weights), as_leaves(weights)
    optimizers = [torch.optim.SGD([leaves["b0"]], lr=0.1), torch.optim.Adam([leaves["W0"]], lr=0.02)]
    for each in gradients:
        for name, leaf in leaves.items():
            leaf.grad = torch.tensor(each[name])
        torch.nn.utils.clip_grad_value_(leaves.values(), 0.5)
        torch.nn.utils.clip_grad_norm_(leaves.values(), 0.8)
        for optimizer in optimizers:
            optimizer.step()
        leaves["W0"].data = 0.98 * leaves["W0"].data - 0.001 * leaves["W0"].data.sign()

    found = follow(export(spec, "update.onnx"), weights, gradients, {"learning_rate": 0.1, "learning_rate_0": 0.02})

    assert_close(found, leaves)


def test_a_sparse_update_moves_only_the_rows_that_were_looked_up(bench, export):
    weights = {"table": random(1, 6, 2)}
    ids = [models.value("ids", ["N"], onnx.TensorProto.INT64)]
    model = models.model_of([node("Gather", ["table", "ids"], ["output"])], ids, {"output": ["N", 2]}, weights)
    data = {"ids": np.arange(12) % 6, "target": random(2, 12, 2)}
    spec = bench.check(model, data, optimizer={"kind": "adam", "sparse": True}).spec
    gradients, leaves = made_up_gradients(weights), as_leaves(weights)
    optimizer = torch.optim.SparseAdam(leaves.values(), lr=0.03)

    def touched(step):
        return {"table_touched": np.arange(6) % 2 == step % 2}

    for step, each in enumerate(gradients, start=1):
        each["table"][~touched(step)["table_touched"]] = 0
        leaves["table"].grad = torch.tensor(each["table"]).to_sparse(1)
        optimizer.step()

    assert_close(follow(export(spec, "update.onnx"), weights, gradients, {"learning_rate": 0.03}, touched), leaves)


def test_the_penalty_counts_every_group_and_one_that_decays_has_no_gradient(bench, export):
    model, group = models.mlp((10, 1)), {"match": ["b0"], "penalty": {"l2": 0.5, "mode": "decay"}}
    spec = bench.check(model, models.regression(), penalty={"l1": 0.1, "l2": 0.2}, groups=[group]).spec
    matrix, bias = map(torch.tensor, models.initializers(model).values())

    found = runner(export(spec, "penalty.onnx"))(models.initializers(model))

    penalty = 0.1 * matrix.abs().sum() + 0.2 * matrix.square().sum() + 0.5 * bias.square().sum()
    assert_close(found, {"penalty": penalty, "W0_grad": 0.1 * matrix.sign() + 0.4 * matrix, "b0_grad": 0 * bias})


@pytest.mark.slow
def test_the_manuals_loop_with_onnxruntime_alone_ends_where_the_job_did(bench, export, pytestconfig, monkeypatch):
    model, data = models.mlp(), models.regression()
    data["target"] = data["target"][:, 0].astype(np.float64)  # as a table's column is stored
    optimizer = {"kind": "sgd", "learning_rate": 0.01, "momentum": 0.9, "nesterov": True}
    settings = {"penalty": {"l1": 0.002, "l2": 0.01}, "epochs": 3, "batch_size": 32, "shuffle": False}
    job = bench.train(model, data, optimizer=optimizer, **settings)
    monkeypatch.chdir(folder := bench.scratch())
    np.savetxt("data.csv", np.column_stack(list(data.values())), delimiter=",", header="names", comments="")
    for name in ("gradient.onnx", "penalty.onnx", "update.onnx"):
        (folder / name).write_bytes(export(job.spec, name))
    (loop,) = re.findall(r"```python\n(.*?)```", (pytestconfig.rootpath / "docs" / "graphs.md").read_text(), re.DOTALL)

    exec(loop, left := {})

    plain_torch.assert_same(job, {name: left["state"][name] for name in models.initializers(model)})
