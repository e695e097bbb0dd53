"""Damaged models succeed or get a 4xx refusal. `model_fuzzer.case(number)` gives the bytes of one that did neither."""

import json
import zipfile

import pytest
from onnx import TensorProto

from onnxfit.errors import InvalidInput, InvalidModel, TaskDied
from onnxfit.processes import forkserver
from onnxfit.processes.child import Limits, run_task
from onnxfit.schemas.tasks import Predict
from onnxfit.system import model_limits
from tests.calls import Call
from tests.graph.safety import model_fuzzer
from tests.graph.safety.model_samples import DATA, function, loop, parsed

SMALL = model_limits.ModelLimits(max_nodes=10_000, max_tensor_size=2**24, max_loop_trips=2000)


def assert_sound(outcomes, faults):
    assert not faults
    for stage in ("inspect", "predict", "check_spec"):  # or the cases would be too tame, or too wild
        assert min(outcomes[stage, "done"], outcomes[stage, "refused"]) > 10


def test_a_few_damaged_models(tmp_path, monkeypatch):
    monkeypatch.setattr(model_limits, "_granted", SMALL)

    assert_sound(*model_fuzzer.run(range(150), tmp_path))


@pytest.mark.slow
def test_many_damaged_models_under_a_cap_on_memory_and_time(tmp_path):
    held = Limits(seconds=900, memory_bytes=2**30, setting_prefix="ONNXFIT_TASK", threads=1, of_models=SMALL)
    with forkserver(model_fuzzer.__name__, spares=1):
        try:
            assert_sound(*run_task(Call(model_fuzzer.run, cases=range(150, 3500), scratch=tmp_path), held))
        except TaskDied as death:
            pytest.fail(f"Case {(tmp_path / 'case').read_text()}: {death.detail}")


def predicted(bench, model):
    (request := bench.scratch() / "request").write_text(json.dumps({"inputs": {"X": DATA["X"].tolist()}}))
    return Predict(bench.inspect(model).path, request, 2**20, bench.scratch()).run()


@pytest.mark.parametrize(
    "model",
    [
        parsed('h = MatMul(X, W) y = Mean(h, "")'),
        parsed('h = Sum(X, "", X) y = MatMul(h, W)'),
        parsed('h = f.A("") y = MatMul(h, W)', function("A", "z = Max(x, x)")),
    ],
    ids=range(3),
)
def test_one_of_any_number_of_inputs_cannot_be_left_out(bench, model):
    with pytest.raises(InvalidModel, match="leaves out an input"):
        bench.inspect(model)


@pytest.mark.parametrize("emptied", ["h_count", "h_true", "h_on"])
def test_a_loop_with_an_empty_count_or_condition_fails_without_a_crash(bench, emptied):
    model = parsed(loop("h", "X", 3, goes_on="Constant <value = bool { 1 }> ()") + "y = MatMul(h, W)")
    body = model.graph.node[2].attribute[0].g
    (tensor,) = (node.attribute[0].t for node in (*model.graph.node, *body.node) if node.output == [emptied])
    tensor.CopyFrom(TensorProto(data_type=tensor.data_type, dims=[0]))
    for value in (body.input[1], body.output[0]):
        value.type.tensor_type.ClearField("shape")

    with pytest.raises(InvalidInput, match="does not run"):
        predicted(bench, model)


def test_a_graph_with_wrong_types_that_only_the_reference_evaluator_runs_is_refused(bench):
    model = parsed("unused = Unknown(X) h = MatMul(X, W) y = SequenceInsert(h, b)")

    with pytest.raises(InvalidInput, match="loss cannot be computed"):
        bench.check(model, DATA)


def test_a_reference_to_an_attribute_outside_a_function_is_refused(bench):
    model = parsed("h = LeakyRelu <alpha = 0.5> (X) y = MatMul(h, W)")
    model.graph.node[0].attribute[0].ref_attr_name = "slope"

    with pytest.raises(InvalidModel, match="function's attribute"):
        bench.inspect(model)


def test_a_zip_with_a_member_that_has_no_name_is_refused(bench):
    with zipfile.ZipFile(path := bench.scratch() / "upload", "w") as archive:
        archive.writestr("m.onnx", parsed("y = MatMul(X, W)").SerializeToString())
        archive.writestr("?", b"")
    content = path.read_bytes()
    at = content.rindex(b"?", 0, -22)  # in the directory, where a NUL cuts the name short

    with pytest.raises(InvalidModel, match="zip"):
        bench.inspect(content[:at] + b"\0" + content[at + 1 :])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [10**9], "raw_data": bytes(4)}, "does not hold"),
        ({"dims": [10**9], "float_data": [1]}, "does not hold"),
        ({"dims": [10**9], "data_type": TensorProto.INT4, "int32_data": [1]}, "does not hold"),
        ({"dims": [2], "float_data": [1, 2, 3]}, "cannot be read"),
        ({"dims": [-1, -1], "raw_data": bytes(4)}, "negative"),
        ({"dims": [1] * 65, "raw_data": bytes(4)}, "65 axes"),
        ({"data_type": 99}, "unknown type"),
    ],
)
def test_a_tensor_must_hold_what_it_declares(bench, fields, cause):
    model = parsed("y = MatMul(X, W)")
    model.graph.initializer.add(**{"name": "odd", "data_type": TensorProto.FLOAT} | fields)

    with pytest.raises(InvalidModel, match=f"'odd'.*{cause}"):
        bench.inspect(model)
