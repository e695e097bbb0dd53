"""The wall time and the peak memory of a whole command, with every process that it starts. It needs Linux."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

_SECONDS_BETWEEN_SAMPLES = 0.2  # reading a large process's pages takes milliseconds of the cores that it runs on


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mib: float


def measured(command, **options):
    """Run a command. Returns its `Cost` and its standard output.

    A page that several processes share is divided among them, so the caller must not have loaded the same libraries.
    """
    with tempfile.TemporaryFile("w+") as output:
        began, peak = time.perf_counter(), 0
        process = subprocess.Popen(list(map(str, command)), stdout=output, **options)
        root = psutil.Process(process.pid)
        while process.poll() is None:
            peak = max(peak, _bytes_of_tree(root))
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_BETWEEN_SAMPLES)
        seconds = time.perf_counter() - began
        output.seek(0)
        printed = output.read()
    if process.returncode:
        sys.exit(f"{process.args} failed:\n{printed}")
    return Cost(seconds, peak / 2**20), printed


def _bytes_of_tree(root):
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total
