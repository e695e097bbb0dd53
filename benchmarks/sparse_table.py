"""Adagrad on an embedding table: what a step costs at 1,000,000 rows against 10,000, through onnxfit's real trainer.

The two sizes take turns, on one thread. Saving the last checkpoint is no step, and takes longer for the larger
table, so a step's time is the median over the job's own reports of its speed.
"""

import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from _harness import run_job
from _machine import processor
from onnx import TensorProto, helper, numpy_helper

SIZES, WIDTH, BATCH, ROWS, EPOCHS, ROUNDS = (10_000, 1_000_000), 64, 256, 256 * 400, 16, 3


def make_case(size):
    random = np.random.default_rng(0)
    table = numpy_helper.from_array(random.standard_normal((size, WIDTH), np.float32), "table")
    inputs = [helper.make_tensor_value_info("id", TensorProto.INT64, ["N"])]
    outputs = [helper.make_tensor_value_info("vector", TensorProto.FLOAT, ["N", WIDTH])]
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "id"], ["vector"])], "table", inputs, outputs, [table]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model, {"id": random.integers(size, size=ROWS), "target": random.standard_normal((ROWS, WIDTH), np.float32)}


def main():
    cases = {size: make_case(size) for size in SIZES}
    spec = {"optimizer": {"kind": "adagrad", "learning_rate": 0.1}, "batch_size": BATCH, "epochs": EPOCHS}
    print(f"{processor()}, torch {torch.__version__}, one thread, {ROUNDS} rounds")
    with tempfile.TemporaryDirectory() as folder:
        for mode in ("off", "on"):
            steps = {size: [] for size in SIZES}
            for _ in range(ROUNDS):
                for size, case in cases.items():
                    run = run_job(*case, Path(folder), compile=mode, **spec)
                    assert (run.compiled, run.spec.optimizer.sparse, run.result.improved) == (mode == "on", True, True)
                    steps[size].append(BATCH / statistics.median(run.rows_per_second) * 1e6)
            small, large = steps.values()
            ratios = np.divide(large, small)
            times = f"{np.median(small):.0f} µs a step at {SIZES[0]:,} rows, {np.median(large):.0f} at {SIZES[1]:,}"
            print(f"compile {mode:3}: {times}: {np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})")


if __name__ == "__main__":
    main()
