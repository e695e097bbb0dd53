import json

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnxfit.errors import InvalidInput
from onnxfit.schemas.tasks import Predict
from tests import jobs
from tests.models import mlp, model_of, node, random, value

INT64 = TensorProto.INT64


@pytest.fixture
def ask(tmp_path):
    """Takes the inputs, or a whole body as bytes."""

    def run(model, inputs, max_bytes=2**26):
        (tmp_path / "model").write_bytes(model.SerializeToString())
        body = inputs if isinstance(inputs, bytes) else json.dumps({"inputs": inputs}).encode()
        (tmp_path / "request").write_bytes(body)
        answer = Predict(tmp_path / "model", tmp_path / "request", max_bytes, tmp_path).run()
        return json.loads(answer.read_bytes(), parse_constant=pytest.fail)["outputs"]

    return run


def echo(dtype, shape=("N", 2)):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model_of([node("Identity", ["X"], ["y"])], [value("X", shape, kind)], [value("y", shape, kind)])


def with_batch(model, size):
    for each in (*model.graph.input, *model.graph.output):
        if each.type.tensor_type.shape.dim:
            each.type.tensor_type.shape.dim[0].dim_value = size
    return model


def test_outputs_are_those_of_onnxruntime(ask):
    x = random(0, 7, 10)

    np.testing.assert_allclose(ask(mlp(), {"X": x.tolist()})["output"], jobs.predict(mlp(), {"X": x}), atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "rows"),
    [
        ("int64", [[2**53 + 1, 2.0]]),
        ("uint64", [[2**64 - 1, 0]]),
        ("bool", [[True, 0]]),
        ("float16", [[65504, None]]),
        ("float64", [[1e308, 0.1]]),
        (object, [["", 'é"\n']]),
    ],
)
def test_values_that_fit_their_type_arrive_unchanged(ask, dtype, rows):
    assert ask(echo(dtype), {"X": rows}) == {"y": rows}


