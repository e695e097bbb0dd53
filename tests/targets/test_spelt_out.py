"""An activation that the graph spells out gives the loss, and the steps, that its operator would."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests import models
from tests.models import model_of, node, random

X, W = random(0, 40, 4, scale=1), random(1, 4, 3)
LABELS = X[:, :3].argmax(1)
SHIFTED = "m = ReduceMax z; s = Sub z m; e = Exp s; t = ReduceSum e"
ENDINGS = {
    "softmax": ("e = Exp z; t = ReduceSum e; Y = Div e t", "probabilities"),
    "less the maximum": (f"{SHIFTED}; Y = Div e t", "probabilities"),
    "Exp twice": ("e = Exp z; f = Exp z; t = ReduceSum f; Y = Div e t", "probabilities"),
    "by the reciprocal": (f"{SHIFTED}; g = Add t tiny; r = Reciprocal g; Y = Mul r e", "probabilities"),
    "through its logarithm": ("t = ReduceLogSumExp z; s = Sub z t; Y = Exp s", "probabilities"),
    "log-softmax": (f"{SHIFTED}; l = Log t; Y = Sub s l", "log_probabilities"),
    "the maximum added again": (f"{SHIFTED}; l = Log t; a = Add l m; Y = Sub z a", "log_probabilities"),
    "Log of it": (f"{SHIFTED}; p = Div e t; Y = Log p", "log_probabilities"),
    "Log of Softmax": ("p = Softmax z; Y = Log p", "log_probabilities"),
    "sigmoid": ("n = Neg z; e = Exp n; d = Add one e; Y = Div one d", "probabilities"),
    "sigmoid by the reciprocal": ("n = Neg z; e = Exp n; d = Add e one; Y = Reciprocal d", "probabilities"),
    "sigmoid by the odds": ("e = Exp z; d = Add e one; Y = Div e d", "probabilities"),
}


def ending_in(steps, weights, opset):
    nodes = [node("MatMul", ["X", "W"], ["z"])]
    for result, _, op_type, *inputs in map(str.split, steps.split(";")):
        takes_axes = op_type == "ReduceSum" and opset >= 13
        attributes = {"axes": [1]} if op_type.startswith("Reduce") and not takes_axes else {}
        nodes.append(node(op_type, [*inputs, *["axes"] * takes_axes], [result], **attributes))
    stored = {"W": weights, "axes": [1], "one": np.float32(1), "tiny": np.float32(1e-12)}
    return model_of(nodes, {"X": ["N", 4]}, {"Y": ["N", 3]}, stored, opset)


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize("name", ENDINGS)
def test_a_confident_and_wrong_model_gets_the_gradient_of_its_logits(bench, name, opset):
    (steps, holds), is_binary = ENDINGS[name], "sigmoid" in name
    target = np.float32(X[:, :3] > 0) if is_binary else LABELS
    weights = torch.tensor(100 * W, requires_grad=True)  # many probabilities round to 0
    loss = (F.binary_cross_entropy_with_logits if is_binary else F.cross_entropy)(
        torch.tensor(X) @ weights, torch.tensor(target)
    )
    loss.backward()

    spec = {"optimizer": {"kind": "sgd", "learning_rate": 1}, "epochs": 1, "batch_size": 40}
    job = bench.train(ending_in(steps, 100 * W, opset), {"X": X, "target": target}, **spec)

    assert job.spec.losses[0].output_kind == holds
    assert job.result.before.loss == pytest.approx(loss.item(), rel=1e-5)
    np.testing.assert_allclose(100 * W - models.initializers(job.model)["W"], weights.grad, atol=1e-4)


def test_a_sigmoid_inside_the_graph_keeps_a_finite_gradient_when_its_exp_overflows(bench):
    model = ending_in("e = Exp z; d = Add one e; p = Div one d; Y = Add p p", 200 * W, 17)
    weights = torch.tensor(200 * W, requires_grad=True)
    F.mse_loss(2 * (-torch.tensor(X) @ weights).sigmoid(), torch.tensor(X[:, :3])).backward()

    spec = {"optimizer": {"kind": "sgd", "learning_rate": 100}, "epochs": 1, "batch_size": 40}
    job = bench.train(model, {"X": X, "target": X[:, :3]}, **spec)

    np.testing.assert_allclose(200 * W - models.initializers(job.model)["W"], 100 * weights.grad, atol=1e-3)


@pytest.mark.parametrize("steps", ["Y = Exp z", "e = Exp z; a = Abs z; t = ReduceSum a; Y = Div e t"])
def test_other_uses_of_exp_are_no_probabilities(bench, steps):
    (loss,) = bench.check(
        ending_in(steps, W, 17), {"X": X, "target": np.exp(X[:, :3])}, optimizer={"kind": "adam"}
    ).spec.losses

    assert (loss.kind, loss.output_kind) == ("mse", "values")
