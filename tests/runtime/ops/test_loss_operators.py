from itertools import product

import numpy as np
import pytest

from tests.runtime.ops.forms.one_node import assert_matches_onnxruntime, floats


@pytest.mark.parametrize(("kind", "n_outputs"), [("NegativeLogLikelihoodLoss", 1), ("SoftmaxCrossEntropyLoss", 2)])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_losses_match_onnxruntime(kind, n_outputs, reduction):
    for extra, weights, ignored in product([(), (2, 3)], [[], [np.abs(floats(4))]], [None, 1, -100]):
        target = np.random.default_rng(0).integers(0, 4, (5, *extra))
        target[0] = ignored or 0
        node = {"opset": 13, "n_outputs": n_outputs, "reduction": reduction, "ignore_index": ignored}
        assert_matches_onnxruntime(kind, [floats(5, 4, *extra), target, *weights], **node)
