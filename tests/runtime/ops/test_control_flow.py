from itertools import product

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from onnxfit.errors import InvalidModel
from onnxfit.graph.lowering import lower
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.values import to_numpy
from onnxfit.system import model_limits
from tests.runtime.ops.forms.control_forms import CONTROL_EXAMPLES, on_a_sequence, parsed
from tests.runtime.ops.forms.node_cases import as_value
from tests.runtime.ops.forms.one_node import Constant, assert_matches_onnxruntime, assert_same, floats, run_onnxruntime

INNER = "<float[2] inner = {0.5, -1.5}>"


def run(model, feeds):
    outputs = OnnxModule(lower(model))({name: as_value(fed) for name, fed in feeds.items()})
    return [to_numpy(each) for each in outputs.values()]


def assert_agrees(model, **feeds):
    assert_same(run(model, feeds), run_onnxruntime(model, feeds))


def assert_gradients(model, x, in_torch):
    """To `x`, to the main graph's `outer`, and to a body's `inner`."""
    module = OnnxModule(lower(model), trained=["outer", "inner"])
    leaves = torch.tensor(x, requires_grad=True), module.weights["outer"], module.weights["inner"]
    found, expected = module({"x": leaves[0]})["y"], in_torch(*leaves)
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(each.square().sum(), leaves, allow_unused=True) for each in (found, expected)]
    torch.testing.assert_close(*gradients)


def recurrence(x, outer, inner):
    states = [torch.zeros(2)]
    for row in x:
        states.append(torch.tanh(states[-1] @ outer + row * inner))
    return torch.stack(states[1:])


STEP = (
    "mixed = MatMul(h, outer) scaled = Mul(row, inner) total = Add(mixed, scaled) new = Tanh(total) out = Identity(new)"
)
WEIGHTS = {"outer": floats(2, 2), "start": np.zeros(2, np.float32)}
LOOP_OVER_ROWS = parsed(
    f"""rows (float[N, 2] x) => (float[N, 2] y) {{
        shape = Shape <end = 1> (x)
        trips = Squeeze(shape)
        last, y = Loop <body = step (int64 i, bool c, float[2] h) => (bool go, float[2] new, float[2] out) {INNER} {{
            go = Less(i, trips) row = Gather(x, i) {STEP}
        }}> (trips, , start)
    }}""",
    **WEIGHTS,
)
SCAN_OVER_ROWS = parsed(
    f"""rows (float[N, 2] x) => (float[N, 2] y) {{
        last, y = Scan <num_scan_inputs = 1,
            body = step (float[2] h, float[2] row) => (float[2] new, float[2] out) {INNER} {{ {STEP} }}> (start, x)
    }}""",
    **WEIGHTS,
)
OVER_ROWS = pytest.mark.parametrize("model", [LOOP_OVER_ROWS, SCAN_OVER_ROWS], ids=["Loop", "Scan"])


@OVER_ROWS
def test_gradients_reach_the_weights_inside_and_outside_a_body(model):
    assert_gradients(model, floats(4, 2), recurrence)


@OVER_ROWS
def test_a_loop_whose_length_follows_from_a_shape_unrolls_when_traced(model):
    module, x = OnnxModule(lower(model)), torch.randn(4, 2)
    traced = make_fx(lambda x: module({"x": x}), tracing_mode="fake", _allow_non_fake_inputs=True)(x)
    assert traced.code.count("aten.tanh") == 4
    torch.testing.assert_close(traced(-x), module({"x": -x}))


@OVER_ROWS
def test_no_trips_give_empty_scan_outputs(model):
    assert_same(run(model, {"x": floats(0, 2)}), [floats(0, 2)])


@pytest.mark.parametrize("sign", [1, -1])
def test_gradients_follow_the_branch_that_the_data_chooses(sign):
    model = parsed(
        f"""choice (float[2] x) => (float[2] y) <float zero = {{0}}> {{
            total = ReduceSum <keepdims = 0> (x)
            positive = Greater(total, zero)
            y = If <then_branch = a () => (float[2] p) {INNER} {{ m = MatMul(x, outer) p = Mul(m, inner) }},
                    else_branch = b () => (float[2] q) {{ q = MatMul(outer, x) }}> (positive)
        }}""",
        outer=floats(2, 2),
    )
    x = np.float32([1, 2]) * sign
    assert_gradients(model, x, lambda x, outer, inner: x @ outer * inner if sign > 0 else outer @ x)


