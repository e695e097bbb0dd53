"""Gets a trace compiled: from the cache, or by a process of its own."""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

import psutil

from onnxfit.runtime.kernels import toolchain
from onnxfit.runtime.kernels.code_cache import CodeCache, Entry
from onnxfit.training.compiling import graph_pickle
from onnxfit.training.compiling.loading import CompiledStep, load
from onnxfit.training.compiling.request import Request, inductor_settings
from onnxfit.training.compiling.tracing import NotCompilable, Trace


class Compilation:
    """torch's compiler takes a process-wide lock and rewinds the random generator, so it never runs beside training."""

    def __init__(self, trace: Trace, cache: CodeCache, scratch: Path) -> None:
        self.trace, self.cache, self.scratch = trace, cache, scratch
        self.entry: Entry | None = cache.get(trace.key)
        self.process: subprocess.Popen[bytes] | None = None

    def load(self) -> CompiledStep | None:
        """None while it has yet to be compiled."""
        return None if self.entry is None else load(self.entry, self.cache, self.scratch)

    def start(self) -> None:
        try:
            toolchain.compiler()
        except toolchain.BuildFailed as missing:
            raise NotCompilable(str(missing)) from missing
        trace, self.folder = self.trace, Path(mkdtemp(dir=self.scratch))
        graph = graph_pickle.dumps(trace.graph)
        request = Request(graph, trace.signatures, trace.results, trace.threads, self.cache)
        (self.folder / "request.pickle").write_bytes(pickle.dumps(request))
        inductor_folder = self.folder / "inductor" if request.on_cpu else self.cache.inductor_folder
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "onnxfit.training.compiling", self.folder],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | inductor_settings(inductor_folder) | {"TMPDIR": str(self.folder)},
            )

    def wait(self, seconds: float) -> bool:
        """Whether it is compiled by then."""
        assert self.process is not None
        try:
            status = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            return False
        if status:
            last = (self.folder / "log").read_text(errors="replace").strip().splitlines()[-1:]
            reason = last[0][:400] if status > 0 and last else f"status {status}"
            raise NotCompilable(f"torch's compiler failed: {reason}")
        self.entry = {path.name: path.read_bytes() for path in (self.folder / "made").iterdir()}
        self.cache.put(self.trace.key, self.entry)
        return True

    def stop(self) -> None:
        if self.process is None or self.process.poll() is not None:
            return
        for each in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        self.process.wait()
