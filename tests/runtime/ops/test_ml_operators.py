import numpy as np
import pytest
import torch

from onnxfit.graph.lowering import lower
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.ops.ml.features import feature_vectorizer, normalizer, scaler
from onnxfit.runtime.ops.ml.models import linear_regressor
from tests.runtime.ops.forms.ml_forms import ML_FORMS, TRANSFORMS, forms_on_special_values, ml, weights
from tests.runtime.ops.forms.one_node import assert_same, floats, run_onnxfit, run_onnxruntime


@pytest.mark.parametrize("form", [*ML_FORMS, *forms_on_special_values()], ids=lambda form: form[0].graph.name)
def test_operator_matches_onnxruntime(form):
    # onnxruntime's probit loses digits around 0.5.
    is_probit = any(each.s == b"PROBIT" for each in form[0].graph.node[0].attribute)
    assert_same(run_onnxfit(*form), run_onnxruntime(*form), atol=1e-3 if is_probit else 1e-5)


def test_text_labels_are_refused_only_when_they_are_read():
    model, feeds = ml("LinearClassifier", floats(5, 4), n_outputs=2, classlabels_strings=["a", "b"], **weights(2))
    with pytest.raises(NodeFailed, match="text labels"):
        run_onnxfit(model, feeds)
    scores = OnnxModule(lower(model).pruned(["y1"]))({"x0": torch.from_numpy(feeds["x0"])})["y1"]
    assert_same(scores.numpy(), run_onnxruntime(model, feeds)[1])


def test_probit_of_one_row_for_two_classes_is_refused():
    form = ml(
        "LinearClassifier", floats(4), n_outputs=2, classlabels_ints=[0, 1], post_transform="PROBIT", **weights(1)
    )
    with pytest.raises(NodeFailed, match="PROBIT on one row"):
        run_onnxfit(*form)


def test_forbidden_unknown_category_does_not_pass_for_a_number():
    (encoded,) = run_onnxfit(*ml("OneHotEncoder", np.int64([1, 7]), cats_int64s=[0, 1], zeros=0))
    assert_same(encoded, np.float32([[0, 1], [np.nan, np.nan]]))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_every_transform_passes_gradients_to_the_weights(transform):
    arrays = [np.vstack([floats(3, 4), np.zeros((1, 4))]), floats(12) / 30, [0.5, 0.3, 0.8]]
    inputs = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in arrays]
    assert torch.autograd.gradcheck(lambda *each: linear_regressor(*each, targets=3, post_transform=transform), inputs)


@pytest.mark.filterwarnings("ignore:Input #0 requires gradient and is not a double")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: scaler(x, offset=[1, 2, 3], scale=[0.5, 2, -1]),
        lambda x: feature_vectorizer(x, x, inputdimensions=[2, 4]),
        *(lambda x, norm=norm: normalizer(x, norm=norm) for norm in ("MAX", "L1", "L2")),
    ],
)
def test_operator_with_single_precision_results_has_the_right_gradient(function):
    x = torch.tensor([[1.0, -2.0, 0.5], [0.3, 1.5, -0.7]], requires_grad=True)
    assert torch.autograd.gradcheck(function, [x], eps=1e-2, atol=1e-3)
    assert torch.func.grad(lambda x: function(x).sum())(torch.zeros(2, 3)).isfinite().all()
