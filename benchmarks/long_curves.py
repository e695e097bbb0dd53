"""What the curves of a very fast job cost: in its process, in its supervisor, on disk, and to read.

A child process reports three curves as a trainer would, at 500,000 steps and 1,000 epochs a second.
"""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from onnxfit.api.curve_plot import curves_svg
from onnxfit.api.curve_table import curves_csv
from onnxfit.api.downloads import curves_json
from onnxfit.api.events import Narrator
from onnxfit.children import Child, Limits, Returned, forkserver
from onnxfit.messages import CurvePoints, Report
from onnxfit.records import Progress
from onnxfit.settings import Settings
from onnxfit.spec import JobSpec
from onnxfit.store import Store, curves, jobs, queue, tables

STEPS, STEPS_PER_EPOCH, STEPS_PER_REPORT, REPORT_SECONDS = 10_000_000, 500, 100_000, 0.2


def run(channel):
    """The task. Returns how long each report held it up."""
    random, held = np.random.default_rng(0), []
    for done in range(0, STEPS, STEPS_PER_REPORT):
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
    row = {"id": "job_1", "created_at": 0, "status": "queued", "spec": JobSpec(model_id="model", dataset_id="data")}
    row |= {"wanted_device": "cpu", "progress": Progress(), "warnings": [], "cancel_requested": False}
    tx.execute(tables.jobs.insert().values(row | {"rows_trained": 0, "attempt": 0, "crashes": 0}))
    return queue.claim(tx, "worker_1", "host", ["cpu"], 3600)


def main():
    with tempfile.TemporaryDirectory() as name, Store(Settings(data_dir=name)) as store, forkserver():
        with store.database.write() as tx:
            lease = claimed_job(tx)
        with Child("long_curves", {}, Limits(None, 2**40, "ONNXFIT_JOB"), reports=True) as child:
            start = time.process_time()
            while not isinstance(message := child.poll(), Returned):
                if message:
                    with store.database.write() as tx:
                        queue.record(tx, lease, message)
        print(f"supervisor: {(time.process_time() - start) / len(message.value) / REPORT_SECONDS:.1%} of a core")
        print(f"job: held up {np.median(message.value) * 1000:.1f} ms a report (median)")
        print(f"database: {Path(name, 'onnxfit.db').stat().st_size / STEPS:.1f} bytes a step")
        with store.database.read() as tx:
            job = jobs.get(tx, lease.job_id)
        readers = {
            "svg": ("step", lambda found: [curves_svg("job", found, "step")]),
            "events": ("epoch", lambda found: Narrator(0).news(job, found)),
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


if __name__ == "__main__":
    main()
