"""How long a user waits for a tiny job on a warm `onnxfit serve`, from the first upload to the end of the download.

The job is an MLP (10-10-10-1) on 100 rows, with every default. The peer is the same job in this process, with no HTTP,
no database and no child process. All take turns, each on other weights, and must return the same file as the peer.
"""

import argparse
import io
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, pairwise
from pathlib import Path

import httpx
import numpy as np
import onnx
from _harness import processor
from onnx import helper, numpy_helper

from onnxfit.messages import Assignment
from onnxfit.spec import JobSpec
from onnxfit.tasks import check_spec, inspect_model, read_dataset, train

SIZES, ROWS = (10, 10, 10, 1), 100
PAUSE_SECONDS = 1  # before each job, as between a person's requests


def make_files(seed):
    random, nodes, weights, last = np.random.default_rng(seed), [], [], "X"
    for layer, shape in enumerate(pairwise(SIZES)):
        if layer:
            nodes.append(helper.make_node("Relu", [last], [last := f"hidden{layer}"]))
        nodes.append(helper.make_node("Gemm", [last, f"W{layer}", f"b{layer}"], [last := f"sum{layer}"]))
        weights.append(numpy_helper.from_array(random.normal(0, 0.3, shape).astype(np.float32), f"W{layer}"))
        weights.append(numpy_helper.from_array(np.zeros(shape[1], np.float32), f"b{layer}"))
    ends = [[helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["N", s])] for n, s in (("X", 10), (last, 1))]
    graph = helper.make_graph(nodes, "mlp", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    x = random.normal(size=(ROWS, 10)).astype(np.float32)
    np.savez(data := io.BytesIO(), X=x, target=x @ random.random((10, 1), np.float32))
    return ("model.onnx", model.SerializeToString()), ("data.npz", data.getvalue())


@contextmanager
def serving(folder, separate_worker):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve = ["serve", "--port", str(port)]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ONNXFIT_")}
    with ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("w")), []
        for arguments in [[*serve, "--workers", "0"], ["worker"]] if separate_worker else [serve]:
            command = [Path(sys.executable).with_name("onnxfit"), *arguments, "--data-dir", folder / "data"]
            processes.append(stack.enter_context(subprocess.Popen(command, env=variables, stdout=log, stderr=log)))
            stack.callback(processes[-1].terminate)
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", timeout=120, trust_env=False))
        while not has_a_worker(http):
            assert all(process.poll() is None for process in processes), (folder / "log").read_text()
            time.sleep(0.2)
        yield http


def has_a_worker(http):
    with suppress(httpx.TransportError):
        return http.get("/workers").json()["items"]


class Stopwatch:
    def __init__(self):
        self.phases, self._last = {}, time.perf_counter()

    def lap(self, phase, response):
        now = time.perf_counter()
        self.phases[phase], self._last = now - self._last, now
        return response.raise_for_status()


def one_request(http, watch, model, data):
    return result_of(http, watch, http.post("/jobs", files={"model": model, "dataset": data}))


def three_requests(http, watch, model, data):
    model_id = watch.lap("upload the model", http.post("/models", files={"file": model})).json()["id"]
    dataset_id = watch.lap("upload the data", http.post("/datasets", files={"file": data})).json()["id"]
    return result_of(http, watch, http.post("/jobs", json={"model_id": model_id, "dataset_id": dataset_id}))


def result_of(http, watch, submitted):
    id = watch.lap("submit", submitted).json()["id"]
    watch.lap("wait", http.get(f"/jobs/{id}", params={"wait": 60}))
    return watch.lap("download", http.get(f"/jobs/{id}/model")).content


class Unheard:
    def send(self, report):
        pass

    def stop_requested(self):
        return False


def in_process(folder, model, data):
    scratch = Path(tempfile.mkdtemp(dir=folder))
    for name, content in (model, data):
        (scratch / name).write_bytes(content)
    files = {
        "model": inspect_model.run(scratch / model[0], {}, scratch).path,
        "data": read_dataset.run(scratch / data[0], data[0], scratch).path,
    }
    spec = check_spec.run(JobSpec(model_id="model", dataset_id="data"), files, scratch).spec
    assignment = Assignment(spec, files, None, "cpu", 1, 60, folder / "cache")
    return train.run(assignment, Unheard(), scratch).model.path.read_bytes()


def line(label, times):
    return f"{label:36} {statistics.median(times) * 1000:5.0f} ms ({min(times) * 1000:.0f} to {max(times) * 1000:.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--separate-worker", action="store_true", help="run the job in an `onnxfit worker`")
    options = parser.parse_args()
    forms = {
        "three requests": (three_requests, PAUSE_SECONDS),
        "one request": (one_request, PAUSE_SECONDS),
        "one request, straight after a job": (one_request, 0),
    }
    laps, peer, seeds = {form: [] for form in forms}, [], count()
    with tempfile.TemporaryDirectory() as name, serving(folder := Path(name), options.separate_worker) as http:
        files = make_files(next(seeds))
        one_request(http, first := Stopwatch(), *files)
        in_process(folder, *files)
        for _ in range(options.rounds):
            results = []
            for form, (run, pause) in forms.items():
                files = make_files(next(seeds))
                time.sleep(pause)
                results.append((files, run(http, watch := Stopwatch(), *files)))
                laps[form].append(watch.phases)
            time.sleep(PAUSE_SECONDS)
            for files, retrained in results:
                start = time.perf_counter()
                expected = in_process(folder, *files)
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
