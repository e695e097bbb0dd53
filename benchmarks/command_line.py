"""How long `onnxfit --help` takes, beside a bare Python; and a tiny `onnxfit train`, beside importing torch."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _machine import processor
from _service import make_files

PROGRAM = Path(sys.executable).with_name("onnxfit")


def seconds(command, variables):
    start = time.perf_counter()
    subprocess.run(command, env=variables, check=True, capture_output=True)
    return time.perf_counter() - start


def compare(title, command, peer, rounds, variables):
    turns = [(seconds(command, variables), seconds([sys.executable, "-c", peer], variables)) for _ in range(rounds)]
    ours, theirs = (statistics.median(each) for each in zip(*turns, strict=True))
    print(f"{title}: {ours:.2f} s (at most {max(turns)[0]:.2f}), {ours / theirs:.1f}x `python -c {peer!r}`")


def main():
    print(processor())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        variables = os.environ | {"ONNXFIT_URL": "", "XDG_CACHE_HOME": name}
        model, data = folder / "model.onnx", folder / "data.npz"
        for file, content in make_files(seed=0):
            (folder / file).write_bytes(content)
        compare("--help", [PROGRAM, "--help"], "pass", 15, variables)
        compare("train --help", [PROGRAM, "train", "--help"], "pass", 15, variables)
        compare("train", [PROGRAM, "train", model, data, "-o", folder / "out.onnx"], "import torch", 5, variables)


if __name__ == "__main__":
    main()
