import numpy as np
import pytest

from onnxfit.runtime.interpreter import NodeFailed
from tests.runtime.ops.forms.fused_forms import FUSED_FORMS, fused
from tests.runtime.ops.forms.one_node import assert_same, floats, run_onnxfit, run_onnxruntime

PROJECTED = floats(2, 3, 4), floats(4, 12), floats(12)


@pytest.mark.parametrize("form", FUSED_FORMS, ids=lambda form: form[0].graph.name)
def test_operator_matches_onnxruntime(form):
    assert_same(run_onnxfit(*form), run_onnxruntime(*form))


@pytest.mark.parametrize("penalty", [-10000.0, float(np.finfo(np.float32).min)])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_query_that_sees_only_padding_matches_onnxruntime(penalty, unidirectional):
    mask = np.int32([[0, 0, 0], [0, 1, 1]])
    form = fused("Attention", *PROJECTED, mask, num_heads=2, unidirectional=unidirectional, mask_filter_value=penalty)
    assert_same(run_onnxfit(*form), run_onnxruntime(*form), atol=5e-3)  # onnxruntime rounds the scores beside -10000


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (fused("Attention", *PROJECTED, num_heads=2, do_rotary=1), "do_rotary"),
        (fused("Attention", *PROJECTED, np.ones((2, 1, 3, 3), np.int32), num_heads=2), "a mask of shape"),
        (fused("MultiHeadAttention", floats(1, 3, 2, 3, 4), num_heads=2), "packed keys"),
        (
            fused("MultiHeadAttention", floats(1, 2, 4), *floats(2, 1, 3, 4), num_heads=2, unidirectional=1),
            "different lengths",
        ),
        (fused("FusedGemm", floats(2, 2), floats(2, 2), activation="Sine"), "the activation 'Sine'"),
    ],
)
def test_form_that_is_not_implemented_is_refused_by_name(form, reason):
    with pytest.raises(NodeFailed, match=f"does not support .*{reason}"):
        run_onnxfit(*form)
