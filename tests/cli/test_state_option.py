"""`--state` becomes the spec's field."""

import pytest

from onnxfit.cli.specs import compose, state_given
from onnxfit.errors import InvalidInput


@pytest.mark.parametrize(
    ("given", "spec"),
    [(None, {}), (["none"], {"state": {}}), (["h.1=hn", "c=cn"], {"state": {"h.1": "hn", "c": "cn"}})],
)
def test_pairs_none_and_nothing(given, spec):
    assert compose(None, {"state": state_given(given)}, None) == spec


def test_a_name_alone_is_refused():
    with pytest.raises(InvalidInput, match="--state 'h'"):
        state_given(["h"])
