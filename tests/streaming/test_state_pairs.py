"""Which inputs and outputs are taken for a state by their names."""

import pytest

from onnxfit.data.columns import ColumnDataset
from onnxfit.graph.files import OnnxFile
from onnxfit.planning.state_pairs import state_pairs
from onnxfit.spec import JobSpec
from tests.models import model_of, node, random


def found(tmp_path, inputs, outputs, columns=(), widths=(3, 3)):
    nodes = [node("Identity", [inputs[0]], [name]) for name in outputs]
    model = model_of(nodes, dict.fromkeys(inputs, ("N", widths[0])), dict.fromkeys(outputs, ("N", widths[1])))
    dataset = ColumnDataset({name: random(0, 2, 3) for name in ("target", *columns)})
    return state_pairs(JobSpec(model_id="model", dataset_id="data"), OnnxFile(model, tmp_path), dataset)


@pytest.mark.parametrize(
    "pairs",
    [
        {"h": "hn", "c": "cn"},
        {"h0": "hn", "c0": "cn"},
        {"h_0": "h_n", "c_0": "c_n"},
        {"h0": "h1", "c0": "c1"},
        {"h0": "hn0", "h1": "hn1"},
        {"h0": "h0_out", "h1": "h1_out"},
        {"state": "stateN"},
        {"recurrent_in": "recurrent_out"},
        {"x_in": "x_out"},
        {"state_in_0": "state_out_0", "state_in_1": "state_out_1"},
        {"in_cache0": "out_cache0", "in_cache1": "out_cache1"},
        {"conv_cache": "conv_cache_out", "tra_cache": "tra_cache_out"},
        {"cached_key_0": "new_cached_key_0"},
        {"prevState:0": "nextState:0"},
        {"hidden.1": "hidden"},
        {"r1i": "r1o", "r2i": "r2o"},
    ],
    ids=str,
)
def test_usual_names_are_paired_in_any_order(tmp_path, pairs):
    assert found(tmp_path, ["input", *pairs], ["output", *reversed(pairs.values())]) == pairs


@pytest.mark.parametrize(
    ("inputs", "outputs", "columns"),
    [
        (["x", "input_1"], ["y", "output_1"], []),
        (["x_in"], ["x_out"], []),
        (["x_in", "extra"], ["x_out"], ["x_in"]),
        (["x", "h"], ["h_out", "new_h"], []),
        (["x", "h", "c"], ["y", "hn", "cn"], ["h"]),
        (["input_ids", "past_key_values.0.key"], ["logits", "present.0.key"], []),
        (["input_ids", "past_0"], ["logits", "present_0"], []),
    ],
    ids=str,
)
def test_names_that_leave_doubt_are_not(tmp_path, inputs, outputs, columns):
    assert found(tmp_path, inputs, outputs, columns) == {}


def test_shapes_must_agree_too(tmp_path):
    assert found(tmp_path, ["x", "h"], ["y", "hn"], widths=(3, 4)) == {}


def test_a_denoisers_audio_is_no_state(tmp_path):
    assert found(tmp_path, ["audio_in", "state_in"], ["audio_out", "state_out"]) == {"state_in": "state_out"}
