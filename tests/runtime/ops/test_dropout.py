import numpy as np
import pytest
import torch
from torch.func import vmap
from torch.testing import assert_close

from onnxfit.graph.lowering import lower
from onnxfit.runtime.module import OnnxModule
from tests.runtime.ops.forms.one_node import Constant, one_node

ONES = np.ones(4000, np.float32)
QUARTER = Constant(np.float32(0.25))
FORMS = [
    ([ONES], {"opset": 8, "ratio": 0.25}, torch.float32),
    ([ONES], {"opset": 10, "ratio": 0.25}, torch.bool),
    ([ONES, QUARTER], {"opset": 12, "seed": 3}, torch.bool),
    ([ONES, QUARTER, Constant(np.False_)], {"opset": 22}, torch.bool),
]


def dropout(inputs, **node):
    torch.manual_seed(0)
    return OnnxModule(lower(one_node("Dropout", inputs, **node)[0]))


def run(module):
    return list(module({"x0": torch.from_numpy(ONES)}).values())


@pytest.mark.parametrize(("inputs", "node", "mask_type"), FORMS)
def test_inference_keeps_everything(inputs, node, mask_type):
    y, mask = run(dropout(inputs, n_outputs=2, **node))
    assert_close(y, torch.ones(len(ONES)))
    assert_close(mask, torch.ones(len(ONES), dtype=mask_type))


@pytest.mark.parametrize(("inputs", "node", "mask_type"), FORMS)
def test_training_drops_the_ratio_and_scales_the_rest(inputs, node, mask_type):
    y, mask = run(dropout(inputs, n_outputs=2, **node).train())
    assert mask.dtype == mask_type
    assert mask.float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert_close(y, mask / 0.75)


def test_training_mode_in_the_file_drops_half_by_default():
    (y,) = run(dropout([ONES, None, Constant(np.True_)], opset=13))
    assert set(y.tolist()) == {0, 2}


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_groups_under_vmap_get_their_own_masks(n_outputs):
    module = dropout([ONES], opset=13, n_outputs=n_outputs).train()
    first, second = vmap(lambda x: module({"x0": x})["y0"], randomness="different")(torch.ones(2, len(ONES)))
    assert not torch.equal(first, second)
