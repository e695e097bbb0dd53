import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from onnxfit.graph.lowering import lower
from onnxfit.runtime.interpreter import NodeFailed
from onnxfit.runtime.module import OnnxModule
from onnxfit.runtime.ops.recurrent import onednn_lstm
from onnxfit.runtime.ops.recurrent.cells import GruCell, LstmCell, RnnCell
from tests.runtime.ops.forms.one_node import Constant, assert_same, floats, one_node, run_onnxfit, run_onnxruntime
from tests.runtime.ops.forms.outlines import assert_outlines_fit

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FUNCTIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}
ACTIVATIONS = [
    *("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "LeakyRelu", "Elu"),
    *("ThresholdedRelu", "Affine", "ScaledTanh", "HardSigmoid"),
]
STEPS, ROWS, WIDTH, HIDDEN = 4, 3, 2, 5


def layer(kind, direction="bidirectional", seed=0):
    """All inputs but the peepholes, and the node's settings."""
    count, gates, states = 1 + (direction == "bidirectional"), GATES[kind] * HIDDEN, 1 + (kind == "LSTM")
    shapes = [(count, gates, WIDTH), (count, gates, HIDDEN), (count, 2 * gates)]
    weights = [0.4 * floats(*shape, seed=seed) for shape in shapes]
    initial = [floats(count, ROWS, HIDDEN, seed=seed + at) for at in range(states)]
    inputs = [floats(STEPS, ROWS, WIDTH, seed=seed), *weights, np.int32([2, STEPS, 0]), *initial]
    node = {"opset": 14, "n_outputs": 1 + states, "hidden_size": HIDDEN, "direction": direction}
    return inputs, node | ({"linear_before_reset": 1} if kind == "GRU" else {})


def drawn(kind, seed):
    random = np.random.default_rng(seed)
    inputs, node = layer(kind, str(random.choice(["forward", "reverse", "bidirectional"])), seed)
    count = len(inputs[1])
    lengths = random.integers(0, STEPS + 1, ROWS, np.int32)
    inputs[4] = [lengths, Constant(lengths), Constant(np.full(ROWS, STEPS, np.int32))][random.integers(3)]
    inputs[3:] = [each if random.random() < 0.7 else None for each in inputs[3:]]
    node |= {"opset": int(random.choice([7, 14, 22])), "n_outputs": int(random.integers(1, node["n_outputs"] + 1))}
    if random.random() < 0.25:
        node["clip"] = 0.6
    if random.random() < 0.35:
        node["activations"] = [str(each) for each in random.choice(ACTIVATIONS, count * FUNCTIONS[kind])]
        if "Softplus" in node["activations"]:
            node.setdefault("clip", 2.0)  # onnxruntime's overflows
        for name in ("activation_alpha", "activation_beta"):
            node[name] = random.uniform(0.2, 0.9, len(node["activations"])).tolist()
    if kind == "GRU":
        node["linear_before_reset"] = int(random.random() < 0.6)
    if kind == "LSTM":
        node["input_forget"] = int(random.random() < 0.2)
        inputs.append(floats(count, 3 * HIDDEN) if random.random() < 0.25 else None)
    return inputs, node


def assert_agrees(kind, inputs, node):
    model, feeds = one_node(kind, inputs, **node)
    assert_same(run_onnxfit(model, feeds), run_onnxruntime(model, feeds), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", GATES)
def test_every_form_matches_onnxruntime(kind):
    for seed in range(150):
        inputs, node = drawn(kind, seed)
        try:
            assert_agrees(kind, inputs, node)
        except AssertionError as error:
            error.add_note(f"seed {seed}: {node}")
            raise


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("name", ["LeakyRelu", "Elu", "HardSigmoid", "Relu"])
def test_an_activation_left_without_settings_has_those_of_onnxruntime(kind, name):
    inputs, node = layer(kind)
    assert_agrees(kind, inputs, node | {"activations": [name] * 2 * FUNCTIONS[kind]})


@pytest.mark.parametrize("name", ["Affine", "Swish"])
def test_an_activation_that_is_not_defined_is_refused(name):
    inputs, node = layer("GRU", "forward")
    with pytest.raises(NodeFailed, match=f"does not support the activation.*{name}"):
        run_onnxfit(*one_node("GRU", inputs, **node, activations=["Sigmoid", name]))


@pytest.mark.parametrize("kind", GATES)
def test_the_batch_first_layout_only_moves_axes(kind):
    inputs, node = layer(kind)
    y, *last = run_onnxruntime(*one_node(kind, inputs, **node))
    moved = [each.swapaxes(0, 1) if at == 0 or at > 4 else each for at, each in enumerate(inputs)]
    expected = [y.transpose(2, 0, 1, 3), *(each.swapaxes(0, 1) for each in last)]
    assert_same(run_onnxfit(*one_node(kind, moved, **node, layout=1)), expected)


def as_function(kind, inputs, node):
    model, feeds = one_node(kind, inputs, **node)
    module = OnnxModule(lower(model))
    tensors = [torch.tensor(each) for each in feeds.values()]
    return lambda *values: tuple(module(dict(zip(feeds, values, strict=True))).values()), tensors


def with_gradients(function):
    def step(*tensors):
        leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in tensors]
        outputs = function(*leaves)
        loss = sum(each.square().sum() for each in outputs)
        return outputs, torch.autograd.grad(loss, [each for each in leaves if each.requires_grad])

    return step


@pytest.mark.parametrize("kind", GATES)
def test_a_trace_holds_each_direction_as_one_call_with_the_same_results_and_gradients(kind):
    inputs, node = layer(kind)
    function, tensors = as_function(kind, inputs, node | {"n_outputs": 2})
    step = with_gradients(function)
    traced = make_fx(step, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)
    assert "_local_scalar_dense" not in traced.code
    assert traced.code.count("torch.ops.onnxfit.") == 4  # forward and backward, in two directions
    torch.testing.assert_close(traced(*tensors), step(*tensors), rtol=1e-4, atol=1e-4)
    assert_outlines_fit(traced, tensors)


@pytest.mark.parametrize(
    ("kind", "options"), [("RNN", {}), ("RNN", {"nonlinearity": "relu"}), ("GRU", {}), ("LSTM", {})]
)
@pytest.mark.parametrize(("steps", "dtype"), [(1, torch.float64), (6, torch.float64), (6, torch.float32)])
def test_the_written_backward_passes_match_those_of_torch(kind, options, steps, dtype):
    torch.manual_seed(0)
    native = getattr(torch.nn, kind)(WIDTH, HIDDEN, bidirectional=True, dtype=dtype, **options)
    x, *first = (torch.randn(shape, dtype=dtype) for shape in [(steps, ROWS, WIDTH), *[(2, ROWS, HIDDEN)] * 2])
    first = first[: 1 + (kind == "LSTM")]
    inputs, node = layer(kind)
    inputs[4] = None
    function, _ = as_function(kind, inputs, node | ({"activations": ["Relu"] * 2} if options else {}))
    order, names = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}[kind], dict(native.named_parameters())

    def by_torch(x, *others):
        state = others[8:] if kind == "LSTM" else others[8]
        y, last = torch.func.functional_call(native, dict(zip(names, others, strict=False)), (x, state))
        return y.unflatten(2, (2, -1)).transpose(1, 2), *(last if kind == "LSTM" else [last])

    def by_onnxfit(x, *others):
        moved = [each.unflatten(0, (len(order), -1))[order].flatten(0, 1) for each in others[:8]]
        w, r, *biases = (torch.stack(pair) for pair in zip(moved[:4], moved[4:], strict=True))
        return function(x, w, r, torch.cat(biases, 1), *others[8:])

    tensors = [x, *names.values(), *first]
    torch.testing.assert_close(with_gradients(by_onnxfit)(*tensors), with_gradients(by_torch)(*tensors))


