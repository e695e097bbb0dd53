"""The child's side of a task: sets the process up, runs the task, and sends its messages to the parent."""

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
from onnxfit.schemas.descriptions import Activity
from onnxfit.schemas.job_protocol import Report
from onnxfit.schemas.tasks import AnyTask, Rehearse, ReportingTask, Returns
from onnxfit.system import cores, liveness
from onnxfit.system.model_limits import ModelLimits, grant_limits

_MOST_MESSAGES_WAITING = 16  # three seconds of reports
_LIVENESS_SECONDS = 0.25
_MOST_SECONDS_SENDING = 1  # that a task waits for a new phase to leave, when the pipe is full
SHOW_STACKS = signal.SIGUSR1  # makes the child print its stack traces and end
RANK_NAME = "replica"  # begins the process name of each replica


@dataclass(frozen=True)
class Started:
    """The child's first message: it has its own process group, and takes SIGTERM as a request to stop.

    It is sent again after a rehearsal.
    """


@dataclass(frozen=True)
class TaskOrder:
    """The parent's last message: the task to run, and the limits that the child enforces on itself."""

    task: AnyTask[Any]
    threads: int | None
    model_limits: ModelLimits


@dataclass(frozen=True)
class Alive:
    """A sign of life: the task has done some work, but has nothing to report."""


@dataclass(frozen=True)
class Returned(Generic[Returns]):
    """The task's last message, if it returned."""

    value: Returns


@dataclass(frozen=True)
class Raised:
    """The task's last message, if it raised. The parent raises `kind(detail, code)`."""

    kind: type[OnnxfitError]
    detail: str
    code: str
    traceback: str | None = None


class PipeChannel:
    """A task's channel to its supervisor.

    A thread writes to the pipe, so that training goes on while the supervisor is busy with the store.
    """

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._stop_requested = False
        self._outbox: queue.Queue[tuple[bytes, threading.Event]] = queue.Queue(_MOST_MESSAGES_WAITING)

    def open(self) -> None:
        """Begin to send what is posted, and signs of life."""
        threading.Thread(target=self._send_messages, name="outbox", daemon=True).start()

    def send(self, report: Report) -> None:
        if report.checkpoint:
            # The supervisor gets to the file later, when the task may have used its name again.
            unique_path = report.checkpoint.with_name(uuid4().hex)
            report = replace(report, checkpoint=report.checkpoint.rename(unique_path))
        sent = self.post(report)
        if report.activity and report.activity == Activity(phase=report.activity.phase):  # and not its progress
            # The phase may be one long call that holds the interpreter's lock, and so keeps the thread from sending.
            sent.wait(_MOST_SECONDS_SENDING)

    def post(self, message: object) -> threading.Event:
        """Queue a message. Returns an event that is set once it has been sent."""
        sent = threading.Event()
        self._outbox.put((framing.packed(message), sent))  # pickled at once, as the task may reuse its arrays
        return sent

    def stop_requested(self) -> bool:
        return self._stop_requested

    def request_stop(self) -> None:
        self._stop_requested = True

    def _send_messages(self) -> None:
        """Send what is posted. While nothing is, send `Alive` whenever the task has ticked."""
        ticks_sent = liveness.ticks()
        try:
            while True:
                try:
                    payload, sent = self._outbox.get(timeout=_LIVENESS_SECONDS)
                except queue.Empty:
                    if ticks_sent == liveness.ticks():
                        continue
                    ticks_sent = liveness.ticks()
                    payload, sent = framing.packed(Alive()), threading.Event()
                framing.send(self._pipe.fileno(), payload)
                sent.set()
        finally:
            os.killpg(0, signal.SIGKILL)  # else the task and its supervisor would wait for each other


def main(pipe: Connection, lifeline: Connection, output: Connection) -> None:
    """Set up a newly forked child, wait for its task, run it, and send the outcome."""
    os.setpgid(0, 0)
    _redirect_output(output)
    _die_with_parent(lifeline)
    _keep_from_subprocesses(pipe)
    _write_proc_file("comm", "spare")
    channel = PipeChannel(pipe)
    signal.signal(signal.SIGTERM, lambda *_: channel.request_stop())
    pipe.send(Started())
    order: Rehearse | TaskOrder
    while isinstance(order := pipe.recv(), Rehearse):
        cores.grant(1)  # so that no pool of threads starts, with a size that the task would be stuck with
        order.run()
        pipe.send(Started())

    channel.open()
    _write_proc_file("comm", order.task.name)  # its name in `ps` and `top`
    _write_proc_file("oom_score_adj", "1000")  # short of memory, Linux kills this and not the service
    cores.grant(order.threads or cores.usable_threads())
    grant_limits(order.model_limits)
    outcome = outcome_of(lambda: _run(order.task, channel))
    sys.stdout.flush()
    sys.stderr.flush()
    channel.post(outcome)
    # Wait to be killed. The parent kills the whole group, and finds subprocesses more easily while this one lives.
    lifeline.poll(None)


def _run(task: AnyTask[Returns], channel: PipeChannel) -> Returns:
    if isinstance(task, ReportingTask):
        return task.run(channel)
    return task.run()


def become_a_rank(rank: int) -> None:
    """Name this process as a replica, and have Linux kill it before the service when memory runs out."""
    _write_proc_file("comm", f"{RANK_NAME} {rank}")
    _write_proc_file("oom_score_adj", "1000")


def outcome_of(call: Callable[[], Returns]) -> Returned[Returns] | Raised:
    """Run `call`, and wrap what it returns or raises in a form that can be sent to the parent."""
    try:
        return Returned(call())
    except OnnxfitError as error:
        # Unpickling a class imports its module, and the parent must not import the tasks' modules.
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return Raised(kind, error.detail, error.code)
    except MemoryError as error:
        return Raised(TaskDied, f"The process ran out of memory: {first_line(error)}", "out_of_memory")
    except Exception as error:
        # A full disk is recognised by its text, since libraries wrap the OSError in their own errors.
        if any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT)):
            return Raised(StorageFull, StorageFull.advice, StorageFull.code)
        detail = f"onnxfit failed unexpectedly ({type(error).__name__}: {first_line(error)}). Its log has the details."
        return Raised(OnnxfitError, detail, OnnxfitError.code, traceback.format_exc())


def _redirect_output(output: Connection) -> None:
    """Send all that this process prints to the parent, with stack traces after a crash."""
    with output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    sys.stdout = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    faulthandler.enable(2)
    faulthandler.register(SHOW_STACKS, 2, chain=True)  # which ends it, so that the stacks are the last it prints


def _write_proc_file(file: str, text: str) -> None:
    """Set a property of this process on Linux. Elsewhere it does nothing."""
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
    """Keep subprocesses from inheriting `pipe`, since the parent learns of a crash when it closes."""

    def after_fork() -> None:
        pipe.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.set_inheritable(pipe.fileno(), False)
    os.register_at_fork(after_in_child=after_fork)