@pytest.mark.parametrize(
    ("dtype", "rows", "code", "words"),
    [
        ("int64", [[1, 2], [3, 1.5]], "lossy_cast", "1.5 at [1][1]"),
        ("int64", [[1, None]], "lossy_cast", "null"),
        ("uint8", [[1, 256]], "lossy_cast", "256"),
        ("bool", [[1, 2]], "lossy_cast", "2 at"),
        ("float16", [[1, 65520]], "lossy_cast", "65520"),
        ("float32", [[1, 1e39]], "lossy_cast", "float32"),
        ("float64", [[1, 10**400]], "lossy_cast", "float64"),
        ("float32", [[1, "2"]], "type_mismatch", '"2"'),
        ("float32", {"a": 1}, "type_mismatch", "float32"),
        (object, [["a", 1.5]], "type_mismatch", "1.5"),
        (object, [["a", "\ud800"]], "lossy_cast", "ud800"),
        ("float32", [[1, 2], [3]], "shape_mismatch", "a list of 1 at [1]"),
        ("float32", [[1, [2]]], "shape_mismatch", "ragged"),
        ("float32", [[1, 2, 3]], "shape_mismatch", "[1, 3]"),
        ("float32", [1, 2], "shape_mismatch", "['N', 2]"),
        ("float32", 1, "shape_mismatch", "['N', 2]"),
        ("float32", [[]], "shape_mismatch", "[1, 0]"),
        ("float32", [], "shape_mismatch", "no rows"),
    ],
    ids=lambda each: str(each)[:20].encode(errors="replace").decode(),
)
def test_a_bad_input_is_refused_by_name(ask, dtype, rows, code, words):
    with pytest.raises(InvalidInput) as refused:
        ask(echo(dtype), {"X": rows})

    assert refused.value.code == code
    assert "'X'" in refused.value.detail
    assert words in refused.value.detail


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "`inputs`"),
        (b'{"inputs": {}, "input": 1}', "no field 'input'"),
        (b'{"inputs": {"X": 1, "X": 2}}', "twice"),
        (b'{"inputs": {}}', "lacks 'X'"),
        (b'{"inputs": {"x": [[1, 2]]}}', "no input 'x'. It takes 'X'"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_bad_body_is_refused(ask, body, words):
    with pytest.raises(InvalidInput, match=words):
        ask(echo("float32"), body)


@pytest.mark.parametrize(("size", "count"), [(1, 5), (4, 1), (4, 4), (4, 10)])
def test_a_fixed_batch_size_takes_any_number_of_rows(ask, size, count):
    x = random(0, count, 10)

    found = ask(with_batch(mlp(), size), {"X": x.tolist()})

    np.testing.assert_allclose(found["output"], jobs.predict(mlp(), {"X": x}), atol=1e-6)


def test_a_graph_that_was_traced_with_one_row_takes_several(ask):
    model = model_of([node("Reshape", ["X", "to"], ["y"])], {"X": ["N", 2]}, {"y": ["N", 2]}, {"to": np.array([1, 2])})

    assert ask(model, {"X": [[1, 2], [3, 4]]}) == {"y": [[1, 2], [3, 4]]}


def test_filler_rows_never_reach_a_result_of_the_whole_batch(ask):
    model = model_of([node("ReduceSum", ["X"], ["sum"], keepdims=0)], {"X": [2]}, {"sum": []})

    assert ask(model, {"X": [1, 2]}) == {"sum": 3}
    with pytest.raises(InvalidInput, match=r"'sum'.*exactly 2"):
        ask(model, {"X": [1, 2, 3]})


def test_an_input_without_rows_goes_into_every_batch(ask):
    model = model_of([node("Mul", ["X", "scale"], ["y"])], {"scale": [2], "X": [1, 2]}, {"y": [1, 2]})

    assert ask(model, {"X": [[1, 2], [3, 4]], "scale": [10, 100]}) == {"y": [[10, 200], [30, 400]]}


def test_inputs_must_have_equally_many_rows(ask):
    model = model_of([node("Add", ["a", "b"], ["y"])], {"a": ["N"], "b": ["N"]}, {"y": ["N"]})

    with pytest.raises(InvalidInput, match="'a' and 'b' must have equally many rows"):
        ask(model, {"a": [1, 2], "b": [1]})


def test_a_decoder_needs_no_cache_and_no_positions(ask):
    past = "past_key_values.0.key"
    nodes = [node("Add", ["input_ids", "position_ids"], ["y"]), node("Shape", [past], ["cache"])]
    inputs = [
        value("input_ids", ["N", "T"], INT64),
        value("attention_mask", ["N", "all"], INT64),
        value("position_ids", ["N", "T"], INT64),
        value(past, ["N", 1, "past", 2]),
    ]
    model = model_of(nodes, inputs, [value("y", ["N", "T"], INT64), value("cache", [4], INT64)])

    first = ask(model, {"input_ids": [[0, 10, 10], [10, 10, 10]], "attention_mask": [[0, 1, 1], [1, 1, 1]]})
    later = ask(model, {"input_ids": [[10]], "attention_mask": [[1, 1, 1]], past: [[[[0, 0], [0, 0]]]]})

    assert first == {"y": [[0, 10, 11], [10, 11, 12]], "cache": [2, 1, 0, 2]}
    assert later == {"y": [[12]], "cache": [1, 1, 2, 2]}


@pytest.mark.parametrize("size", [None, 1, 3])
def test_a_random_forest_gives_labels_and_maps(ask, size):
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    x = random(0, 20, 3)
    forest = RandomForestClassifier(3, random_state=0).fit(x, np.where(x[:, 0] > 0, "yes", "no"))
    model = to_onnx(forest, x[:1], target_opset=17)
    maps = jobs.predict(model, {"X": x}, "output_probability")

    found = ask(with_batch(model, size) if size else model, {"X": x.tolist()})

    assert found == {"output_label": forest.predict(x).tolist(), "output_probability": maps}


def test_sequences_are_lists_and_what_is_not_finite_is_null(ask):
    nodes = [node("Log", ["X"], ["log"]), node("SequenceConstruct", ["X", "log"], ["both"])]
    output = helper.make_tensor_sequence_value_info("both", TensorProto.FLOAT, None)

    found = ask(model_of(nodes, {"X": ["N"]}, [output]), {"X": [1, 0, -1]})

    assert found == {"both": [[1, 0, -1], [0, None, None]]}


def test_a_failure_of_the_model_is_the_inputs_fault(ask):
    nodes = [node("Gather", ["table", "ids"], ["y"])]
    model = model_of(nodes, [value("ids", ["N"], INT64)], {"y": ["N", 2]}, {"table": random(0, 3, 2)})

    with pytest.raises(InvalidInput, match=r"'ids'.*out of data bounds") as refused:
        ask(model, {"ids": [0, 3]})
    assert refused.value.code == "model_fails"


@pytest.mark.parametrize("shape", [(3, 70_000), (70_000, 3)])
def test_a_large_answer_comes_whole_or_not_at_all(ask, shape):
    model = model_of([node("Expand", ["X", "to"], ["y"])], {"X": [1]}, {"y": shape}, {"to": np.array(shape)})

    assert np.array_equal(ask(model, {"X": [2]})["y"], np.full(shape, 2))
    for rows in (1, 100_000):
        with pytest.raises(InvalidInput, match=r"500,000 bytes \(ONNXFIT_MAX_PREDICT_SIZE\)"):
            ask(model, {"X": [2] * rows}, max_bytes=500_000)
