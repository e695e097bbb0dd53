"""Runs one workload: each contestant in a process of its own, and one round each in turn."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.peers.contestants import BASELINE, CONTESTANTS
from benchmarks.peers.rounds import Round

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Entry:
    """One contestant's results on one workload."""

    name: str
    rounds: list[Round] = field(default_factory=list)
    cached: bool = False  # whether it found all of its compiled code
    unable: str | None = None
    failure: str | None = None


def environment(folder, device, threads):
    """Equal threads for every library, and caches that last as long as the folder."""
    counts = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC")
    return (os.environ | dict.fromkeys(counts, str(threads))) | {
        "JAX_PLATFORMS": device,
        "JAX_COMPILATION_CACHE_DIR": str(folder / CONTESTANTS["jax"].cache),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the others wait on the same GPU
    }


class _Runner:
    def __init__(self, name, case, stack):
        self.entry, self.contestant, self.case, self.stack = Entry(name), CONTESTANTS[name], case, stack
        self.log = case.files / f"{name}.log"
        self.process = None
        self.python = Path(sys.executable)
        if name == "ort":
            home = ROOT / f".venv-onnxruntime-training-{case.device}"
            self.python = home / "bin" / "python"
            if not (home / ".installed").exists():
                self.entry.unable = "it is not installed; `make bench-peers` does that, on Python 3.11 or 3.12"

    def take_turn(self):
        entry = self.entry
        if entry.unable or entry.failure:
            return
        cached_before = None if self.process else self._cached_files()
        self.process = self.process or self._start()
        with suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")
        if not (line := self.process.stdout.readline()):
            status = self.process.wait()
            print(self.log.read_text(errors="replace")[-4000:], file=sys.stderr)
            entry.failure = f"its process ended with status {status}"
        elif "unable" in (answer := json.loads(line)):
            entry.unable = answer["unable"]
        else:
            entry.rounds.append(Round(**answer))
        if cached_before:
            entry.cached = self._cached_files() <= cached_before

    def _start(self):
        """Not before its first turn, so that its imports slow nobody's round."""
        case, pipe = self.case, subprocess.PIPE
        arguments = (self.entry.name, case.name, case.folder, case.device, case.threads, case.seconds)
        command = [self.python, "-m", "benchmarks.peers.child", *map(str, arguments)]
        variables = environment(case.folder, case.device, case.threads)
        if self.entry.name == "compile":
            variables["TORCHINDUCTOR_CACHE_DIR"] = str(case.folder / self.contestant.cache)
        with self.log.open("w") as log:
            process = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=log, cwd=ROOT, env=variables)
        self.stack.callback(process.wait)
        self.stack.callback(process.stdin.close)  # which ends it
        return process

    def _cached_files(self):
        cache = self.contestant.cache
        return {path for path in (self.case.folder / cache).rglob("*") if path.is_file()} if cache else set()


def race(case, names, rounds):
    with ExitStack() as stack:
        runners = [_Runner(name, case, stack) for name in names]
        for number in range(1, rounds + 1):
            print(f"{case.name}: round {number} of {rounds}", file=sys.stderr)
            for runner in runners:
                runner.take_turn()
    entries = {runner.entry.name: runner.entry for runner in runners}
    for entry in entries.values():
        tolerance = max(case.recipe.tolerance, CONTESTANTS[entry.name].tolerance)
        entry.failure = entry.failure or _disagreement(entry, entries[BASELINE], tolerance)
    return entries


def _disagreement(entry, baseline, tolerance):
    """Every epoch up to the compared one counts, in every round."""
    for result in entry.rounds if baseline.rounds else []:
        for epoch, (own, expected) in enumerate(zip(result.losses, baseline.rounds[0].losses, strict=True), 1):
            agrees = own is not None and abs(own - expected) <= tolerance * abs(expected)
            if result.same_maths and not agrees:
                return f"its loss in epoch {epoch} is {own}, and the eager loop's {expected}"
    return None
