"""Models past a limit are refused in real child processes that have little memory and time."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from onnxfit.errors import InvalidModel
from onnxfit.graph import reference_runner
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.limits.declared import check_declared
from onnxfit.graph.lowering import lower
from onnxfit.processes import forkserver
from onnxfit.processes.child import Limits, run_task
from onnxfit.runtime.module import OnnxModule
from onnxfit.schemas.tasks import CheckSpec, DrawModel, ExportGraph, InspectModel, Predict
from onnxfit.spec import JobSpec
from onnxfit.system import model_limits
from onnxfit.system.model_limits import ModelLimits
from tests import models
from tests.graph.safety.model_samples import DATA, function, ints, loop, parsed, scalar
from tests.jobs import predict

TIGHT = Limits(seconds=120, memory_bytes=2**30, setting_prefix="ONNXFIT_TASK", threads=1)
SETTINGS = {
    "too_many_nodes": "ONNXFIT_MAX_NODES",
    "nested_too_deep": "ONNXFIT_MAX_NESTING",
    "tensor_too_large": "ONNXFIT_MAX_TENSOR_SIZE",
    "too_many_trips": "ONNXFIT_MAX_LOOP_TRIPS",
}
LAYER, HUGE, MOST = "y = MatMul(h, W)", 10**6, 2**63 - 1
# Only the data can show that it never ends.
WHILE_FINITE = {
    "before": "{0}_sum = ReduceSum <keepdims = 0> ({0}) {0}_bad = IsNaN({0}_sum)",
    "goes_on": "Not({0}_bad)",
}


@pytest.fixture(scope="module")
def in_child():
    def run(task, bench, granted, **arguments):
        held = replace(TIGHT, of_models=granted)
        return run_task(task(scratch=bench.scratch(), **arguments), held)

    with forkserver("onnxfit.tasks.preload", spares=1):
        yield run


def refused(code, call, *arguments, **keywords):
    with pytest.raises(InvalidModel, match=SETTINGS[code]) as refusal:
        call(*arguments, **keywords)
    assert refusal.value.code == code


def calls(levels, width):
    """Each function calls the next `width` times."""
    chain = " ".join(f"t{at + 1} = f.F{{}} (t{at})" for at in range(width))
    bodies = [
        f"t0 = Identity(x) {chain.replace('{}', str(level + 1))} z = Identity(t{width})" for level in range(levels)
    ]
    functions = "".join(function(f"F{level}", body) for level, body in enumerate([*bodies, "z = Relu(x)"]))
    return parsed("h = f.F0(X) " + LAYER, functions)


def branches(levels):
    graph = (model := parsed("h = Relu(X) " + LAYER)).graph
    for _ in range(levels):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=AttributeProto.GRAPH).g
    graph.name = "innermost"
    return model


def graphs_handed_on(levels):
    """No function is called twice, but each uses the graph that it is given five times in the one that it hands on."""
    model = calls(levels, 1)
    given = AttributeProto(name="then_branch", ref_attr_name="g", type=AttributeProto.GRAPH)
    uses = helper.make_graph([onnx.NodeProto(op_type="If", attribute=[given])] * 5, "uses", [], [])
    for each in model.functions[:-1]:
        each.node[1].attribute.append(helper.make_attribute("g", uses))
    model.functions[-1].node.extend(uses.node)
    model.graph.node[0].attribute.append(helper.make_attribute("g", models.mlp().graph))
    return model


def changed(change):
    model = parsed("h = Relu(X) " + LAYER)
    change(model.graph)
    return model


def making(nodes):
    """`nodes` make the float tensor `made`."""
    return parsed(nodes + " sum = ReduceSum <keepdims = 0> (made) h = Add(X, sum) " + LAYER)


def nested(outer, inner, **options):
    return parsed(loop("h", "X", outer, "Neg(i)", before=loop("i", "h_state", inner, **options)) + LAYER)


def sparse(*shape):
    parts = numpy_helper.from_array(np.float32([1]), "few"), numpy_helper.from_array(np.int64([0]))
    return helper.make_sparse_tensor(*parts, shape)


def hollow(*shape):
    return TensorProto(name="hollow", data_type=TensorProto.FLOAT, dims=shape)


def outside(*shape):
    tensor = TensorProto(name="far", data_type=TensorProto.FLOAT, dims=shape, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="data")
    return tensor


ONE = scalar("one", 1, "float")
PAST_THE_DEFAULTS = {
    "functions that multiply": ("too_many_nodes", calls(20, 10)),
    "graphs that multiply": ("too_many_nodes", graphs_handed_on(10)),
    "a function that calls itself": ("nested_too_deep", parsed("y = f.A(X)", function("A", "z = f.A(x)"))),
    "unused functions that call each other": (
        "nested_too_deep",
        parsed("y = MatMul(X, W)", function("A", "z = f.B(x)") + function("B", "z = f.A(x)")),
    ),
    "a long chain of functions": ("nested_too_deep", calls(2000, 1)),
    "deep subgraphs": ("nested_too_deep", branches(25)),
    "subgraphs too deep for protobuf": ("nested_too_deep", branches(200)),
    "an initializer": ("tensor_too_large", changed(lambda graph: graph.initializer.append(hollow(HUGE, HUGE)))),
    "an empty initializer": ("tensor_too_large", changed(lambda graph: graph.initializer.append(hollow(0, MOST)))),
    "external data": ("tensor_too_large", changed(lambda graph: graph.initializer.append(outside(HUGE, HUGE)))),
    "a sparse one": ("tensor_too_large", changed(lambda graph: graph.sparse_initializer.append(sparse(HUGE, HUGE)))),
    "an input": ("tensor_too_large", changed(lambda graph: graph.input.append(models.value("x", ["N", HUGE, HUGE])))),
    "a value": ("tensor_too_large", changed(lambda graph: graph.value_info.append(models.value("h", [MOST, MOST])))),
    "ConstantOfShape": ("tensor_too_large", making(ints("s", HUGE, HUGE) + "made = ConstantOfShape(s)")),
    "Expand": ("tensor_too_large", making(ints("s", HUGE, HUGE, 1, 1) + "made = Expand(X, s)")),
    "Tile": ("tensor_too_large", making(ints("s", HUGE, HUGE) + "made = Tile(X, s)")),
    "Pad": ("tensor_too_large", making(ints("s", 0, 0, HUGE, HUGE) + "made = Pad(X, s)")),
    "Range": ("tensor_too_large", making(ONE + scalar("end", 1e15, "float") + "made = Range(one, end, one)")),
    "a computed shape": (
        "tensor_too_large",
        making(ints("a", 1000) + "c = Mul(a, a) s = Concat <axis = 0> (c, c) made = ConstantOfShape(s)"),
    ),
    "a broadcast": (
        "tensor_too_large",
        making(ints("s", HUGE, 1) + ints("t", HUGE) + "a = ConstantOfShape(s) c = ConstantOfShape(t) made = Add(a, c)"),
    ),
    "a constant count": ("too_many_trips", parsed(loop("h", "X", MOST) + LAYER)),
    "no count and no end": ("too_many_trips", parsed(loop("h", "X", None) + LAYER)),
    "nested counts": ("too_many_trips", nested(2000, 2000)),
}


@pytest.mark.parametrize(("code", "model"), PAST_THE_DEFAULTS.values(), ids=PAST_THE_DEFAULTS)
def test_an_upload_past_a_default_limit_is_refused(in_child, bench, code, model):
    (path := bench.scratch() / "upload").write_bytes(model.SerializeToString())

    refused(code, in_child, InspectModel, bench, ModelLimits(), file=path, external_data={})


def tasks_on(bench, model):
    """The arguments of each task that opens a stored model."""
    files = {"model_0": bench.inspect(model).path, "data_0": bench.read(DATA).path}
    (request := bench.scratch() / "request").write_text(json.dumps({"inputs": {"X": DATA["X"].tolist()}}))
    job = {"spec": JobSpec(model_id="model_0", dataset_id="data_0"), "files": files}
    return {
        DrawModel: {"file": files["model_0"], "format": "svg"},
        Predict: {"file": files["model_0"], "request": request, "max_bytes": 2**20},
        CheckSpec: job,
        ExportGraph: job | {"graph": "step.txt", "threads": 1, "cache_dir": bench.cache_dir, "cache_bytes": 2**30},
    }


@pytest.mark.parametrize(
    ("code", "lowered"),
    [
        ("too_many_nodes", ModelLimits(max_nodes=5)),
        ("nested_too_deep", ModelLimits(max_nesting=1)),
        ("tensor_too_large", ModelLimits(max_tensor_size=31)),
        ("too_many_trips", ModelLimits(max_loop_trips=11)),
    ],
)
def test_a_limit_that_was_lowered_holds_for_a_stored_model(in_child, bench, code, lowered):
    for task, arguments in tasks_on(bench, nested(3, 4)).items():
        refused(code, in_child, task, bench, lowered, **arguments)


def test_a_loop_that_never_ends_on_the_data_is_stopped(in_child, bench):
    tasks = tasks_on(bench, parsed(loop("h", "X", MOST, **WHILE_FINITE) + LAYER))

    for task in (Predict, CheckSpec, ExportGraph):
        refused("too_many_trips", in_child, task, bench, ModelLimits(max_loop_trips=1000), **tasks[task])


@pytest.fixture
def grant(monkeypatch):
    return lambda **fields: monkeypatch.setattr(model_limits, "_granted", ModelLimits(**fields))


def _in_a_function():
    inner = function("Inner", loop("z", "x", 4, **WHILE_FINITE))
    return parsed(loop("h", "X", 3, "f.Inner({0})") + LAYER, inner)


def _of_an_old_opset():
    model = nested(3, 4, **WHILE_FINITE)
    model.opset_import[0].version = 9
    return model


@pytest.mark.parametrize("model", [nested(3, 4, **WHILE_FINITE), _in_a_function(), _of_an_old_opset()], ids=range(3))
@pytest.mark.parametrize("runner", ["onnxruntime", "reference", "torch"])
def test_every_runner_counts_nested_trips_alike(grant, monkeypatch, tmp_path, model, runner):
    def run():
        if runner == "torch":
            return OnnxModule(lower(model))({"X": torch.from_numpy(DATA["X"])})["y"].numpy()
        return reference_runner.ReferenceRunner(OnnxFile(model, tmp_path), ["y"]).run(DATA)["y"]

    if runner == "reference":
        monkeypatch.setattr(reference_runner, "open_session", None)
    grant(max_loop_trips=12)
    np.testing.assert_allclose(run(), predict(model, DATA), atol=1e-5)
    grant(max_loop_trips=11)
    refused("too_many_trips", run)


@pytest.mark.parametrize(("levels", "width"), [(0, 1), (1, 3), (3, 2), (4, 3)])
def test_nodes_and_nesting_are_counted_as_inlining_finds_them(grant, levels, width):
    model = calls(levels, width)
    nodes = len(onnx.inliner.inline_local_functions(model).graph.node)
    nodes += sum(width**level for level in range(levels + 1))  # the calls themselves

    grant(max_nodes=nodes, max_nesting=levels + 1)
    check_declared(model)
    lower(model)
    grant(max_nodes=nodes - 1)
    refused("too_many_nodes", check_declared, model)
    grant(max_nesting=levels)
    refused("nested_too_deep", check_declared, model)


def test_the_deepest_nesting_that_any_setting_allows_fits_the_stack(grant, bench):
    grant(max_nesting=10**6)

    assert bench.check(calls(99, 1), DATA).spec.losses
    refused("nested_too_deep", bench.inspect, calls(2000, 1))


def test_a_while_loop_with_the_largest_count_trains(bench):
    before = scalar("last", 2)
    model = parsed(loop("h", "X", MOST, "MatMul({0}, V)", "Less(h_trip, last)", before) + LAYER)

    assert bench.train(model, DATA, epochs=3, optimizer={"learning_rate": 0.01}).result.improved


def test_the_largest_language_models_fit_the_defaults():
    experts, cache = outside(384, 7168, 4096), models.value("past", ["N", 128, 131_072, 192])

    check_declared(changed(lambda graph: (graph.initializer.append(experts), graph.input.append(cache))))
