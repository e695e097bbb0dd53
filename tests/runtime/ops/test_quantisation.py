from functools import partial
from itertools import product

import numpy as np
import pytest

from tests.runtime.ops.forms.one_node import assert_matches_onnxruntime, assert_same, floats, one_node, run_onnxfit

assert_exact = partial(assert_matches_onnxruntime, rtol=0, atol=0)
GRANULARITIES = [((), {}), ((1,), {}), ((7,), {}), ((50,), {"axis": -1}), ((4, 3, 50), {"block_size": 3})]


def levels(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.asarray(np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, True))


def scales(shape, dtype):
    return np.asarray(0.01 + np.abs(floats(*shape)) / 10, dtype)


@pytest.mark.parametrize(("kind", "real"), list(product([np.uint8, np.int8, np.int16], [np.float32, np.float16])))
def test_quantize_rounds_exactly_as_onnxruntime(kind, real):
    for shape, node in GRANULARITIES:
        scale = scales(shape, real)
        near_ties = (levels(np.int8, 4, 7, 50) + real(0.5)) * scale.flat[0]
        for x in (near_ties, 10 * floats(4, 7, 50, dtype=real)):
            assert_exact("QuantizeLinear", [x, scale, levels(kind, *shape)], opset=21, **node)
            assert_exact("QuantizeLinear", [x, scale], opset=21, **node)


@pytest.mark.parametrize(("kind", "real"), list(product([np.uint8, np.int8, np.int32], [np.float32, np.float16])))
def test_dequantize_is_exactly_that_of_onnxruntime(kind, real):
    for shape, node in GRANULARITIES:
        zero = [] if kind is np.int32 else [levels(kind, *shape)]
        assert_exact("DequantizeLinear", [levels(kind, 4, 7, 50), scales(shape, real), *zero], opset=21, **node)


def test_dynamic_quantisation_is_exactly_that_of_onnxruntime():
    for seed in range(30):
        x = floats(500, seed=seed)
        for form in (x, np.abs(x), -np.abs(x), 0 * x):
            assert_exact("DynamicQuantizeLinear", [form], opset=11, n_outputs=3)


# A mix of signed and unsigned is left out: without VNNI, onnxruntime's sums of pairs saturate.
@pytest.mark.parametrize("kind", [np.uint8, np.int8])
def test_integer_matrix_products_are_exact(kind):
    for zeros in ([], [levels(kind), levels(kind, seed=1)], [levels(kind, 1), levels(kind, 5)]):
        assert_exact("MatMulInteger", [levels(kind, 2, 3, 2000), levels(kind, 2000, 5), *zeros], opset=10)


@pytest.mark.parametrize(
    "node", [{}, {"pads": [1, 0, 2, 1], "dilations": [2, 1]}, {"auto_pad": "SAME_UPPER", "strides": [2, 2]}]
)
def test_integer_convolutions_are_exact_and_pad_with_the_zero_point(node):
    x, weight = levels(np.uint8, 2, 4, 6, 6), levels(np.uint8, 6, 2, 3, 3)
    for zeros in ([], [np.uint8(130), np.uint8(7)]):
        assert_exact("ConvInteger", [x, weight, *zeros], opset=10, group=2, **node)


def test_each_filter_of_an_integer_convolution_may_have_its_own_zero_point():
    x, weight, zeros = levels(np.uint8, 1, 1, 2, 2), levels(np.uint8, 3, 1, 1, 1), levels(np.uint8, 3)
    expected = x * (weight.reshape(3).astype(np.int32) - zeros).reshape(3, 1, 1)
    assert_same(run_onnxfit(*one_node("ConvInteger", [x, weight, None, zeros], opset=10)), [expected])
