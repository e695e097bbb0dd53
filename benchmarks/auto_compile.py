"""Whole jobs with `compile: auto`, against the better of `on` and `off`, with an empty cache and with a full one.

A job's length is the time that its steps take with `off`. A job is stopped once it has clearly lost. Short jobs take
turns for 15 rounds, and the others run once.
"""

import argparse
import gc
import math
import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from _harness import Run, run_job
from _machine import processor
from _service import make_mlp

NETWORKS = {"small": ((10, 10, 10, 1), 10), "wide": ((1024, 1024, 1024, 1), 256)}  # layer sizes and batch size
STEPS_PER_EPOCH = 100


class Limited(Run):
    def __init__(self, seconds, started):
        super().__init__(started)
        self.deadline = started + seconds

    def stop_requested(self):
        return time.perf_counter() > self.deadline


def make_case(sizes, batch):
    model = make_mlp(sizes, random := np.random.default_rng(0))
    x = random.standard_normal((batch * STEPS_PER_EPOCH, sizes[0]), np.float32)
    return model, {"X": x, "target": np.sin(x[:, :1]) + x[:, 1:2]}


def job(case, folder, threads, batch, mode, steps, limit=math.inf):
    """Its seconds, infinite if it was stopped, and its `Run`."""
    length = {"batch_size": batch, "epochs": math.ceil(steps / STEPS_PER_EPOCH), "max_steps": steps}
    listener = partial(Limited, limit)
    gc.collect()  # or a job would pay for the garbage of those before it
    run = run_job(*case, folder, threads, listener=listener, compile=mode, optimizer={"learning_rate": 1e-4}, **length)
    return time.perf_counter() - run.started if run.result else math.inf, run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--seconds", nargs="+", type=float, default=[1, 30, 300])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    print(f"{processor()}, torch {torch.__version__}, {arguments.threads} threads on offer\n")
    print("| network | job | cache | `off` | `on` | `auto` | `auto` over the better |\n" + "| --- " * 7 + "|")
    for name in arguments.only:
        sizes, batch = NETWORKS[name]
        with tempfile.TemporaryDirectory() as folder:
            timed = partial(job, make_case(sizes, batch), Path(folder), arguments.threads, batch)
            rate = np.median(timed("off", 10**7, limit=5)[1].rows_per_second) / batch
            for seconds in arguments.seconds:
                compare(name, timed, Path(folder, "cache", "compiled"), seconds, round(seconds * rate))


def compare(name, timed, cache, seconds, steps):
    def from_empty(mode):
        shutil.rmtree(cache, ignore_errors=True)
        return timed(mode, steps)[0]

    def in_turns(*jobs):
        rounds = [[each() for each in jobs] for _ in range(15 if seconds < 5 else 1)]
        return np.median(rounds, axis=0)

    first_on = from_empty("on")
    later_on, later_auto = in_turns(lambda: timed("on", steps)[0], lambda: timed("auto", steps)[0])
    limit = 1.5 * first_on
    off, first_auto = in_turns(lambda: timed("off", steps, limit)[0], lambda: from_empty("auto"))
    for state, on, auto in (("empty", first_on, first_auto), ("full", later_on, later_auto)):
        cells = [f"{each:.2f} s" if math.isfinite(each) else f"over {limit:.0f} s" for each in (off, on, auto)]
        print(f"| {name} | {seconds:g} s | {state} | {' | '.join(cells)} | {auto / min(off, on):.2f} |", flush=True)


if __name__ == "__main__":
    main()
