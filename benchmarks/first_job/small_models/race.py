"""Lets onnxfit and its peers take turns on each workload, and compares the losses of the weights that they return."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks._service import serving
from benchmarks.first_job.comparison import Comparison
from benchmarks.first_job.small_models.files import write_files
from benchmarks.first_job.small_models.workloads import MNIST, MNIST_AS_FLOATS, TUTORIAL
from onnxfit.client.staging import MultipartFiles, Staged

_ROOT = Path(__file__).parents[3]


@dataclass(frozen=True)
class Peer:
    title: str
    module: str
    python: Path = Path(sys.executable)
    has_momentum: bool = True


@dataclass(frozen=True)
class Run:
    seconds: float
    weights: dict
    seconds_with_imports: float = 0.0


_SKLEARN, _JAX = Peer("scikit-learn", "with_sklearn"), Peer("JAX", "with_jax")
_ORT = Peer("onnxruntime-training", "with_ort", _ROOT / ".venv-onnxruntime-training-cpu/bin/python", has_momentum=False)


def race(folder, rounds):
    for workload, peers in ((TUTORIAL, [_SKLEARN, _JAX, _ORT]), (MNIST, [_JAX, _ORT]), (MNIST_AS_FLOATS, [_JAX, _ORT])):
        case = workload.case(folder)
        write_files(workload, case)
        ours, theirs = [], {peer: [] for peer in peers}
        for _ in range(rounds):
            ours.append(_run_onnxfit(workload, case))
            for peer in peers:
                theirs[peer].append(_run_peer(peer, workload, case))
        for peer, runs in theirs.items():
            losses = _compare_losses(workload, case, peer, ours[-1], runs[-1])
            with_imports = statistics.median(run.seconds_with_imports for run in runs)
            times = [run.seconds for run in ours], [run.seconds for run in runs]
            note = f"{losses}; {with_imports:.3g} s with its imports"
            yield Comparison(workload.recipe.title, peer.title, times[0], times[1], note)


def _run_onnxfit(workload, case):
    with (
        tempfile.TemporaryDirectory(dir=case.folder) as name,
        serving(Path(name), cache_dir=Path(name, "cache")) as service,
    ):
        os.sync()  # or the service's commits would wait for the benchmark's own files
        service.wait_until_idle()
        started = time.perf_counter()
        files = [("model", Staged(case.model.name, case.model)), ("dataset", Staged(case.dataset.name, case.dataset))]
        parts = [*MultipartFiles(files, lambda *_: None).files, ("spec", (None, json.dumps(workload.spec())))]
        id = service.http.post("/jobs", files=parts).raise_for_status().json()["id"]
        service.succeeded(id)
        retrained = Path(name, "retrained.onnx")
        retrained.write_bytes(service.http.get(f"/jobs/{id}/model").raise_for_status().content)
        return Run(time.perf_counter() - started, _weights_in(retrained))


def _run_peer(peer, workload, case):
    assert peer.python.exists(), f"{peer.python} is missing. `make bench-first-job` installs it."
    with tempfile.TemporaryDirectory(dir=case.folder) as name:
        command = [peer.python, "-m", f"{__package__}.peer", peer.module, workload.name, case.folder, name]
        done = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        seconds, with_imports = map(float, done.stdout.split()[-2:])
        model = Path(name, "model.onnx")
        weights = _weights_in(model) if model.exists() else dict(np.load(Path(name, "weights.npz")))
        return Run(seconds, weights, with_imports)


def _weights_in(model):
    return {each.name: numpy_helper.to_array(each) for each in onnx.load(model).graph.initializer}


def _compare_losses(workload, case, peer, our_run, their_run):
    """Measure both results in NumPy, fail unless they agree, and describe them."""
    data = case.data()
    ours, theirs = workload.loss(our_run.weights, data), workload.loss(their_run.weights, data)
    losses = f"losses {ours:.4g} and {theirs:.4g}"
    if workload.recipe.optimizer.get("momentum") and not peer.has_momentum:
        assert theirs < 0.1 * workload.loss(dict(np.load(case.weights)), data), f"{peer.title} has not trained"
        return f"{losses}, not compared: it has no momentum, so it ran plain SGD"
    assert abs(ours - theirs) <= workload.recipe.tolerance * theirs, f"{peer.title} disagrees: {losses}"
    return losses
