"""Runs a task in a child process: starts it, enforces its limits, and kills it with all that it started.

This is the parent's side. The child's side is in `inside`.
"""

import logging
import multiprocessing.connection
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, Self

import psutil

from onnxfit.errors import CannotStart, TaskDied
from onnxfit.processes.framing import Inbox
from onnxfit.processes.inside import SHOW_STACKS, Alive, Raised, TaskOrder
from onnxfit.processes.inside import Returned as Returned
from onnxfit.processes.output import PrintedOutput
from onnxfit.processes.rehearsed import process_for
from onnxfit.processes.usage import descendants_of, processor_seconds, require_memory_within
from onnxfit.schemas.job_protocol import Report
from onnxfit.schemas.tasks import AnyTask, Returns, Task
from onnxfit.settings import Settings
from onnxfit.system.model_limits import ModelLimits

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.25
_STACKS_SECONDS = 2  # for a hung child to print its stack traces


@dataclass(frozen=True)
class Limits:
    """What a child process may use. One that passes its time, memory or hang limit is killed."""

    seconds: float | None
    memory_bytes: int
    setting_prefix: str  # of the variables that errors name: "ONNXFIT_TASK" for ONNXFIT_TASK_SECONDS
    threads: int | None = None  # None for all that the process can run
    of_models: ModelLimits = field(default_factory=ModelLimits)
    hang_seconds: float | None = None  # the longest that it may show no sign of life

    @classmethod
    def for_tasks(cls, settings: Settings) -> Self:
        """The limits for short tasks, such as reading an upload."""
        return cls(settings.task_seconds, settings.task_memory, "ONNXFIT_TASK", settings.threads, settings.model_limits)

    @classmethod
    def for_jobs(cls, settings: Settings, threads: int) -> Self:
        """The limits for one attempt at a training job."""
        return cls(
            seconds=settings.job_seconds,
            memory_bytes=settings.job_memory,
            setting_prefix="ONNXFIT_JOB",
            threads=threads,
            of_models=settings.model_limits,
            hang_seconds=settings.hang_seconds,
        )


