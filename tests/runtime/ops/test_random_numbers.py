import numpy as np
import pytest
import torch
from onnx import TensorProto
from torch.fx.experimental.proxy_tensor import make_fx

from tests.runtime.ops.forms.examples import examples_of
from tests.runtime.ops.forms.one_node import Constant, one_node, run_onnxfit, run_onnxruntime

MANY = 20_000
LIKE = np.zeros(MANY, np.float32)
LOGITS = np.float32([[0, 1, -np.inf, 2], [3, -np.inf, 0, -np.inf]])
FORMS = {
    "RandomNormal": ([], {"shape": [MANY], "mean": 2.0, "scale": 0.5, "dtype": TensorProto.DOUBLE}),
    "RandomNormalLike": ([Constant(LIKE)], {"mean": -1.0, "scale": 0.3}),
    "RandomUniform": ([], {"shape": [MANY], "low": -1.0, "high": 0.5}),
    "RandomUniformLike": ([LIKE.astype(np.int64)], {"low": 2.0, "high": 3.0, "dtype": TensorProto.FLOAT}),
    "Multinomial": ([LOGITS], {"sample_size": MANY}),
}
KINDS = [*FORMS, "Bernoulli"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("kind", FORMS)
def test_draws_are_distributed_as_those_of_onnxruntime(kind):
    inputs, attributes = FORMS[kind]
    model = one_node(kind, inputs, opset=15, seed=1.0, **attributes)
    (found,), (expected,) = run_onnxfit(*model), run_onnxruntime(*model)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(found, axis=-1), statistic(expected, axis=-1), atol=0.04)


def test_multinomial_never_draws_an_impossible_class():
    (found,) = run_onnxfit(*one_node("Multinomial", [LOGITS], opset=7, sample_size=MANY))
    assert [set(row) for row in found] == [{0, 1, 3}, {0, 2}]


def test_bernoulli_gives_one_with_the_given_chance():
    chances = np.float32([0, 0.2, 1])
    (found,) = run_onnxfit(*one_node("Bernoulli", [np.tile(chances, (MANY, 1))], opset=15, dtype=TensorProto.BOOL))
    assert found.dtype == bool
    np.testing.assert_allclose(found.mean(0), chances, rtol=0.05)


@pytest.mark.parametrize("kind", KINDS)
def test_a_traced_step_draws_afresh_and_follows_the_seed(kind):
    (example,) = examples_of(kind, most=1)
    function, tensors = example.function(), example.tensors()
    traced = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(tensors)

    def draws(run):
        torch.manual_seed(1)
        return torch.stack([run(tensors)[0] for _ in range(20)])

    torch.testing.assert_close(draws(traced), draws(function))
    assert len(draws(traced).unique(dim=0)) > 1


@pytest.mark.parametrize("kind", KINDS)
def test_each_group_under_vmap_has_its_own_draws(kind):
    (example,) = examples_of(kind, most=1)
    function, tensors = example.function(), example.tensors()
    (found,) = torch.func.vmap(lambda _: function(tensors), randomness="different")(torch.zeros(20))
    assert len(found.unique(dim=0)) > 1


@pytest.mark.parametrize("kind", KINDS)
def test_draws_are_made_on_the_device(kind):
    (example,), device = examples_of(kind, most=1), torch.device("meta")
    (found,) = example.function(device=device)({name: each.to(device) for name, each in example.tensors().items()})
    assert found.device == device
