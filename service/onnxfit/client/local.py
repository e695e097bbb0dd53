"""A private service for one program, in a subprocess. Its socket is in a folder that no other user can enter."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from onnxfit.errors import refuse_windows

# What a service is mainly for, which decides what it imports ahead. Only one for jobs has a worker.
Purpose = Literal["datasets", "models", "jobs"]

_STOP_SECONDS = 60  # a job takes up to ONNXFIT_STOP_SECONDS for its checkpoint
_LONGEST_SOCKET_FOLDER = 50  # a socket's whole path ends at about 100 bytes
# They may point at a team's service, which this one must not join.
_NOT_INHERITED = ("DATABASE_URL", "STORAGE_URL", "RAY_ADDRESS", "HOST", "PORT", "REQUIRE_KEYS", "WORKERS")


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "onnxfit").expanduser()


def make_private_folder(folder: Path) -> bool:
    """Make a folder in the user's cache. Returns False if it cannot be written, as in a container without a home."""
    with suppress(OSError):
        user_cache().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


class LocalService:
    """A service in a subprocess, which ends with this process, however that ends.

    Its imports take seconds, so start it as early as possible. Its socket accepts requests at once, and they are
    answered after `open`, when it is ready.
    """

    def __init__(self, purpose: Purpose) -> None:
        refuse_windows()
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
        self._folder = Path(tempfile.mkdtemp(prefix="onnxfit-"))
        self._socket_folder = self._folder if is_short else Path(tempfile.mkdtemp(prefix="onnxfit-", dir="/tmp"))
        self.socket = str(self._socket_folder / "socket")
        self._log = self._folder / "service.log"
        with socket.socket(socket.AF_UNIX) as listener, self._log.open("wb") as log:
            listener.bind(self.socket)
            listener.listen()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "onnxfit.serving", purpose, str(listener.fileno()), *self._folders],
                env=_environment() | {"TMPDIR": str(self._socket_folder)},
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C is for this process to act on
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close(gently=False)

    def open(self, data_dir: Path | None) -> None:
        """Have the service begin, with its data in `data_dir`, or else in a folder that goes with it."""
        assert self._process.stdin
        place = (data_dir or self._folder / "data").expanduser().absolute()
        with suppress(BrokenPipeError):  # it has ended, which the first request finds and explains
            self._process.stdin.write(os.fsencode(place) + b"\0")

    @property
    def _folders(self) -> set[Path]:
        return {self._folder, self._socket_folder}

    def why_it_ended(self) -> str | None:
        """Explain why the service has stopped, or return None if it is still running."""
        try:
            code = self._process.wait(0.2)
        except subprocess.TimeoutExpired:
            return None
        lines = self._log.read_text(errors="replace").strip().splitlines() if self._log.exists() else []
        if not lines:
            return f"The local service stopped: its exit code is {code}."
        cause = lines[-1].removeprefix("  | ")
        return f"The local service stopped: {cause}"

    def close(self, *, gently: bool) -> None:
        """Stop the service. `gently` lets a running job write a checkpoint first, unless this call is interrupted."""
        assert self._process.stdin
        if self._process.stdin.closed:
            return
        try:
            if gently:
                self._process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_STOP_SECONDS)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # the forkserver may still be importing torch
            self._process.wait()
            self._process.stdin.close()
            self._keep_log()
            for folder in self._folders:
                shutil.rmtree(folder, ignore_errors=True)

    def _keep_log(self) -> None:
        with suppress(OSError):
            if self._log.stat().st_size and make_private_folder(user_cache()):
                shutil.copyfile(self._log, user_cache() / "service.log")


def _environment() -> dict[str, str]:
    left_out = [f"ONNXFIT_{name}" for name in _NOT_INHERITED]
    variables = {name: value for name, value in os.environ.items() if name.upper() not in left_out}
    if not variables.get("ONNXFIT_CACHE_DIR") and make_private_folder(compiled := user_cache() / "compiled"):
        variables["ONNXFIT_CACHE_DIR"] = str(compiled)
    own = {
        "ONNXFIT_LOG_FORMAT": "text",
        "OPENBLAS_NUM_THREADS": "1",  # NumPy's threads would spin after its import, while the cores are most needed
    }
    return {"ONNXFIT_LOG_LEVEL": "warning"} | variables | own
