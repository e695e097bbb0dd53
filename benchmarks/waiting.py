"""How long a user waits for a tiny job on a warm `onnxfit serve`, from the first upload to the end of the download.

The job is an MLP (10-10-10-1) on 100 rows, with every default unless `--rate` is given. The peer is the same job in
this process, with no HTTP, no database and no child process. All take turns, each on other weights, and must return the
same file as the peer.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from itertools import count
from pathlib import Path

from _machine import processor
from _service import make_files, serving

from onnxfit.schemas.job_protocol import Assignment
from onnxfit.schemas.tasks import CheckSpec, InspectModel, ReadDataset, Train
from onnxfit.spec import JobSpec

PAUSE_SECONDS = 1  # before each job, as between a person's requests


class Stopwatch:
    def __init__(self):
        self.phases, self._last = {}, time.perf_counter()

    def lap(self, phase, response):
        now = time.perf_counter()
        self.phases[phase], self._last = now - self._last, now
        return response.raise_for_status()


def one_request(http, watch, spec, model, data):
    parts = {"model": model, "dataset": data, "spec": (None, json.dumps(spec))}
    return result_of(http, watch, http.post("/jobs", files=parts))


def three_requests(http, watch, spec, model, data):
    model_id = watch.lap("upload the model", http.post("/models", files={"file": model})).json()["id"]
    dataset_id = watch.lap("upload the data", http.post("/datasets", files={"file": data})).json()["id"]
    return result_of(http, watch, http.post("/jobs", json={"model_id": model_id, "dataset_id": dataset_id, **spec}))


def result_of(http, watch, submitted):
    id = watch.lap("submit", submitted).json()["id"]
    watch.lap("wait", http.get(f"/jobs/{id}", params={"wait": 60}))
    return watch.lap("download", http.get(f"/jobs/{id}/model")).content


class Unheard:
    def send(self, report):
        pass

    def stop_requested(self):
        return False


def in_process(folder, spec, model, data):
    scratch = Path(tempfile.mkdtemp(dir=folder))
    for name, content in (model, data):
        (scratch / name).write_bytes(content)
    files = {
        "model": InspectModel(scratch / model[0], {}, scratch).run().path,
        "data": ReadDataset(scratch / data[0], data[0], scratch).run().path,
    }
    spec = CheckSpec(JobSpec(model_id="model", dataset_id="data", **spec), files, scratch).run().spec
    assignment = Assignment(spec, files, None, "cpu", 1, 60, folder / "cache")
    return Train(assignment, scratch).run(Unheard()).model.path.read_bytes()


def line(label, times):
    return f"{label:36} {statistics.median(times) * 1000:5.0f} ms ({min(times) * 1000:.0f} to {max(times) * 1000:.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--separate-worker", action="store_true", help="run the job in an `onnxfit worker`")
    parser.add_argument("--rate", type=float, help="a learning rate, with which the job has no trials and no folds")
    options = parser.parse_args()
    spec = {"optimizer": {"learning_rate": options.rate}} if options.rate else {}
    forms = {
        "three requests": (three_requests, PAUSE_SECONDS),
        "one request": (one_request, PAUSE_SECONDS),
        "one request, straight after a job": (one_request, 0),
    }
    laps, peer, seeds = {form: [] for form in forms}, [], count()
    with tempfile.TemporaryDirectory() as name, serving(folder := Path(name), options.separate_worker) as service:
        http, files = service.http, make_files(next(seeds))
        service.wait_until_idle()
        one_request(http, first := Stopwatch(), spec, *files)
        in_process(folder, spec, *files)
        for _ in range(options.rounds):
            results = []
            for form, (run, pause) in forms.items():
                files = make_files(next(seeds))
                time.sleep(pause)
                results.append((files, run(http, watch := Stopwatch(), spec, *files)))
                laps[form].append(watch.phases)
            time.sleep(PAUSE_SECONDS)
            for files, retrained in results:
                start = time.perf_counter()
                expected = in_process(folder, spec, *files)
                peer.append(time.perf_counter() - start)
                assert retrained == expected
    print(f"{processor()}, {os.cpu_count()} cores. Median and range of {options.rounds} rounds.")
    print(line("in this process", peer))
    for form, rounds in laps.items():
        totals = [sum(phases.values()) for phases in rounds]
        print(line(form, totals), f"{statistics.median(totals) / statistics.median(peer):.1f}x")
        for phase in rounds[0]:
            print(line(f"    {phase}", [phases[phase] for phases in rounds]))
    print(f"The first job after the start took {sum(first.phases.values()) * 1000:.0f} ms.")


if __name__ == "__main__":
    main()
