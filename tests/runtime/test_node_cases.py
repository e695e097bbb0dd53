import pytest

from onnxfit.runtime.values import Unsupported
from tests.runtime.node_cases import is_listed, node_cases

# Cases that are refused although their operators are registered and their types supported, as patterns under a reason.
REFUSED = {}
# Cases whose expected values cannot be held against any runtime. They are not run.
NOT_COMPARABLE = {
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
        if case.is_covered():
            raise
