from pathlib import Path

from onnxfit.runtime.operator_table import with_current_table

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"


def test_manual_lists_exactly_the_registered_operators():
    page = PAGE.read_text(encoding="utf-8")
    assert page == with_current_table(page), "run `python -m onnxfit.runtime.operator_table docs/operators.md`"