def test_gradients_pass_through_sequences_and_their_map():
    model = parsed(
        f"""mapped (float[3, 2] x) => (float[3, 2] y) {{
            rows = SplitToSequence <keepdims = 0> (x)
            results = SequenceMap <body = each (float[2] row, float[2, 2] w) => (float[2] out) {INNER} {{
                mixed = MatMul(row, w) out = Mul(mixed, inner)
            }}> (rows, outer)
            y = ConcatFromSequence <axis = 0, new_axis = 1> (results)
        }}""",
        outer=floats(2, 2),
    )
    assert_gradients(model, floats(3, 2), lambda x, outer, inner: x @ outer * inner)


def doubling(trips, condition, rank=""):
    """Doubles `x` until its sum passes 20."""
    stored = {"trips": trips, "condition": condition}
    stored = {name: np.array([value] if rank else value) for name, value in stored.items() if value is not None}
    arguments = ", ".join(name if name in stored else '""' for name in ("trips", "condition"))
    return parsed(
        f"""doubling (float[2] x) => (float[2] y, float[T, 2] all, int64[] counts) <float most = {{20}}> {{
            y, all, counts = Loop <body = step (int64{rank} i, bool{rank} c, float[2] v)
                    => (bool{rank} go, float[2] new, float[2] out, int64{rank} count) {{
                new = Add(v, v) out = Neg(new) count = Identity(i)
                total = ReduceSum <keepdims = {int(bool(rank))}> (new)
                go = Less(total, most)
            }}> ({arguments}, x)
        }}""",
        **stored,
    )


@pytest.mark.parametrize(
    ("trips", "condition", "rank"), list(product([None, -1, 0, 2, 9], [None, True, False], ["", "[1]"]))
)
def test_a_loop_ends_when_it_does_in_onnxruntime(trips, condition, rank):
    assert_agrees(doubling(trips, condition, rank), x=np.float32([1, 0.5]))


def test_an_endless_loop_is_refused(monkeypatch):
    monkeypatch.setattr(model_limits, "_granted", model_limits.ModelLimits(max_loop_trips=50))
    with pytest.raises(InvalidModel, match="more than 50 trips"):
        run(doubling(None, True), {"x": np.float32([0, 0])})


SUMS = """body = step (float[] sum, float[] a, float[] b) => (float[] new, float[] out) {
    product = Mul(a, b) new = Add(sum, product) out = Sub(new, a)
}"""


@pytest.mark.parametrize(("axis", "out_axis", "back", "out_back"), list(product([0, 1, -1], [0, -1], [0, 1], [0, 1])))
def test_scan_takes_every_axis_and_direction(axis, out_axis, back, out_back):
    model = parsed(
        f"""sums (float[3, 3] s, float[3, 3, 3] x) => (float[] last, float[] y) {{
            last, y = Scan <num_scan_inputs = 2, scan_input_axes = [{axis}, 0], scan_input_directions = [0, {back}],
                scan_output_axes = [{out_axis}], scan_output_directions = [{out_back}], {SUMS}> (s, x, stored)
        }}""",
        stored=floats(3, 3, 3, seed=1),
    )
    assert_agrees(model, s=floats(3, 3), x=floats(3, 3, 3))


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_scan_at_opset_8_scans_each_row_to_its_length(lengths):
    model = parsed(
        f"""sums (float[2, 3] s, float[2, 4, 3] x) => (float[] last, float[] y) {{
            last, y = Scan <num_scan_inputs = 2, directions = [0, 1], {SUMS}> ({lengths}, s, x, x)
        }}""",
        opset=8,
        lengths=np.array([4, 2]),
    )
    assert_agrees(model, s=floats(2, 3), x=floats(2, 4, 3))


@pytest.mark.parametrize(
    ("model", "feeds"), CONTROL_EXAMPLES, ids=[each.graph.node[0].op_type for each, _ in CONTROL_EXAMPLES]
)
def test_the_examples_match_onnxruntime(model, feeds):
    assert_agrees(model, **feeds)


@pytest.mark.parametrize("call", ["SequenceAt(s, at)", "SequenceErase(s, at)", "SequenceInsert(s, t, at)"])
def test_a_position_outside_a_sequence_is_an_error(call):
    with pytest.raises(NodeFailed, match="out of range"):
        run(*on_a_sequence(call, t=floats(2), at=np.array(-4)))


@pytest.mark.parametrize(("split", "keepdims"), [*product([None, 1, [5], [2, 0, 3], [1] * 5], [0, 1]), (2, 1), (7, 1)])
def test_split_to_sequence_matches_onnxruntime(split, keepdims):
    inputs = [floats(2, 5), *([] if split is None else [Constant(np.array(split))])]
    assert_matches_onnxruntime("SplitToSequence", inputs, opset=11, axis=-1, keepdims=keepdims)
