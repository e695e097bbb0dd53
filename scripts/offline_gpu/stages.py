"""The three checks of a GPU, each under a time limit."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from wheels import ROOT

STAGES = ("job", "tests", "bench")
SECONDS = 450  # with the time to stop, a stage stays under 8 minutes

_SECONDS_TO_STOP = 10
_MOST_TEST_PROCESSES = 4  # they share one GPU
_VARIABLES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the machine's own plugins are none of ours
}


def arguments_of(stage: str, device: str) -> list[str]:
    """For Python. On the CPU, the tests are those that have a stand-in for CUDA."""
    if stage == "job":
        return ["-m", "tests.training.cuda.main_job", device]
    if stage == "tests":
        chosen = "gpu" if device == "cuda" else "not gpu and not slow"
        processes = min(_MOST_TEST_PROCESSES, len(os.sched_getaffinity(0)))
        return [
            "-m",
            "pytest",
            "tests/training/cuda",
            "-m",
            chosen,
            "-p",
            "xdist",
            f"-n{processes}",
            "--tb=short",
            "-rfEs",
        ]
    # A small model and a large one, as there is an aim for each. More would not compile in time.
    workloads = ["--only", "mlp", "resnet"]
    return ["-m", "benchmarks.peers", "--device", device, "--rounds", "2", "--peers", "off", "on", *workloads]


def run_stage(stage: str, command: list[str | Path], seconds: float = SECONDS) -> bool:
    """Whether it passed in time."""
    print(f"== {stage}", flush=True)
    started = time.monotonic()
    process = subprocess.Popen(command, cwd=ROOT, env=os.environ | _VARIABLES, start_new_session=True)
    try:
        outcome = "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "ran out of time"
    finally:
        _end(process)
    print(f"== {stage} {outcome} after {time.monotonic() - started:.0f} s", flush=True)
    return outcome == "passed"


def _end(process: subprocess.Popen[bytes]) -> None:
    """With all that it has started. It is interrupted first, so that pytest reports the failures that it has seen."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(_SECONDS_TO_STOP)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
