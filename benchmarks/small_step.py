"""The tutorial MLP (10-10-10-1, batch 10, Nesterov): onnxfit's real trainer against a hand-written torch loop.

Both run on one thread, in turns, from the same weights on the same batches, and must end at the same loss.
"""

import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import torch
from _harness import processor, run_job
from onnx import helper, numpy_helper

SIZES, ROWS, BATCH, EPOCHS, RATE, ROUNDS = (10, 10, 10, 1), 1000, 10, 100, 1e-4, 5


def make_model(weights):
    nodes, last = [], "X"
    for layer in range(len(SIZES) - 1):
        if layer:
            nodes.append(helper.make_node("Relu", [last], [last := f"hidden{layer}"]))
        nodes.append(helper.make_node("MatMul", [last, f"W{layer}"], [f"product{layer}"]))
        nodes.append(helper.make_node("Add", [f"product{layer}", f"b{layer}"], [last := f"sum{layer}"]))
    ends = [[helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["N", s])] for n, s in (("X", 10), (last, 1))]
    graph = helper.make_graph(nodes, "mlp", *ends, [numpy_helper.from_array(w, name) for name, w in weights.items()])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def hand_written(weights, data):
    """Seconds, and the last epoch's mean loss."""
    w0, b0, w1, b1, w2, b2 = parameters = [torch.tensor(each, requires_grad=True) for each in weights.values()]
    optimizer = torch.optim.SGD(parameters, RATE, momentum=0.9, nesterov=True)
    batches = list(zip(*(torch.tensor(data[name]).split(BATCH) for name in ("X", "target")), strict=True))
    start = time.perf_counter()
    for _ in range(EPOCHS):
        total = 0.0
        for x, y in batches:
            loss = torch.nn.functional.mse_loss(((x @ w0 + b0).relu() @ w1 + b1).relu() @ w2 + b2, y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
    return time.perf_counter() - start, total / len(batches)


def main():
    torch.set_num_threads(1)
    random, weights = np.random.default_rng(0), {}
    for layer, shape in enumerate(pairwise(SIZES)):
        weights[f"W{layer}"] = random.normal(0, 0.3, shape).astype(np.float32)
        weights[f"b{layer}"] = np.zeros(shape[1], np.float32)
    x = random.normal(size=(ROWS, 10)).astype(np.float32)
    model, data = make_model(weights), {"X": x, "target": x @ random.random((10, 1), np.float32) + 2}
    optimizer = {"kind": "sgd", "learning_rate": RATE, "momentum": 0.9, "nesterov": True}
    spec = {"optimizer": optimizer, "epochs": EPOCHS, "batch_size": BATCH, "shuffle": False}
    seconds = {"hand-written torch loop": [], "onnxfit, compile off": [], "onnxfit, compile on": []}
    with tempfile.TemporaryDirectory() as folder:
        first = run_job(model, data, Path(folder), compile="on", **spec)
        for _ in range(ROUNDS):
            took, loss = hand_written(weights, data)
            seconds["hand-written torch loop"].append(took)
            for mode in ("off", "on"):
                run = run_job(model, data, Path(folder), compile=mode, **spec)
                assert run.compiled == (mode == "on")
                np.testing.assert_allclose(run.last_loss, loss, rtol=0.01)
                seconds[f"onnxfit, compile {mode}"].append(run.training_seconds)
    print(f"{processor()}, torch {torch.__version__}, one thread, {ROUNDS} rounds")
    for name, times in seconds.items():
        ratios = [peer / own for peer, own in zip(seconds["hand-written torch loop"], times, strict=True)]
        step = statistics.median(times) / (EPOCHS * ROWS / BATCH) * 1e6
        spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
        print(f"{name:24} {step:6.1f} µs a step {statistics.median(ratios):5.1f}x ({spread})")
    print(f"The first job waited {first.waiting_seconds:.0f} s for the compiler.")


if __name__ == "__main__":
    main()
