"""Whole commands with no server and an empty cache, beside a bare import of torch; and the help, beside bare Python."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks._service import make_files
from benchmarks.first_job.comparison import Comparison

ONNXFIT = Path(sys.executable).with_name("onnxfit")
FIT = "import onnxfit; onnxfit.fit('model.onnx', 'data.csv').save('out.onnx')"
BESIDE_TORCH = {
    "`onnxfit train` of a tiny job": [ONNXFIT, "train", "model.onnx", "data.csv", "-o", "out.onnx"],
    "`onnxfit.fit` of the same": [sys.executable, "-c", FIT],
    "`onnxfit preview`": [ONNXFIT, "preview", "data.csv"],
    "`onnxfit inspect`": [ONNXFIT, "inspect", "model.onnx"],
}
BESIDE_PYTHON = {
    "`onnxfit --help`": [ONNXFIT, "--help"],
    "`onnxfit train --help`": [ONNXFIT, "train", "--help"],
}


def comparisons(folder, rounds):
    write_files(folder)
    yield from compare(BESIDE_TORCH, "import torch", folder, rounds)
    yield from compare(BESIDE_PYTHON, "pass", folder, 3 * rounds)


def write_files(folder):
    """An untrained MLP (10-10-10-1), and a table of 100 rows."""
    for name, content in make_files(seed=0):
        (folder / name).write_bytes(content)
    with np.load(folder / "data.npz") as arrays:
        table = np.hstack([arrays["X"], arrays["target"]])
    names = [f"x{column}" for column in range(table.shape[1] - 1)]
    np.savetxt(folder / "data.csv", table, "%.6g", ",", header=",".join([*names, "target"]), comments="")


def compare(commands, program, folder, rounds):
    peer = [sys.executable, "-c", program]
    seconds_of(peer, folder)  # so that the libraries' files are in memory for both sides
    seconds = {work: [] for work in commands}
    peer_seconds = []
    for _ in range(rounds):
        peer_seconds.append(seconds_of(peer, folder))
        for work, command in commands.items():
            seconds[work].append(seconds_of(command, folder))
    for work in commands:
        yield Comparison(work, f"`python -c {program!r}`", seconds[work], peer_seconds)


def seconds_of(command, folder):
    """Time a command from its start to its exit, with no settings and an empty cache."""
    (folder / "out.onnx").unlink(missing_ok=True)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ONNXFIT_")}
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        start = time.perf_counter()
        finished = subprocess.run(command, cwd=folder, env=variables | {"XDG_CACHE_HOME": cache}, capture_output=True)
        seconds = time.perf_counter() - start
    if finished.returncode:
        sys.exit(f"{command} failed:\n{finished.stderr.decode()}")
    return seconds
