"""A weight trains wherever the file keeps it, and goes back to the same place."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from onnxfit.graph.lowering import lower
from tests import models
from tests.jobs import predict, without_numbers
from tests.models import model_of, node, random, value
from tests.training import plain_torch

W, B = random(1, 4, 2), random(2, 2)
DATA = {"X": random(3, 40, 4, scale=1), "target": random(4, 40, 2, scale=1)}
ENDS = ({"X": ["N", 4]}, {"Y": ["N", 2]})
SPEC = {"optimizer": {"kind": "sgd", "learning_rate": 0.05}, "epochs": 3, "shuffle": False}


def sgd(weights):
    return torch.optim.SGD(weights.values(), 0.05)


def constant(name, array):
    return node("Constant", [], [name], value=numpy_helper.from_array(array))


def linear(x="X", y="Y"):
    return [node("MatMul", [x, "W"], [f"{y}_product"]), node("Add", [f"{y}_product", "B"], [y])]


def body(nodes, inputs, outputs, stored=None):
    return model_of(nodes, inputs, outputs, stored).graph


def in_initializers():
    return model_of(linear(), *ENDS, {"W": W, "B": B})


def in_typed_fields():
    model = model_of(linear(), *ENDS)
    model.graph.initializer.extend(
        helper.make_tensor(n, TensorProto.FLOAT, a.shape, a) for n, a in (("W", W), ("B", B))
    )
    return model


def in_constant_nodes():
    return model_of([constant("W", W), node("Constant", [], ["B"], value_floats=B.tolist()), *linear()], *ENDS)


def in_attributes():
    regressor = {"coefficients": W.T.ravel().tolist(), "intercepts": B.tolist(), "targets": 2}
    nodes = [node("LinearRegressor", ["X"], ["Y"], domain="ai.onnx.ml", **regressor)]
    return model_of(nodes, *ENDS, domains={"ai.onnx.ml": 1})


def also_listed_as_inputs():
    return model_of(linear(), {"X": ["N", 4], "W": [4, 2], "B": [2]}, ENDS[1], {"W": W, "B": B}, opset=8, ir_version=3)


def behind_a_transpose_and_a_reshape():
    nodes = [node("Transpose", ["stored"], ["W"]), node("Reshape", ["column", "flat"], ["B"]), *linear()]
    return model_of(nodes, *ENDS, {"stored": W.T, "column": B[:, None], "flat": [2]})


def in_a_branch():
    taken = body([constant("B", B), *linear(y="found")], {}, {"found": None}, {"W": W})
    other = body([node("Identity", ["X"], ["same"])], {}, {"same": None})
    return model_of([node("If", ["yes"], ["Y"], then_branch=taken, else_branch=other)], *ENDS, {"yes": True})


def read_by_a_loop_from_outside():
    steps = [node("Identity", ["go"], ["again"]), *linear(y="part"), node("Add", ["sum", "part"], ["more"])]
    inputs = [value("i", [], TensorProto.INT64), value("go", [], TensorProto.BOOL), value("sum", None)]
    loop = body(steps, inputs, [value("again", [], TensorProto.BOOL), value("more", None)])
    nodes = [node("Loop", ["trips", "yes", "zero"], ["twice"], body=loop), node("Mul", ["twice", "half"], ["Y"])]
    stored = {"W": W, "B": B, "trips": 2, "yes": True, "zero": np.float32(0), "half": np.float32(0.5)}
    return model_of(nodes, *ENDS, stored)


def in_a_function_called_twice():
    nodes = [constant("W", W), node("Constant", [], ["B"]), *linear("x", "y")]
    nodes[1].attribute.append(onnx.AttributeProto(name="value", ref_attr_name="bias", type=onnx.AttributeProto.TENSOR))
    bias = helper.make_attribute("bias", numpy_helper.from_array(B))
    layer = helper.make_function("local", "Layer", ["x"], ["y"], nodes, [helper.make_opsetid("", 17)], [], [bias])
    calls = [node("Layer", ["X"], [name], domain="local") for name in "ab"]
    return model_of([*calls, node("Mean", ["a", "b"], ["Y"])], *ENDS, domains={"local": 1}, functions=[layer])


@pytest.mark.parametrize(
    "build",
    [
        in_initializers,
        in_typed_fields,
        in_constant_nodes,
        in_attributes,
        also_listed_as_inputs,
        behind_a_transpose_and_a_reshape,
        in_a_branch,
        read_by_a_loop_from_outside,
        in_a_function_called_twice,
    ],
)
def test_one_linear_layer_trains_alike_wherever_its_weights_are(bench, build):
    def loss(weights, batch):
        return (batch["X"] @ weights["W"] + weights["B"] - batch["target"]).square().mean()

    model = build()
    job = bench.train(model, DATA, **SPEC)

    wanted, _ = plain_torch.train(in_initializers(), DATA, loss, sgd)
    np.testing.assert_allclose(predict(job.model, DATA), DATA["X"] @ wanted["W"] + wanted["B"], atol=1e-5)
    assert without_numbers(job.model) == without_numbers(model)
    assert len(job.result.trained_weights) == 2


def test_both_branches_train_when_the_data_picks_between_them(bench):
    def loss(weights, batch):
        matrix = weights["up"] if batch["X"].sum() > 0 else weights["down"]
        return (batch["X"] @ matrix - batch["target"]).square().mean()

    stored = {"up": W, "down": -W}
    branches = [body([node("MatMul", ["X", "W"], ["y"])], {}, {"y": None}, {"W": each}) for each in stored.values()]
    nodes = [
        node("ReduceSum", ["X"], ["sum"], keepdims=0),
        node("Greater", ["sum", "zero"], ["positive"]),
        node("If", ["positive"], ["Y"], "choice", then_branch=branches[0], else_branch=branches[1]),
    ]
    job = bench.train(model_of(nodes, *ENDS, {"zero": np.float32(0)}), DATA, batch_size=4, compile="on", **SPEC)

    wanted, _ = plain_torch.train(model_of([], {}, {}, stored), DATA, loss, sgd, batch_size=4)
    found = {each.name: numpy_helper.to_array(each.g.initializer[0]) for each in job.model.graph.node[2].attribute}
    np.testing.assert_allclose([found["then_branch"], found["else_branch"]], list(wanted.values()), atol=1e-5)
    assert "'choice'" in job.warnings["not_compiled"]


def test_weights_of_one_name_go_back_to_their_places_in_a_file_exported_for_training(bench):
    """The job reads the file without BatchNorm's further outputs, and writes into the file with them."""
    branches = [body([node("MatMul", ["normal", "W"], ["y"])], {}, {"y": None}, {"W": each}) for each in (W, -W)]
    ones, zeros = np.ones(4, np.float32), np.zeros(4, np.float32)
    stored = {"scale": ones, "shift": zeros, "mean": zeros, "variance": ones, "zero": np.float32(0)}
    nodes = [
        node("BatchNormalization", ["X", *list(stored)[:4]], ["normal", "new_mean", "new_variance"], training_mode=1),
        node("ReduceSum", ["X"], ["sum"], keepdims=0),
        node("Greater", ["sum", "zero"], ["positive"]),
        node("If", ["positive"], ["Y"], then_branch=branches[0], else_branch=branches[1]),
    ]
    model = model_of(nodes, *ENDS, stored)
    job = bench.train(model, DATA, batch_size=4, **SPEC)

    assert without_numbers(job.model) == without_numbers(model)
    for before, after in zip(model.graph.node[3].attribute, job.model.graph.node[3].attribute, strict=True):
        assert before.g.initializer[0] != after.g.initializer[0]


