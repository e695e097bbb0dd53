"""What the curves of a very fast job cost: in its process, in its supervisor, on disk, and to read.

A child process reports three curves as a trainer would, at 500,000 steps and 1,000 epochs a second. Then a real
service answers for the last 1,000,000 steps. The peer of a thinned answer is the whole one.
"""

import argparse
import resource
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from _database import add_jobs
from _service import serving

from onnxfit.api.jobs.curves.downloads import curves_json
from onnxfit.api.jobs.curves.plot import curves_svg
from onnxfit.api.jobs.curves.table import curves_csv
from onnxfit.api.jobs.event_rendering import epochs_after
from onnxfit.processes import forkserver
from onnxfit.processes.child import Child, Limits, Returned
from onnxfit.schemas.descriptions import Progress
from onnxfit.schemas.job_protocol import CurvePoints, Report
from onnxfit.schemas.tasks import ReportingTask
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.jobs import curves, queue, records

STEPS_PER_EPOCH, STEPS_PER_REPORT, REPORT_SECONDS = 500, 100_000, 0.2
SERVED_STEPS, TARGET_SECONDS = 1_000_000, 1


@dataclass
class SendCurves(ReportingTask):
    steps: int

    def run(self, channel):
        return send_curves(channel, self.steps)


def send_curves(channel, total):
    """Returns how long each report held it up."""
    random, held = np.random.default_rng(0), []
    for done in range(0, total, STEPS_PER_REPORT):
        steps = np.arange(done, done + STEPS_PER_REPORT) + 1
        epochs, losses = -(-steps // STEPS_PER_EPOCH), random.random(len(steps), np.float32).astype(np.float64)
        values = {"train/loss": losses, "train/loss/price": losses.copy(), "learning_rate": np.full(len(steps), 0.01)}
        ends = slice(STEPS_PER_EPOCH - 1, None, STEPS_PER_EPOCH)
        points = [CurvePoints(name, "step", epochs, steps, each) for name, each in values.items()]
        points += [CurvePoints(name, "epoch", epochs[ends], steps[ends], each[ends]) for name, each in values.items()]
        start = time.perf_counter()
        channel.send(Report(Progress(step=int(steps[-1])), curves=points))
        held.append(time.perf_counter() - start)
        time.sleep(REPORT_SECONDS)
    return held


def claimed_job(tx):
    add_jobs(tx, 1, project="default", wanted_device="cpu")
    return queue.claim(tx, "worker_1", "host", ["cpu"], 3600)


def time_answers(http, id, after_step, rounds):
    queries = {
        "whole, json": {},
        "1,000 points, json": {"max_points": 1000},
        "1,000 points, csv": {"max_points": 1000, "format": "csv"},
        "svg": {"format": "svg"},
    }
    times = {label: [] for label in queries}
    for _ in range(rounds):
        for label, query in queries.items():
            start = time.perf_counter()
            http.get(f"/jobs/{id}/curves", params=query | {"per": "step", "after_step": after_step}).raise_for_status()
            times[label].append(time.perf_counter() - start)
    print(f"Three curves of {SERVED_STEPS:,} points over HTTP, median of {rounds}:")
    whole = statistics.median(times.pop("whole, json"))
    print(f"  {'whole, json':20} {whole:5.2f} s")
    for label, seconds in times.items():
        median = statistics.median(seconds)
        print(f"  {label:20} {median:5.2f} s (target {TARGET_SECONDS} s), {median / whole:.2f}x the whole")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=10, help="of steps")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    import long_curves  # a child finds the task by this name, and not in `__main__`

    steps = options.millions * 1_000_000
    with tempfile.TemporaryDirectory() as name, Store(Settings(data_dir=Path(name, "data"))) as store, forkserver():
        with store.database.write() as tx:
            lease = claimed_job(tx)
        with Child(long_curves.SendCurves(steps), Limits(None, 2**40, "ONNXFIT_JOB")) as child:
            start = time.process_time()
            while not isinstance(message := child.poll(), Returned):
                if message:
                    with store.database.write() as tx:
                        queue.record(tx, lease, message)
        print(f"supervisor: {(time.process_time() - start) / len(message.value) / REPORT_SECONDS:.1%} of a core")
        print(f"job: held up {np.median(message.value) * 1000:.1f} ms a report (median)")
        print(f"database: {Path(name, 'data/onnxfit.db').stat().st_size / steps:.1f} bytes a step")
        with store.database.read() as tx:
            job = records.get(tx, lease.job_id)
        readers = {
            "svg": ("step", lambda found: [curves_svg("job", found, "step")]),
            "events": ("epoch", lambda found: (each.events for each in epochs_after(0, found))),
            "json": ("step", curves_json),
            "csv": ("step", curves_csv),
        }
        for label, (per, pieces) in readers.items():
            start = time.process_time()
            with store.database.read() as tx:
                found = curves.read(tx, job.id, per, None, store.scratch.share)
            size, peak = sum(map(len, pieces(found))), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(
                f"{label}: {time.process_time() - start:.2f} s of CPU, {size / 1e6:.1f} MB; peak so far {peak:.0f} MiB"
            )
        with serving(Path(name), workers=0) as service:
            time_answers(service.http, job.id, steps - SERVED_STEPS, options.rounds)


if __name__ == "__main__":
    main()
