"""One small recurrent network in each form that streaming models are shipped in, and the same in plain torch."""

import numpy as np
import torch
from onnx import TensorProto, helper

from onnxfit.schemas.tasks import Evaluate
from onnxfit.spec import EvaluationSpec
from tests.models import model_of, node, random, value

FEATURES, WIDTH, RESULTS, CHUNK = 4, 5, 2, 3
WEIGHTS = {
    "encoder": random(0, FEATURES, FEATURES, scale=0.7),
    "W": random(1, 1, WIDTH, FEATURES),
    "R": random(2, 1, WIDTH, WIDTH, scale=0.5),
    "head": random(3, WIDTH, RESULTS),
}
NUMBERS = {"zero": [0], "one": [1]}
ENCODER = [node("MatMul", ["x", "encoder"], ["product"]), node("Tanh", ["product"], ["encoded"])]
HEAD = node("MatMul", ["hidden", "head"], ["y"])


def sequences(rows=12, steps=9):
    return {"x": random(4, rows, steps, FEATURES, scale=1), "target": random(5, rows, steps, RESULTS)}


def in_torch(weights, x, unroll=None):
    """The network's results for `[rows, steps, features]`."""
    state, results = torch.zeros(len(x), WIDTH), []
    for step, frame in enumerate(torch.as_tensor(x).unbind(1)):
        if unroll and step % unroll == 0:
            state = state.detach()
        state = torch.tanh(torch.tanh(frame @ weights["encoder"]) @ weights["W"][0].T + state @ weights["R"][0].T)
        results.append(state @ weights["head"])
    return torch.stack(results, 1)


def evaluation(bench, model, data, **fields):
    spec = EvaluationSpec(model_id=bench.model_id(model), dataset_id=bench.dataset_id(data), **fields)
    return Evaluate(spec, bench.files, bench.scratch()).run()


def _layer(source, result):
    rnn = node("RNN", [source, "W", "R", "", "", "h"], ["all", "hn"], hidden_size=WIDTH)
    return [rnn, node("Squeeze", ["all", "one"], [result])]


def _model(nodes, x, state, y, more_inputs=()):
    read = {name for each in nodes for name in each.input}
    stored = WEIGHTS | {name: numbers for name, numbers in NUMBERS.items() if name in read}
    return model_of(nodes, [value("x", x), value("h", state), *more_inputs], {"y": y, "hn": state}, stored)


def time_first():
    """Takes any number of frames, and has no axis for a batch."""
    layer = [node("Unsqueeze", ["encoded", "one"], ["frames"]), *_layer("frames", "states")]
    nodes = [*ENCODER, *layer, node("Squeeze", ["states", "one"], ["hidden"]), HEAD]
    return _model(nodes, ["frames", FEATURES], [1, 1, WIDTH], ["frames", RESULTS])


def time_major():
    return _model(
        [*ENCODER, *_layer("encoded", "hidden"), HEAD], ["T", "B", FEATURES], [1, "B", WIDTH], ["T", "B", RESULTS]
    )


def batch_first(steps="time", batch="batch"):
    swap = {"perm": [1, 0, 2]}
    layer = [node("Transpose", ["encoded"], ["frames"], **swap), *_layer("frames", "states")]
    nodes = [*ENCODER, *layer, node("Transpose", ["states"], ["hidden"], **swap), HEAD]
    return _model(nodes, [batch, steps, FEATURES], [1, batch, WIDTH], [batch, steps, RESULTS])


def _cell(state, new_state):
    nodes = [*ENCODER]
    for weight, source in (("W", "encoded"), ("R", state)):
        nodes.append(node("Squeeze", [weight, "zero"], [f"{weight}.matrix"]))
        nodes.append(node("Transpose", [f"{weight}.matrix"], [f"{weight}.T"]))
        nodes.append(node("MatMul", [source, f"{weight}.T"], [f"{weight}.term"]))
    nodes += [node("Add", ["W.term", "R.term"], ["sum"]), node("Tanh", ["sum"], ["hidden"])]
    return [*nodes, node("Identity", ["hidden"], [new_state]), HEAD]


def cell(*batch):
    """Takes one frame in each call."""
    return _model(_cell("h", "hn"), [*batch, FEATURES], [*batch, WIDTH], [*batch, RESULTS])


def cell_under_an_if():
    """Has the batch on its state's second axis, no names for its axes, and another network for another `sr`."""
    inner = [
        node("Squeeze", ["h", "zero"], ["old"]),
        *_cell("old", "new"),
        node("Unsqueeze", ["new", "zero"], ["kept"]),
    ]
    inner[-2] = node("MatMul", ["hidden", "head"], ["scores"])
    other = [node("MatMul", ["x", "other"], ["guess"]), node("Identity", ["h"], ["same"])]
    branches = {
        "then_branch": helper.make_graph(inner, "then", [], [value("scores", None), value("kept", None)]),
        "else_branch": helper.make_graph(other, "else", [], [value("guess", None), value("same", None)]),
    }
    nodes = [node("Equal", ["sr", "usual"], ["is_usual"]), node("If", ["is_usual"], ["y", "hn"], **branches)]
    inputs = [value("x", [None, None]), value("h", [1, None, WIDTH]), value("sr", [], TensorProto.INT64)]
    stored = WEIGHTS | {"zero": [0], "usual": np.int64(16000), "other": random(6, FEATURES, RESULTS)}
    return model_of(nodes, inputs, {"y": [None, RESULTS], "hn": [1, None, WIDTH]}, stored)


def with_a_convolution_cache():
    """Takes a chunk with time last, and keeps its last two frames."""
    nodes = [
        node("Concat", ["cache_in", "x"], ["longer"], axis=2),
        node("Slice", ["longer", "from", "to", "time"], ["cache_out"]),
        node("Conv", ["longer", "kernel"], ["y"]),
    ]
    stored = {"kernel": random(7, RESULTS, FEATURES, 3), "from": [-2], "to": [2**31], "time": [2]}
    inputs = {"x": [1, FEATURES, CHUNK], "cache_in": [1, FEATURES, 2]}
    return model_of(nodes, inputs, {"y": [1, RESULTS, CHUNK], "cache_out": [1, FEATURES, 2]}, stored)


def with_a_growing_cache():
    """Keeps all frames so far, and looks at their mean."""
    nodes = [
        *ENCODER,
        node("Concat", ["memory", "encoded"], ["new_memory"], axis=1),
        node("ReduceMean", ["new_memory"], ["hidden"], axes=[1]),
        HEAD,
    ]
    inputs = {"x": ["batch", 1, FEATURES], "memory": ["batch", "past", FEATURES]}
    outputs = {"y": ["batch", 1, RESULTS], "new_memory": ["batch", "total", FEATURES]}
    return model_of(nodes, inputs, outputs, {"encoder": WEIGHTS["encoder"], "head": random(8, FEATURES, RESULTS)})
