"""Starts a task in a child process, holds it to its limits, and ends it with all that it started."""

import logging
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import psutil

from onnxfit.children import inside
from onnxfit.children.inside import Raised
from onnxfit.children.inside import Returned as Returned
from onnxfit.errors import TaskDied, Unavailable
from onnxfit.messages import Report
from onnxfit.settings import Settings

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.25
_START_SECONDS = 60  # from the fork, which comes after the forkserver's imports
_context = multiprocessing.get_context("forkserver")
_preloads: list[str] = []
# Starting a process polls all the others, and two threads that poll one process lose its exit code.
_processes_lock = threading.Lock()


@contextmanager
def forkserver(*preloads: str) -> Iterator[None]:
    """Start importing `preloads` in the process that children are forked from. On leaving, end every child."""
    os.environ["PYTHONSAFEPATH"] = "1"  # else a file in the working directory could stand in for a library
    _preloads[:] = [inside.__name__, *preloads]
    _context.set_forkserver_preload(_preloads)
    multiprocessing.forkserver.ensure_running()
    try:
        yield
    finally:
        with _processes_lock:
            for process in _context.active_children():
                process.kill()


@dataclass(frozen=True)
class Limits:
    seconds: float | None
    memory_bytes: int
    setting_prefix: str  # of the variables that raise them, as in ONNXFIT_TASK_SECONDS

    @classmethod
    def for_tasks(cls, settings: Settings) -> Self:
        return cls(settings.task_seconds, settings.task_memory, "ONNXFIT_TASK")

    @classmethod
    def for_jobs(cls, settings: Settings) -> Self:
        return cls(settings.job_seconds, settings.job_memory, "ONNXFIT_JOB")


class Child:
    """Runs `run(**arguments)` of the module `task`. With `reports`, that also gets a `channel`."""

    def __init__(self, task: str, arguments: dict[str, Any], limits: Limits, *, reports: bool = False) -> None:
        self._task = task
        self._subject = f"The process that ran {task.rpartition('.')[2]}"
        self._limits = limits
        self._descendants: list[psutil.Process] = []
        self._pipe, their_pipe = _context.Pipe(duplex=False)
        their_lifeline, self._lifeline = _context.Pipe(duplex=False)
        self._process = _context.Process(
            target=inside.main, args=(task, arguments, reports, _preloads, their_pipe, their_lifeline)
        )
        try:
            with their_pipe, their_lifeline, _processes_lock:
                self._process.start()
            self._handle = psutil.Process(self._process.pid)
            if not self._pipe.poll(_START_SECONDS):
                self._handle.kill()
            not_preloaded = self._pipe.recv().not_preloaded
        except (OSError, EOFError, psutil.Error) as error:
            self._pipe.close()
            self._lifeline.close()
            log.exception("Could not start a process for %s", task)
            raise Unavailable("The service could not start a child process. Its log has the details.") from error
        if not_preloaded:
            log.warning("The forkserver could not import %s, so tasks start slowly or fail", ", ".join(not_preloaded))
        self._started_at = self._checked_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._find_descendants()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._handle.pid, signal.SIGKILL)
        for process in self._descendants:  # those that left the group
            with suppress(psutil.Error):
                process.kill()
        self._exit_code()
        with _processes_lock:
            self._process.close()
        self._pipe.close()
        self._lifeline.close()

    def poll(self) -> Report | Returned | None:
        """Wait a moment for the task's next message. Raises what the task raised, or `TaskDied`."""
        self._enforce_limits()
        if not self._pipe.poll(_CHECK_SECONDS):
            return None
        try:
            message = self._pipe.recv()
        except (EOFError, OSError):
            raise TaskDied(f"{self._subject} {_cause_of_death(self._exit_code())}") from None
        if isinstance(message, Raised):
            if message.traceback:
                log.error("%s failed\n%s", self._task, message.traceback)
            raise message.kind(message.detail, message.code)
        return message

    def request_stop(self) -> None:
        with suppress(psutil.Error):
            self._handle.terminate()

    def _enforce_limits(self) -> None:
        now, limits = time.monotonic(), self._limits
        if now - self._checked_at < _CHECK_SECONDS:
            return
        self._checked_at = now
        if limits.seconds and now - self._started_at > limits.seconds:
            limit = f"{limits.seconds:g} s ({limits.setting_prefix}_SECONDS)"
            raise TaskDied(f"{self._subject} passed its time limit of {limit}.", "timed_out")
        self._find_descendants()
        if sum(_private_memory(process) for process in [self._handle, *self._descendants]) > limits.memory_bytes:
            limit = f"{limits.memory_bytes / 2**20:,.0f} MiB ({limits.setting_prefix}_MEMORY)"
            raise TaskDied(f"{self._subject} passed its memory limit of {limit}.", "out_of_memory")

    def _find_descendants(self) -> None:
        with suppress(psutil.Error):
            if self._handle.status() != psutil.STATUS_ZOMBIE:
                self._descendants = self._handle.children(recursive=True)

    def _exit_code(self) -> int | None:
        multiprocessing.connection.wait([self._process.sentinel])
        with _processes_lock:
            return self._process.exitcode


def run_task(task: str, limits: Limits, /, **arguments: Any) -> Any:
    """Return what `run(**arguments)` of the module `task` returns in a child process, or raise what it raises."""
    with Child(task, arguments, limits) as child:
        while not isinstance(message := child.poll(), Returned):
            pass
        return message.value


def _private_memory(process: psutil.Process) -> int:
    """Leaves out mapped files, such as a dataset, which the system can drop at any time."""
    try:
        memory = process.memory_info()
    except psutil.Error:
        return 0
    return memory.rss - getattr(memory, "shared", 0)


def _cause_of_death(exit_code: int | None) -> str:
    if exit_code == -signal.SIGKILL:
        return "was killed (SIGKILL), which often means that the machine ran out of memory."
    if exit_code and exit_code < 0:
        return f"crashed with signal {-exit_code} ({signal.strsignal(-exit_code)})."
    return f"ended with exit code {exit_code} and no result."
