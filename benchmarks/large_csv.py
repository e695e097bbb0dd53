"""Converts a CSV of 100 MB and one of 1 GB, and compares with `pyarrow.csv.read_csv` on the same threads.

Each measurement has a fresh process that imports no torch. The files need 3 GB of disk, and are deleted.
"""

import argparse
import io
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pyarrow as pa
from pyarrow import csv

from onnxfit.data.tables import convert_table


def write_table(path, megabytes):
    """Sixteen columns of floats, three of integers and one of classes."""
    random, rows = np.random.default_rng(0), 20_000
    columns = {f"x{i}": random.normal(size=rows).round(6) for i in range(16)}
    columns |= {f"n{i}": random.integers(0, 100_000, rows) for i in range(3)}
    columns["label"] = random.choice(["setosa", "versicolor", "virginica"], rows)
    csv.write_csv(pa.table(columns), text := io.BytesIO(), csv.WriteOptions(quoting_style="none"))
    header, _, body = text.getvalue().partition(b"\n")
    with path.open("wb") as file:
        file.write(header + b"\n")
        while file.tell() < megabytes * 1e6:
            file.write(body)


def measure(reader, path, threads):
    """Seconds, seconds of CPU time, and the megabytes by which the process grew at its peak."""
    pa.set_cpu_count(threads)
    before, started, cpu = psutil.Process().memory_info().rss, time.perf_counter(), time.process_time()
    if reader == "pyarrow":
        csv.read_csv(path)
    else:
        convert_table(path, path.name, path.with_suffix(".tar"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return time.perf_counter() - started, time.process_time() - cpu, (peak - before) / 1e6


def in_fresh_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--threads", type=int, default=min(pa.cpu_count(), 8))
    arguments = parser.parse_args()
    print(f"{arguments.threads} threads")
    print("| size | pyarrow | onnxfit | ratio | ratio of CPU time | pyarrow's memory | onnxfit's memory |")
    print("| --- " * 7 + "|")
    for megabytes in arguments.megabytes:
        with TemporaryDirectory() as folder:
            write_table(path := Path(folder) / "table.csv", megabytes)
            theirs, ours = (in_fresh_process(reader, path, arguments.threads) for reader in ("pyarrow", "onnxfit"))
        print(
            f"| {megabytes} MB | {theirs[0]:.2f} s | {ours[0]:.2f} s | {ours[0] / theirs[0]:.2f} "
            f"| {ours[1] / theirs[1]:.2f} | {theirs[2]:.0f} MB | {ours[2]:.0f} MB |"
        )


if __name__ == "__main__":
    main()
