"""Training on a dataset that is mapped and never loaded: one shuffled epoch at 0.4 GB and at 4 GB.

Each job runs in a fresh process, on one thread. Private memory is what the kernel could not take back: anonymous pages,
without the mapped file.
"""

import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from _harness import Run
from _machine import processor
from onnx import TensorProto, helper, numpy_helper

from onnxfit.data.columns import ColumnSource, write_dataset
from onnxfit.schemas.job_protocol import Assignment
from onnxfit.schemas.tasks import Train
from onnxfit.spec import JobSpec

WIDTH, BLOCK, SIZES = 1000, 10_000, (100_000, 1_000_000)


def write_files(folder, rows):
    x = np.random.default_rng(0).standard_normal((BLOCK, WIDTH), np.float32)
    blocks = {"X": x, "target": x[:, :1].copy()}
    columns = [
        ColumnSource(name, block.dtype, (rows, block.shape[1]), [block.tobytes()] * (rows // BLOCK))
        for name, block in blocks.items()
    ]
    write_dataset(folder / "data", columns)
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", size])] for name, size in (("X", WIDTH), ("Y", 1))
    ]
    weights = [numpy_helper.from_array(np.zeros((WIDTH, 1), np.float32), "W")]
    graph = helper.make_graph([helper.make_node("MatMul", ["X", "W"], ["Y"])], "linear", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (folder / "model").write_bytes(model.SerializeToString())


def job(folder, seconds):
    spec = {"model_id": "model", "dataset_id": "data", "epochs": 1, "batch_size": 256, "compile": "off"}
    spec = JobSpec.model_validate(spec | {"optimizer": {"learning_rate": 0.01}})
    files, start = {name: folder / name for name in ("model", "data")}, time.process_time()
    assert Train(Assignment(spec, files, None, "cpu", 1, 600, folder), folder).run(Run(start)).outcome.improved
    seconds.value = time.process_time() - start


def main():
    print(processor())
    spawning = multiprocessing.get_context("spawn")
    for rows in SIZES:
        with tempfile.TemporaryDirectory() as name:
            write_files(Path(name), rows)
            seconds, peak = spawning.Value("d"), 0
            process = spawning.Process(target=job, args=(Path(name), seconds))
            process.start()
            watched = psutil.Process(process.pid)
            while process.is_alive():
                memory = watched.memory_info()
                peak = max(peak, memory.rss - memory.shared)
                time.sleep(0.02)
            assert process.exitcode == 0
            print(
                f"{rows * WIDTH * 4 / 1e9:3.1f} GB: {seconds.value:.1f} s of CPU, {peak / 1e6:.0f} MB of private memory"
            )


if __name__ == "__main__":
    main()
