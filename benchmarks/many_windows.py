"""Measures the memory of jobs on the windows of a table of 10,000,000 rows, beside a job on its plain rows.

Each submission and each job has a fresh process. Its memory is by how much that grew at its peak, the pages of the
mapped table included. The files need 1 GB of disk, and are deleted.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
from onnx import TensorProto, helper, numpy_helper
from pyarrow import csv

from onnxfit.schemas.job_protocol import Assignment
from onnxfit.schemas.tasks import CheckSpec, InspectModel, ReadDataset, Train
from onnxfit.spec import JobSpec

SERIES, FEATURES = 100, 2
WINDOWS = {"target": "load", "window": {"order_by": "time", "series": "meter"}}
STEPS = {"max_steps": 2000, "batch_size": 256, "optimizer": {"kind": "adam"}}
# Each job's past steps, its horizon and its spec.
JOBS = {
    "plain rows, gradient steps": (1, 1, {"target": "load", "inputs": {"past": ["heat", "heat"]}, **STEPS}),
    "windows, gradient steps": (24, 4, WINDOWS | STEPS),
    "longer windows, gradient steps": (336, 48, WINDOWS | STEPS),
    "windows, the solver": (24, 4, WINDOWS | {"optimizer": {"kind": "lbfgs"}, "epochs": 1}),
}


def write_table(path, rows):
    """Hourly readings of many meters, sorted by time, so that the series are interleaved."""
    random, steps = np.random.default_rng(0), np.arange(rows) // SERIES
    times = pc.strftime(pa.array(steps * 3600 + 1_400_000_400, pa.timestamp("s")), "%d.%m.%Y %H:%M")
    heat = random.normal(size=rows)
    load = np.sin(steps / 4) + heat / 10
    csv.write_csv(
        pa.table({"time": times, "meter": np.arange(rows) % SERIES, "heat": heat.round(3), "load": load.round(3)}), path
    )
    return ReadDataset(path, path.name, path.parent).run().path


def linear_model(length, horizon):
    weights = np.random.default_rng(0).normal(0, 0.01, (length * FEATURES, horizon)).astype(np.float32)
    nodes = [helper.make_node("Flatten", ["past"], ["flat"]), helper.make_node("MatMul", ["flat", "W"], ["next"])]
    past = helper.make_tensor_value_info("past", TensorProto.FLOAT, ["N", length, FEATURES])
    following = helper.make_tensor_value_info("next", TensorProto.FLOAT, ["N", horizon])
    graph = helper.make_graph(nodes, "linear", [past], [following], [numpy_helper.from_array(weights, "W")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


class Unheard:
    def send(self, report):
        pass

    def stop_requested(self):
        return False


def measured(task, *arguments):
    """Runs a task. Returns its result, the megabytes by which the process grew, and the seconds."""
    import onnxfit.tasks.preload  # noqa: F401  (as a worker's processes have)

    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    result = task.run(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return result, (peak - before) / 1e6, time.perf_counter() - started


def job_on(table, length, horizon, spec):
    """The memory and the time of the submission and of the job, as cells of a table."""
    scratch = Path(mkdtemp(dir=table.parent))
    (scratch / "model.onnx").write_bytes(linear_model(length, horizon).SerializeToString())
    files = {"model": InspectModel(scratch / "model.onnx", {}, scratch).run().path, "data": table}
    request = JobSpec(model_id="model", dataset_id="data", compile="off", **spec)
    checked, *submission = in_fresh_process(measured, CheckSpec(request, files, scratch))
    assignment = Assignment(checked.spec, files | checked.prepared, None, "cpu", 1, 600, scratch)
    _, *job = in_fresh_process(measured, Train(assignment, scratch), Unheard())
    return " | ".join(f"{megabytes:,.0f} MB, {seconds:.0f} s" for megabytes, seconds in (submission, job))


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    with TemporaryDirectory() as folder:
        table = in_fresh_process(write_table, Path(folder) / "meters.csv", rows)
        print(f"{rows:,} rows, stored in {table.stat().st_size / 1e6:,.0f} MB")
        print("| job | past and horizon | as copies | submission | job |")
        print("| --- " * 5 + "|")
        for name, (length, horizon, spec) in JOBS.items():
            copies = 4 * rows * (length * FEATURES + horizon) / 1e6
            cells = job_on(table, length, horizon, spec)
            print(f"| {name} | {length} and {horizon} | {copies:,.0f} MB | {cells} |", flush=True)


if __name__ == "__main__":
    main()
