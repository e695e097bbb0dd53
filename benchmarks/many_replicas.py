"""How much faster two replicas train a compute-bound model than one. The target is 1.6x.

The model is an MLP (256-512-512-512-1) with Adam, on a real service. Each process has one thread.
A job's whole time is from its start to its end, with the launch and both checks against onnxruntime, which are not
shared. The steps' time is what remains of that after taking away the time of a job with a single step.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np
from _machine import processor
from _service import make_files, moment, serving

SIZES, ROWS = (256, 512, 512, 512, 1), 65_536


def run(service, spec):
    job = service.succeeded(service.submit(spec))
    assert job["progress"]["compiled"] == (spec["compile"] == "on"), job["warnings"]
    return moment(job, "finished") - moment(job, "started"), job["result"]["after"]["loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch", type=int, nargs="+", default=[2048, 8192])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", choices=["off", "on"], default="off")
    options = parser.parse_args()
    print(f"{processor()}, {os.cpu_count()} cores. The median of {options.rounds}. Target: 1.6x.")
    with tempfile.TemporaryDirectory() as name, serving(Path(name), threads=1, device="cpu") as service:
        spec = service.tiny_spec(files=make_files(0, SIZES, ROWS))
        spec |= {"epochs": options.epochs, "optimizer": {"kind": "adam", "learning_rate": 1e-4}}
        for batch in options.batch:
            specs = [
                spec | {"compile": options.compile, "batch_size": batch, "replicas": replicas} for replicas in (1, 2)
            ]
            for each in specs:  # to compile, and to choose the matrix libraries
                run(service, each | {"max_steps": 1})
            whole, steps = [], []
            for _ in range(options.rounds):
                seconds, losses = np.array([run(service, each) for each in specs]).T
                np.testing.assert_allclose(*losses, rtol=0.01)
                whole.append(seconds)
                steps.append(seconds - [run(service, each | {"max_steps": 1})[0] for each in specs])
            for what, rounds in (("the whole job", whole), ("its steps", steps)):
                (one, two), ratios = np.median(rounds, axis=0), sorted(first / second for first, second in rounds)
                print(
                    f"batches of {batch:,}, {what}: one replica {one:.1f} s, two {two:.1f} s, "
                    f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
                )


if __name__ == "__main__":
    main()
