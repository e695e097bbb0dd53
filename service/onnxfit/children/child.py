"""Starts a task in a child process, holds it to its limits, and ends it with all that it started."""

import logging
import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

from onnxfit.children.inside import Order, Raised
from onnxfit.children.inside import Returned as Returned
from onnxfit.children.processes import fresh_process
from onnxfit.errors import TaskDied, Unavailable
from onnxfit.messages import Report
from onnxfit.settings import Settings

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.25


@dataclass(frozen=True)
class Limits:
    seconds: float | None
    memory_bytes: int
    setting_prefix: str  # of the variables that raise them, as in ONNXFIT_TASK_SECONDS
    threads: int | None = None  # None for all that the process can run

    @classmethod
    def for_tasks(cls, settings: Settings) -> Self:
        return cls(settings.task_seconds, settings.task_memory, "ONNXFIT_TASK", settings.threads)

    @classmethod
    def for_jobs(cls, settings: Settings, threads: int) -> Self:
        return cls(settings.job_seconds, settings.job_memory, "ONNXFIT_JOB", threads)


class Child:
    """Runs `run(**arguments)` of the module `task`. With `reports`, that also gets a `channel`."""

    def __init__(self, task: str, arguments: dict[str, Any], limits: Limits, *, reports: bool = False) -> None:
        self._task = task
        self._subject = f"The process that ran {task.rpartition('.')[2]}"
        self._limits = limits
        self._descendants: list[psutil.Process] = []
        self._killed = False
        try:
            self._process = fresh_process()
        except Unavailable:
            log.exception("Could not start a process for %s", task)
            raise
        self._pipe, self._handle = self._process.pipe, self._process.handle
        try:
            with suppress(ConnectionError):  # it has died, as `poll` will tell
                self._pipe.send(Order(task, arguments, reports, limits.threads))
        except BaseException:
            self.close()
            raise
        self._started_at = self._checked_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def kill(self) -> None:
        """It runs no further, but the system takes a while to free its memory."""
        if self._killed:
            return
        self._killed = True
        self._find_descendants()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._handle.pid, signal.SIGKILL)
        for process in self._descendants:  # those that left the group
            with suppress(psutil.Error):
                process.kill()

    def close(self) -> None:
        """Kill it, and wait until it is gone."""
        self.kill()
        self._process.close()

    def poll(self) -> Report | Returned | None:
        """Wait a moment for the task's next message. Raises what the task raised, or `TaskDied`."""
        self._enforce_limits()
        if not self._pipe.poll(_CHECK_SECONDS):
            return None
        try:
            message = self._pipe.recv()
        except (EOFError, OSError):
            raise TaskDied(f"{self._subject} {_cause_of_death(self._process.exit_code())}") from None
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
            if self._handle.is_running() and self._handle.status() != psutil.STATUS_ZOMBIE:
                self._descendants = _descendants_of(self._handle)


def run_task(task: str, limits: Limits, /, **arguments: Any) -> Any:
    """Return what `run(**arguments)` of the module `task` returns in a child process, or raise what it raises."""
    child = Child(task, arguments, limits)
    try:
        while not isinstance(message := child.poll(), Returned):
            pass
    except BaseException:
        child.close()
        raise
    child.kill()
    threading.Thread(target=child.close, name="reaper", daemon=True).start()
    return message.value


def _descendants_of(process: psutil.Process) -> list[psutil.Process]:
    if not Path("/proc/thread-self/children").exists():
        return process.children(recursive=True)  # slow, as it reads of every process on the machine
    found, parents = [], [process.pid]
    while parents:
        for pid in _children_of(parents.pop()):
            with suppress(psutil.Error):
                found.append(psutil.Process(pid))
                parents.append(pid)
    return found


def _children_of(pid: int) -> list[int]:
    found: list[int] = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                found += map(int, (thread / "children").read_bytes().split())
    return found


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
