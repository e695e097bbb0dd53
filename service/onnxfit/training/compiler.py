"""Compiles traced steps, in a process of their own, and keeps the results."""

import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp

import psutil
import torch
from torch import Tensor

from onnxfit.training.tracing import NotCompilable, Trace

Compiled = Callable[[list[Tensor]], list[Tensor]]


class Compilation:
    """The compiled form of one trace: loaded from the cache, or being made.

    torch's compiler takes a process-wide lock and rewinds the random generator, so it never runs beside training.
    """

    def __init__(self, trace: Trace, cache_dir: Path, scratch: Path) -> None:
        self.trace, self.cache_dir, self.scratch = trace, cache_dir, scratch
        self.package = cache_dir / "steps" / f"{trace.key}.pt2"
        self.process: subprocess.Popen[bytes] | None = None

    def load(self) -> Compiled | None:
        """None while the cache does not have it."""
        if not self.package.exists():
            return None
        devices = [each.device.index or 0 for each in self.trace.signatures if each.device.type == "cuda"]
        try:
            loader = torch._C._aoti.AOTIModelPackageLoader(str(self.package), "model", True, 1, [*devices, -1][0])
        except RuntimeError:
            self.package.unlink(missing_ok=True)  # damaged, so it is made again
            return None
        return loader.run

    def start(self) -> None:
        compiler = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
        if not shutil.which(compiler):
            raise NotCompilable(f"no C++ compiler was found; install {compiler}, or name another in CXX")
        self.package.parent.mkdir(parents=True, exist_ok=True)
        self.folder = Path(mkdtemp(dir=self.scratch))
        request = self.folder / "request.pickle"
        signatures = [tuple(each) for each in self.trace.signatures]
        request.write_bytes(pickle.dumps((self.trace.graph, signatures, torch.get_num_threads())))
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "onnxfit.training.inductor", request, self.package],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(self.cache_dir / "inductor")},
            )

    def wait(self, seconds: float) -> Compiled | None:
        """None if it is not ready by then."""
        assert self.process is not None
        try:
            status = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        if compiled := self.load():
            return compiled
        last = (self.folder / "log").read_text(errors="replace").strip().splitlines()[-1:]
        raise NotCompilable(f"torch's compiler failed: {last[0][:400] if status > 0 and last else f'status {status}'}")

    def stop(self) -> None:
        if self.process is None or self.process.poll() is not None:
            return
        for each in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
            try:
                each.kill()
            except psutil.NoSuchProcess:
                continue
        self.process.wait()
