from itertools import product

import numpy as np
import pytest

from onnxfit.runtime.interpreter import NodeFailed
from tests.runtime.ops.forms.one_node import Constant, assert_matches_onnxruntime, floats, one_node, run_onnxfit


def scalar(number):
    return None if number is None else Constant(np.array(number, np.float32 if isinstance(number, float) else np.int64))


@pytest.mark.parametrize(("parts", "inverse", "onesided"), [*product([1, 2], [0, 1], [0]), (1, 0, 1)])
def test_dft_matches_onnxruntime_on_any_axis_and_at_any_length(parts, inverse, onesided):
    x, node = floats(2, 5, 8, parts), {"inverse": inverse, "onesided": onesided, "atol": 1e-4}
    for length, axis in product([None, 4, 7, 12], [1, -2]):
        assert_matches_onnxruntime("DFT", [x, scalar(length)], opset=17, axis=axis, **node)
        assert_matches_onnxruntime("DFT", [x, scalar(length), scalar(axis)], opset=20, **node)
    for opset in (17, 20):
        assert_matches_onnxruntime("DFT", [x], opset=opset, **node)


@pytest.mark.parametrize(("bins", "length"), [(5, None), (5, 8), (5, 9), (7, None), (7, 13)])
def test_the_inverse_of_a_one_sided_transform_matches_onnxruntime(bins, length):
    inputs = [floats(2, bins, 2), scalar(length)]
    assert_matches_onnxruntime("DFT", inputs, opset=20, inverse=1, onesided=1, atol=1e-4)


def test_an_inverse_that_would_cut_or_pad_a_one_sided_spectrum_is_refused():
    with pytest.raises(NodeFailed, match="length does not fit the spectrum"):
        run_onnxfit(*one_node("DFT", [floats(1, 5, 2), scalar(4)], opset=17, inverse=1, onesided=1))


def test_a_one_sided_transform_of_a_complex_signal_is_refused():
    with pytest.raises(NodeFailed, match="does not support a one-sided transform"):
        run_onnxfit(*one_node("DFT", [floats(1, 4, 2)], opset=17, onesided=1))


@pytest.mark.parametrize(("parts", "onesided"), [((), 1), ((1,), 1), ((1,), 0), ((2,), 0)])
def test_stft_matches_onnxruntime(parts, onesided):
    for step, (window, length) in product([1, 3], [(floats(6), None), (None, 8), (floats(7), 7)]):
        inputs = [floats(2, 20, *parts), scalar(step), window, scalar(length)]
        assert_matches_onnxruntime("STFT", inputs, opset=17, onesided=onesided, atol=1e-4)


@pytest.mark.parametrize("kind", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows_match_onnxruntime(kind):
    for size, periodic in product([2, 9, 400], [0, 1]):
        assert_matches_onnxruntime(kind, [scalar(size)], opset=17, periodic=periodic)


def test_mel_filters_match_onnxruntime():
    for settings in product([3, 80], [16, 400, 511], [16_000, 22_050], [0.0, 125.0], [3800.0, 7600.0]):
        assert_matches_onnxruntime("MelWeightMatrix", list(map(scalar, settings)), opset=17)