def test_an_lstm_is_one_call_without_onednn_too(monkeypatch):
    inputs, node = layer("LSTM")
    function, tensors = as_function("LSTM", inputs, node | {"n_outputs": 2})
    step = with_gradients(function)
    expected = step(*tensors)
    monkeypatch.setattr(onednn_lstm, "takes", lambda x: False)
    traced = make_fx(step, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)
    assert traced.code.count("torch.ops.onnxfit.lstm") == 4
    torch.testing.assert_close(traced(*tensors), expected, rtol=1e-4, atol=1e-4)
    assert_outlines_fit(traced, tensors)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("spoilt", [0, 2, 3, 5])
def test_shapes_that_do_not_fit_together_are_refused(kind, spoilt):
    inputs, node = layer(kind)
    inputs[spoilt] = inputs[spoilt][..., :-2] if spoilt else inputs[0][..., :-1]
    with pytest.raises(NodeFailed, match="do not fit together"):
        run_onnxfit(*one_node(kind, inputs, **node))


@pytest.mark.parametrize("kind", GATES)
def test_autocast_leaves_the_loops_in_single_precision(kind):
    inputs, node = layer(kind)
    function, tensors = as_function(kind, inputs, node | {"n_outputs": 2})
    expected = with_gradients(function)(*tensors)
    torch.testing.assert_close(with_gradients(torch.autocast("cpu", torch.bfloat16)(function))(*tensors), expected)


@pytest.mark.parametrize("kind", GATES)
def test_what_lies_past_a_length_reaches_no_result_or_gradient(kind):
    function, (x, *others) = as_function(kind, *layer(kind))
    spoilt = x.clone()
    spoilt[2:, 0] = spoilt[:, 2] = torch.nan
    torch.testing.assert_close(with_gradients(function)(spoilt, *others), with_gradients(function)(x, *others))


@pytest.mark.parametrize(("kind", "cell"), [("RNN", RnnCell), ("GRU", GruCell), ("LSTM", LstmCell)])
def test_groups_under_vmap_share_one_call_of_the_fused_kernel(kind, cell, monkeypatch):
    inputs, node = layer(kind, "reverse")
    function, (x, *others) = as_function(kind, inputs, node | {"n_outputs": 2})
    groups = torch.stack([x, -x])

    def one_by_one(groups, *others):
        return tuple(map(torch.stack, zip(*(function(each, *others) for each in groups), strict=True)))

    expected = with_gradients(one_by_one)(groups, *others)
    rows_seen, original = [], cell.fused

    def counted(self, x, *arguments):
        rows_seen.append(x.shape[1])
        return original(self, x, *arguments)

    monkeypatch.setattr(cell, "fused", counted)
    mapped = torch.func.vmap(function, (0, *[None] * len(others)))
    torch.testing.assert_close(with_gradients(mapped)(groups, *others), expected, rtol=1e-4, atol=1e-4)
    assert rows_seen == [2 * ROWS]
