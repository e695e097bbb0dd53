"""A real `onnxfit serve` on a loopback port. Steps are timed by the job's progress, as any client sees it."""

import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks._service import serving
from benchmarks.peers.rounds import Round, with_checkpoints
from onnxfit.settings import Settings

_POLL_SECONDS = 0.1


def _answer(response):
    if response.is_error:
        raise RuntimeError(f"{response.request.url} answered {response.text}")
    return response.json()


def _upload(http, route, path):
    with path.open("rb") as file:
        return _answer(http.post(route, files={"file": (path.name, file)}))["id"]


def _largest_peak(server):
    """That of the job's process. Only Linux tells another process's peak; elsewhere it is the present size."""
    peaks = []
    for process in server.children(recursive=True):
        with suppress(psutil.Error, OSError):
            peaks.append(process.memory_info().rss)
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks += [1024 * int(size) for size in re.findall(r"VmHWM:\s*(\d+)", status)]
    return max(peaks)


def _watch(case, http, route):
    """The time when the warm-up was seen to be over, and the seconds of a step from then on."""
    recipe, seen, warm, steps, seconds = case.recipe, 0, None, 0, 0.0
    while not (steps and case.is_enough(seen // recipe.steps_per_epoch, seconds)):
        time.sleep(_POLL_SECONDS)
        job = _answer(http.get(route))
        if job["status"] not in ("queued", "running"):
            raise RuntimeError(f"The job ended as {job['status']}: {job['error']}")
        step, speed = job["progress"]["step"], job["progress"]["samples_per_second"]
        if warm:
            steps += step - seen
            seconds += (step - seen) * recipe.batch_size / speed if step > seen else 0
        elif step >= recipe.steps_per_epoch:
            warm = time.perf_counter()
        seen = step
    return warm, seconds / steps


def _round(case, server, http, ids):
    started = time.perf_counter()
    route = f"/jobs/{_answer(http.post('/jobs', json=ids | case.spec('on')))['id']}"
    warm, step_seconds = _watch(case, http, route)
    peak_bytes, cancelled = _largest_peak(server), time.perf_counter()
    job = _answer(http.post(f"{route}/cancel"))
    while job["status"] == "running":
        job = _answer(http.get(route, params={"wait": 60}))
    # The job ends its step first. Curves that the service has yet to store are counted with the checkpoint.
    saving = max(0.0, time.perf_counter() - cancelled - step_seconds)
    warnings = [each["detail"] for each in job["warnings"] if each["code"] in ("not_compiled", "not_batched")]
    return Round(
        with_checkpoints(step_seconds, saving, Settings.model_fields["checkpoint_seconds"].default),
        warm - started,
        _answer(http.get(f"{route}/curves"))["curves"]["train/loss"]["value"][: case.recipe.epochs],
        peak_bytes,
        note=" ".join(warnings) or (None if job["progress"]["compiled"] else "it ran eagerly"),
    )


def rounds(case):
    device = "cuda:0" if case.device == "cuda" else case.device
    with (
        tempfile.TemporaryDirectory(dir=case.folder) as name,
        serving(Path(name), threads=case.threads, device=device, cache_dir=case.folder / "cache") as service,
    ):
        http = service.http
        ids = {"model_id": _upload(http, "/models", case.model), "dataset_id": _upload(http, "/datasets", case.dataset)}
        while True:
            yield _round(case, service.process, http, ids)
