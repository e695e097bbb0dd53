"""What runs inside a child process, around its task."""

import errno
import faulthandler
import fcntl
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Generic
from uuid import uuid4

from onnxfit import errors
from onnxfit.errors import OnnxfitError, StorageFull, TaskDied, first_line
from onnxfit.processes import framing
from onnxfit.schemas.job_protocol import Report
from onnxfit.schemas.tasks import AnyTask, ReportingTask, Returns
from onnxfit.system import cores, liveness
from onnxfit.system.model_limits import ModelLimits, grant_limits

_MOST_MESSAGES_WAITING = 16  # three seconds of reports
_PULSE_SECONDS = 0.25
SHOW_STACKS = signal.SIGUSR1
RANK_NAME = "replica"


@dataclass(frozen=True)
class Started:
    """The child has its own process group, and takes SIGTERM as a request to stop."""


@dataclass(frozen=True)
class TaskOrder:
    task: AnyTask[Any]
    threads: int | None
    model_limits: ModelLimits


@dataclass(frozen=True)
class Alive:
    """The task has done some work, of which there is nothing to report."""


@dataclass(frozen=True)
class Returned(Generic[Returns]):
    value: Returns


@dataclass(frozen=True)
class Raised:
    kind: type[OnnxfitError]
    detail: str
    code: str
    traceback: str | None = None


class PipeChannel:
    """A thread writes to the pipe, so that training goes on while the supervisor is busy with the store."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._stop_requested = False
        self._outbox: queue.Queue[bytes] = queue.Queue(_MOST_MESSAGES_WAITING)
        threading.Thread(target=self._deliver, name="outbox", daemon=True).start()

    def send(self, report: Report) -> None:
        if report.checkpoint:
            # The supervisor gets to the file later, when the task may have used its name again.
            report = replace(report, checkpoint=report.checkpoint.rename(report.checkpoint.with_name(uuid4().hex)))
        self.post(report)

    def post(self, message: object) -> None:
        self._outbox.put(framing.packed(message))  # at once, as the task may reuse its arrays

    def stop_requested(self) -> bool:
        return self._stop_requested

    def request_stop(self) -> None:
        self._stop_requested = True

    def _deliver(self) -> None:
        told = liveness.ticks()
        try:
            while True:
                try:
                    payload = self._outbox.get(timeout=_PULSE_SECONDS)
                except queue.Empty:
                    if told == liveness.ticks():
                        continue
                    told, payload = liveness.ticks(), framing.packed(Alive())
                framing.send(self._pipe.fileno(), payload)
        finally:
            os.killpg(0, signal.SIGKILL)  # else the task and its supervisor would wait for each other


def main(pipe: Connection, lifeline: Connection, output: Connection) -> None:
    os.setpgid(0, 0)
    _print_to(output)
    _die_with_parent(lifeline)
    _keep_from_subprocesses(pipe)
    _tell_linux("comm", "spare")
    channel = PipeChannel(pipe)
    signal.signal(signal.SIGTERM, lambda *_: channel.request_stop())
    pipe.send(Started())
    order: TaskOrder = pipe.recv()

    _tell_linux("comm", order.task.name)  # its name in `ps` and `top`
    _tell_linux("oom_score_adj", "1000")  # short of memory, Linux kills this and not the service
    cores.grant(order.threads or cores.usable_threads())
    grant_limits(order.model_limits)
    outcome = outcome_of(lambda: _run(order.task, channel))
    sys.stdout.flush()
    sys.stderr.flush()
    channel.post(outcome)
    lifeline.poll(None)  # the parent ends the whole group, and finds subprocesses more easily while this one lives


def _run(task: AnyTask[Returns], channel: PipeChannel) -> Returns:
    if isinstance(task, ReportingTask):
        return task.run(channel)
    return task.run()


def become_a_rank(rank: int) -> None:
    _tell_linux("comm", f"{RANK_NAME} {rank}")
    _tell_linux("oom_score_adj", "1000")


def outcome_of(call: Callable[[], Returns]) -> Returned[Returns] | Raised:
    """What `call` returns or raises, in a form that can be sent to the parent."""
    try:
        return Returned(call())
    except OnnxfitError as error:
        # Unpickling a class imports its module, and the parent must not import the tasks' modules.
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return Raised(kind, error.detail, error.code)
    except MemoryError as error:
        return Raised(TaskDied, f"The process ran out of memory: {first_line(error)}", "out_of_memory")
    except Exception as error:
        # By its text, since libraries wrap the OSError in their own.
        if any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT)):
            return Raised(StorageFull, StorageFull.advice, StorageFull.code)
        detail = f"onnxfit failed unexpectedly ({type(error).__name__}: {first_line(error)}). Its log has the details."
        return Raised(OnnxfitError, detail, OnnxfitError.code, traceback.format_exc())


def _print_to(output: Connection) -> None:
    with output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    sys.stdout = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    faulthandler.enable(2)
    faulthandler.register(SHOW_STACKS, 2, chain=True)  # which ends it, so that the stacks are the last it prints


def _tell_linux(file: str, text: str) -> None:
    with suppress(OSError):
        Path("/proc/self", file).write_text(text)


def _die_with_parent(lifeline: Connection) -> None:
    """Kill this process group once the other end of `lifeline`, to which nothing is ever written, closes."""
    if sys.platform == "linux":
        # The kernel does it, so it works even while native code holds the interpreter's lock.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        lifeline.poll(None)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def _keep_from_subprocesses(pipe: Connection) -> None:
    """The parent learns of a crash by the end of `pipe`, so no other process may hold it open."""

    def after_fork() -> None:
        pipe.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.set_inheritable(pipe.fileno(), False)
    os.register_at_fork(after_in_child=after_fork)
