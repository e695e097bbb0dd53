"""A spec is read in the API's own process, so a small one must not cost much."""

import difflib
import json

import pytest

from onnxfit.errors import InvalidSpec
from onnxfit.spec import JobSpec
from onnxfit.spec.reading import read_spec

IDS = {"model_id": "model_1", "dataset_id": "data_1"}


@pytest.mark.parametrize(("levels", "cause"), [(500, "more than 40 levels"), (100_000, "not valid JSON|40 levels")])
def test_deep_nesting_is_refused(levels, cause):
    with pytest.raises(InvalidSpec, match=cause):
        read_spec(JobSpec, b'{"name": %b}' % (b"[" * levels + b"]" * levels))


def test_a_constant_may_have_as_many_axes_as_an_array():
    value = json.loads("[" * 32 + "1" + "]" * 32)
    assert read_spec(JobSpec, json.dumps(IDS | {"inputs": {"x": {"value": value}}}).encode()).inputs["x"].value == value


@pytest.mark.parametrize("name", ["epoch{}", "e" * 100 + "{}"], ids=["short", "alike when cut"])
def test_only_the_first_unknown_fields_are_looked_into(monkeypatch, name):
    looked_up = []
    monkeypatch.setattr(difflib, "get_close_matches", lambda key, *_, **__: looked_up.append(key))
    with pytest.raises(InvalidSpec, match="no such field"):
        read_spec(JobSpec, json.dumps(IDS | {name.format(number): 1 for number in range(5000)}).encode())
    assert len(looked_up) == 10
