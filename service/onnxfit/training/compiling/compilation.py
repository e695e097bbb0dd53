"""Gets a trace compiled: from the cache, or by a process of its own."""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

import psutil

from onnxfit.cpp.code_cache import CacheEntry, CodeCache
from onnxfit.training.compiling import graph_pickle
from onnxfit.training.compiling.loading import StepFunction, load
from onnxfit.training.compiling.request import CompileRequest, inductor_settings
from onnxfit.training.compiling.tracing import Trace
from onnxfit.training.step.step import NotCompilable


class Compilation:
    """One trace on its way to a compiled step.

    torch's compiler takes a process-wide lock and rewinds the random generator, so it never runs in the training
    process.
    """

    def __init__(self, trace: Trace, cache: CodeCache, scratch: Path) -> None:
        self.trace, self.cache, self.scratch = trace, cache, scratch
        self.entry: CacheEntry | None = cache.get(trace.key)
        self.process: subprocess.Popen[bytes] | None = None

    def load(self) -> StepFunction | None:
        """Load the compiled step. Returns None if it has yet to be compiled."""
        if self.entry is None:
            return None
        return load(self.entry, self.cache)

    def start(self) -> None:
        """Start the compiler's process."""
        self.folder = Path(mkdtemp(dir=self.scratch))
        trace = self.trace
        graph = graph_pickle.dumps(trace.graph)
        request = CompileRequest(graph, trace.signatures, trace.results)
        (self.folder / "request.pickle").write_bytes(pickle.dumps(request))
        inductor_folder = self.cache.inductor_folder  # the job loads Triton's kernels from there
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "onnxfit.training.compiling", self.folder],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | inductor_settings(inductor_folder) | {"TMPDIR": str(self.folder)},
            )

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds` for the compiler, and cache its result. Returns whether it has finished."""
        assert self.process is not None
        try:
            status = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            return False
        if status:
            log = (self.folder / "log").read_text(errors="replace").strip().splitlines()
            reason = f"status {status}"
            if status > 0 and log:  # a process that a signal has killed has not logged why
                reason = log[-1][:400]
            raise NotCompilable(f"torch's compiler failed: {reason}")
        self.entry = {path.name: path.read_bytes() for path in (self.folder / "made").iterdir()}
        self.cache.put(self.trace.key, self.entry)
        return True

    def stop(self) -> None:
        """Kill the compiler's process and its children, if it still runs."""
        if self.process is None or self.process.poll() is not None:
            return
        for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
