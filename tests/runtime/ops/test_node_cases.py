import pytest

from onnxfit.runtime.values import Unsupported
from tests.runtime.ops.forms.node_cases import is_listed, node_cases

PACKED_IN_WORDS = ["3bit", "empty", "empty_rows", "rows_5bit", "ternary"]
# Cases that are refused, as patterns under a reason. One needs a place here if its operators are registered and its
# types supported, or if it counts towards the share that must pass.
REFUSED = {
    "an optimizer's update is no part of a model": ["adagrad*", "adam*", "*momentum*"],
    "no gradient passes through it, so it is left to onnxruntime": ["tfidfvectorizer_*"],
    "it only unpacks quantised weights, which cannot be trained": ["dequantizepacked_*"],
    "it computes in uint32, which torch has no arithmetic for": [f"pack_{form}_expanded" for form in PACKED_IN_WORDS],
}
# Cases whose expected values cannot be held against any runtime. They are not run.
NOT_COMPARABLE = {
    "it expects the numbers that NumPy's generator draws": ["bernoulli*"],
    "it expects the mask that NumPy's generator draws": [
        "training_dropout",
        "training_dropout_default*",
        "training_dropout_mask",
    ],
    "onnxruntime, the judge, leaves dilation out of a pool's SAME padding": ["averagepool_1d_dilations_same_*"],
    "onnxruntime, the judge, does not count what ceil_mode adds as padding": [
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    ],
}


@pytest.mark.parametrize(
    "case", [case for case in node_cases() if not is_listed(case.name, NOT_COMPARABLE)], ids=lambda case: case.name
)
def test_case_gives_the_expected_result_or_is_refused_for_a_known_reason(case):
    if is_listed(case.name, REFUSED):
        with pytest.raises(Unsupported):
            case.check()
        return
    try:
        case.check()
    except Unsupported:
        if case.is_covered() or case.counts():
            raise


def test_at_least_nine_in_ten_cases_with_a_float_output_pass():
    """The test above holds every one of them that is in neither list to pass."""
    names = [case.name for case in node_cases() if case.counts()]
    listed = [name for name in names if is_listed(name, REFUSED | NOT_COMPARABLE)]
    assert len(listed) <= 0.1 * len(names)