class Child(Generic[Returns]):
    """A task that runs in a child process. Call `poll` until it returns, since that also enforces the limits.

    What the task prints goes to `hear`, or else to the log.
    """

    def __init__(self, task: AnyTask[Returns], limits: Limits, *, hear: Callable[[str], object] | None = None) -> None:
        self.seconds_excused = 0.0  # the caller sets this to time that must not count towards the limit
        self._on_output = hear or (lambda text: log.warning("%s printed: %s", self._subject, text))
        self._silent_seconds = 0.0  # since the last sign of life
        self._descendants_seconds = 0.0  # their CPU time at the last check
        self._subject = f"The process that ran {task.name}"
        self._limits = limits
        self._descendants: list[psutil.Process] = []
        self._killed = False
        self._limit_error: TaskDied | None = None
        try:
            self._process = process_for(task)
        except CannotStart:
            log.exception("Could not start a process for %s", task.name)
            raise
        self._pipe = self._process.pipe
        self._handle = self._process.handle
        self._inbox = Inbox(self._pipe.fileno())
        self._output = PrintedOutput(self._process.output.fileno(), self._on_output)
        try:
            with suppress(ConnectionError):  # it has died, as `poll` will tell
                self._pipe.send(TaskOrder(task, limits.threads, limits.of_models))
        except BaseException:
            self.close()
            raise
        self._started_at = self._checked_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def kill(self) -> None:
        """Kill the process and its descendants, without waiting for the system to free their memory."""
        if self._killed:
            return
        self._killed = True
        self._find_descendants()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._handle.pid, signal.SIGKILL)
        for process in self._descendants:  # those that left the group
            with suppress(psutil.Error):
                process.kill()
        self._output.finish()

    def close(self) -> None:
        """Kill the process, and wait until it is gone."""
        self.kill()
        self._process.close()

    def poll(self) -> Report | Returned[Returns] | None:
        """Wait a moment for the task's next message, and return None if there is none.

        Raises what the task raised, or `TaskDied` if its process crashed or passed a limit.
        """
        try:
            if not self._limit_error:
                self._enforce_limits()
        except TaskDied as error:
            # It is raised only once the reports in the pipe have been read: one may hold the last checkpoint.
            self._limit_error = error
            self.kill()
        try:
            message = self._receive()
        except (EOFError, OSError):
            death = self._limit_error or TaskDied(f"{self._subject} {cause_of_death(self._process.exit_code())}")
            raise death from None
        if self._limit_error and not isinstance(message, Report):
            raise self._limit_error
        if isinstance(message, Raised):
            if message.traceback:
                self._output.finish()
                self._on_output(message.traceback.rstrip())
            raise message.kind(message.detail, message.code)
        return message

    def request_stop(self) -> None:
        """Ask the task to stop soon, by SIGTERM."""
        with suppress(psutil.Error):
            self._handle.terminate()

    def _receive(self) -> Report | Returned[Returns] | Raised | None:
        """Read the child's messages and its output for a moment. `Alive` only resets the hang timer."""
        pipe = self._pipe.fileno()
        deadline = time.monotonic() + _CHECK_SECONDS
        while (seconds := deadline - time.monotonic()) > 0:
            sources = [pipe]
            if self._output.is_open:
                sources.append(self._output.descriptor)
            ready = multiprocessing.connection.wait(sources, seconds)
            if self._output.descriptor in ready:
                self._output.read()
            if pipe in ready:
                self._silent_seconds = 0
                if (message := self._inbox.read()) and not isinstance(message, Alive):
                    return message
        return None

    def _enforce_limits(self) -> None:
        now = time.monotonic()
        limits = self._limits
        if (elapsed := now - self._checked_at) < _CHECK_SECONDS:
            return
        self._checked_at = now
        if limits.seconds and now - self._started_at - self.seconds_excused > limits.seconds:
            limit = f"{limits.seconds:g} s ({limits.setting_prefix}_SECONDS)"
            raise TaskDied(f"{self._subject} passed its time limit of {limit}.", "timed_out")
        self._find_descendants()
        processes = [self._handle, *self._descendants]
        require_memory_within(limits.memory_bytes, processes, self._subject, f"{limits.setting_prefix}_MEMORY")
        if limits.hang_seconds:
            self._check_for_hang(elapsed, limits.hang_seconds)

    def _check_for_hang(self, elapsed: float, most_seconds: float) -> None:
        """Raise `TaskDied` if the child has shown no sign of life for too long, after it has printed its stacks.

        Signs of life are messages, ticks, and CPU time used by subprocesses such as the compiler. Printing is not one.
        """
        descendants_seconds = sum(map(processor_seconds, self._descendants))
        if descendants_seconds != self._descendants_seconds:
            self._descendants_seconds = descendants_seconds
            self._silent_seconds = 0
        # Time in which no one listened does not count: the supervisor may have been frozen along with the task.
        self._silent_seconds += min(elapsed, 2 * _CHECK_SECONDS)
        if self._silent_seconds <= most_seconds:
            return
        with suppress(psutil.Error):
            self._handle.send_signal(SHOW_STACKS)
        deadline = time.monotonic() + _STACKS_SECONDS
        while self._output.is_open and (seconds := deadline - time.monotonic()) > 0:
            multiprocessing.connection.wait([self._output.descriptor], seconds)
            self._output.read()
        raise TaskDied(f"{self._subject} made no progress for {most_seconds:g} s (ONNXFIT_HANG_SECONDS).", "hung")

    def _find_descendants(self) -> None:
        with suppress(psutil.Error):
            if self._handle.is_running() and self._handle.status() != psutil.STATUS_ZOMBIE:
                self._descendants = descendants_of(self._handle)


def run_task(task: Task[Returns], limits: Limits, meanwhile: Callable[[], None] = lambda: None) -> Returns:
    """Run a task in a child process. Returns what it returns, or raises what it raises.

    `meanwhile` is called a few times a second, and ends the process by raising.
    """
    child = Child(task, limits)
    try:
        while not isinstance(message := child.poll(), Returned):
            meanwhile()
    except BaseException:
        child.close()
        raise
    child.kill()
    threading.Thread(target=child.close, name="reaper", daemon=True).start()
    return message.value


def cause_of_death(exit_code: int | None) -> str:
    """Explain an exit code, as the rest of a sentence that begins with "The process"."""
    if exit_code == -signal.SIGKILL:
        return "was killed (SIGKILL), which often means that the machine ran out of memory."
    if exit_code and exit_code < 0:
        return f"crashed with signal {-exit_code} ({signal.strsignal(-exit_code)})."
    if exit_code is None:
        return "ended with no result."
    return f"ended with exit code {exit_code} and no result."