def test_a_tied_table_is_one_parameter(bench, mode):
    def loss(weights, batch):
        logits = weights["table"][batch["token"]] @ weights["table"].T
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["target"].flatten())

    nodes = [
        node("Gather", ["table", "token"], ["vector"]),
        node("Transpose", ["table"], ["head"]),
        node("MatMul", ["vector", "head"], ["Y"]),
    ]
    model = model_of(
        nodes, [value("token", ["N", 6], TensorProto.INT64)], {"Y": ["N", 6, 6]}, {"table": random(0, 6, 3)}
    )
    tokens = np.random.default_rng(0).integers(6, size=(40, 6))
    data = {"token": tokens, "target": np.where(tokens == 0, -100, (tokens + 1) % 6)}
    job = bench.train(model, data, compile=mode, absent_classes="forget", **SPEC)

    plain_torch.assert_same(job, plain_torch.train(model, data, loss, sgd)[0])


def test_half_precision_trains_in_single_and_is_written_as_half(bench, mode):
    model, data = models.mlp(dtype=np.float16), models.regression()
    data["X"] = data["X"].astype(np.float16)
    job = bench.train(model, data, optimizer={"learning_rate": 1e-4}, epochs=30, shuffle=False, compile=mode)

    # Steps this small would mostly be rounded away in half precision.
    wanted, _ = plain_torch.train(model, data, plain_torch.mse, lambda w: torch.optim.Adam(w.values(), 1e-4), epochs=30)
    plain_torch.assert_same(job, wanted, tolerance=5e-4)
    assert without_numbers(job.model) == without_numbers(model)


