"""What training needs of every registered operator: gradients, tracing, batching, half precision and any device."""

from contextlib import contextmanager

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from tests.runtime.ops.forms.examples import examples_of, registered_kinds
from tests.runtime.ops.forms.node_cases import is_listed

RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
TREES = {"ai.onnx.ml.TreeEnsemble", "ai.onnx.ml.TreeEnsembleClassifier", "ai.onnx.ml.TreeEnsembleRegressor"}
NOT_DIFFERENTIABLE = {
    "only its leaf values have a gradient, which test_trees_and_svms checks": TREES,
    "its results are never double, and tests/training/solving checks how it trains": {"ai.onnx.ml.SVMClassifier"},
    "its results are drawn at random": RANDOM,
    "it takes only sizes and settings": {"BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"},
    "it rounds, or takes integers": {"ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QuantizeLinear"},
    "it encodes categories": {"ai.onnx.ml.Binarizer", "ai.onnx.ml.LabelEncoder", "ai.onnx.ml.OneHotEncoder"},
    "its results are never double, so test_ml_operators checks it in single precision": {
        *("ai.onnx.ml.FeatureVectorizer", "ai.onnx.ml.Normalizer", "ai.onnx.ml.Scaler"),
    },
    "it takes no tensor": {"SequenceEmpty"},
    "its results are integers or Booleans": {
        *("And", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual", "Not", "Or", "Xor"),
        *("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
        *("OptionalHasElement", "SequenceLength"),
        *("ArgMax", "ArgMin", "NonZero", "Shape", "Size"),
    },
    "its results do not vary smoothly with any input": {"BitCast", "ConstantOfShape", "EyeLike", "Hardmax"},
}
NOT_TRACEABLE = {
    "onnxruntime walks the trees, on the host": TREES,
    "two runs cannot be compared, so test_random_numbers.py traces and maps it": RANDOM,
    "the shape of its result depends on the data": {"Compress", "NonZero", "Range", "Unique"},
}
# Single forms, as patterns for the names of examples.
FORMS_NOT_TRACEABLE = {
    "torch's gradient of a scattered product looks for zeros in the data": ["scatter*_mul*"],
}


def kinds_except(*exceptions):
    left_out = {kind for reasons in exceptions for kinds in reasons.values() for kind in kinds}
    return [kind for kind in registered_kinds() if kind not in left_out]


@contextmanager
def naming(example):
    try:
        yield
    except Exception as error:
        error.add_note(f"in the example {example.name!r}")
        raise


def as_function_of_floats(function, tensors, dtype):
    """A function from the float inputs to one vector of all outputs of this type, and those inputs."""
    leaves, structure = tree_flatten(tensors)

    def of_floats(*floats):
        supply = iter(floats)
        inputs = [next(supply) if leaf.is_floating_point() else leaf for leaf in leaves]
        outputs = function(tree_unflatten(inputs, structure))
        return torch.cat([torch.zeros(0, dtype=dtype), *(each.reshape(-1) for each in outputs if each.dtype == dtype)])

    return of_floats, [leaf for leaf in leaves if leaf.is_floating_point()]


def nudged(tensor):
    """Off the ties and kinks that the standard's cases aim at."""
    return tensor * (1 - 1e-2 * torch.rand_like(tensor)) + 1e-3 * torch.rand_like(tensor)


@pytest.mark.parametrize("kind", kinds_except(NOT_DIFFERENTIABLE))
def test_gradient_matches_finite_differences(kind):
    torch.manual_seed(0)
    double, checked = torch.float64, 0
    for example in examples_of(kind, most=12):
        with naming(example):
            function, floats = as_function_of_floats(example.function(double), example.tensors(double), double)
            floats = [nudged(each).requires_grad_() for each in floats]
            if floats and function(*floats).numel():
                torch.autograd.gradcheck(function, floats, fast_mode=True)
                checked += function(*floats).requires_grad
    assert checked, f"{kind} needs one of FURTHER_EXAMPLES with a gradient, or a place in NOT_DIFFERENTIABLE"


def test_every_operator_has_an_example():
    assert [kind for kind in registered_kinds() if not examples_of(kind)] == []


def with_gradients(function):
    def step(tensors):
        of_floats, floats = as_function_of_floats(function, tensors, torch.float32)
        if not floats:
            return function(tensors), ()
        return function(tensors), torch.func.grad(lambda each: of_floats(*each).sum())(floats)

    return step


@pytest.mark.parametrize("kind", kinds_except(NOT_TRACEABLE))
@pytest.mark.slow
def test_forward_and_backward_trace_without_seeing_the_data(kind):
    for example in examples_of(kind, most=2):
        if is_listed(example.name, FORMS_NOT_TRACEABLE):
            continue
        with naming(example):
            step, tensors = with_gradients(example.function()), example.tensors()
            traced = make_fx(step, tracing_mode="fake", _allow_non_fake_inputs=True)(tensors)
            assert "_local_scalar_dense" not in traced.code
            torch.testing.assert_close(traced(tensors), step(tensors), equal_nan=True)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("kind", kinds_except(NOT_TRACEABLE))
def test_vmap_gives_each_row_the_result_that_it_has_alone(kind):
    for example in examples_of(kind, most=6):
        function, tensors = example.function(), example.tensors()
        if tree_leaves(tensors):
            with naming(example):
                batched = torch.func.vmap(function)(tree_map(lambda each: torch.stack([each, each]), tensors))
                torch.testing.assert_close([each[1] for each in batched], function(tensors), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", kinds_except(NOT_TRACEABLE))
def test_results_are_made_on_the_device_of_the_inputs(kind):
    device = torch.device("meta")
    for example in examples_of(kind, most=2):
        with naming(example):
            outputs = example.function(device=device)(tree_map(lambda each: each.to(device), example.tensors()))
            assert {each.device for each in outputs} <= {device}


@pytest.mark.parametrize("kind", kinds_except(NOT_DIFFERENTIABLE))
def test_every_float_type_runs_and_leaves_the_inputs_unchanged(kind):
    for example in examples_of(kind, most=3):
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            with naming(example):
                tensors = example.tensors(dtype)
                example.function(dtype)(tensors)
                torch.testing.assert_close(tensors, example.tensors(dtype), rtol=0, atol=0)