def test_double_precision_stays_double(bench, mode):
    model, data = models.mlp(dtype=np.float64), models.regression()
    job = bench.train(model, data, compile=mode, **SPEC)

    for name, wanted in plain_torch.train(model, data, plain_torch.mse, sgd)[0].items():
        np.testing.assert_allclose(models.initializers(job.model)[name], wanted, rtol=1e-11)


def test_a_function_called_with_different_weights_keeps_them_apart():
    model = in_a_function_called_twice()
    model.graph.node[0].attribute.append(helper.make_attribute("bias", numpy_helper.from_array(-B)))

    assert sorted(each.shape for each in lower(model).stored.values()) == [(2,), (2,), (4, 2)]


@pytest.mark.slow
def test_one_weight_above_2_gb_trains_and_comes_back(service, tmp_path):
    rows, width = 4_500_000, 128
    table = np.memmap(tmp_path / "table.data", np.float32, "w+", shape=(rows, width))
    table[-1], table[5] = 1, 7
    table.flush()
    ends = ([value("id", ["N"], TensorProto.INT64)], {"Y": ["N", width]})
    model = model_of([node("Gather", ["table", "id"], ["Y"])], *ends)
    stored = model.graph.initializer.add(name="table", data_type=TensorProto.FLOAT, dims=table.shape)
    stored.data_location = TensorProto.EXTERNAL
    stored.external_data.add(key="location", value="table.data")
    with (tmp_path / "table.data").open("rb") as side:
        parts = {"file": ("m.onnx", model.SerializeToString()), "external_data": ("table.data", side)}
        uploaded = service.http.post("/v1/models", files=parts, timeout=900).json()
    data = {"id": np.array([rows - 1]), "target": np.full((1, width), 3, np.float32)}
    spec = {"optimizer": {"kind": "sgd", "learning_rate": width / 4}, "epochs": 1}
    job = service.wait(service.submit(uploaded["id"], data, **spec))
    assert job["status"] == "succeeded", job["error"]

    with service.http.stream("GET", f"/v1/jobs/{job['id']}/model") as answer, (tmp_path / "r.zip").open("wb") as file:
        file.writelines(answer.iter_bytes())
    shutil.unpack_archive(tmp_path / "r.zip", tmp_path / "result")
    session = onnxruntime.InferenceSession(tmp_path / "result" / "model.onnx")
    (found,) = session.run(None, {"id": np.array([rows - 1, 5])})
    np.testing.assert_allclose(found, [[2] * width, [7] * width])
    for kind, name in (("jobs", job["id"]), ("models", uploaded["id"]), ("models", job["result"]["model_id"])):
        service.http.delete(f"/v1/{kind}/{name}")
    shutil.rmtree(tmp_path)
