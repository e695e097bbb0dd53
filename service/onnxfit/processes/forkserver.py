"""Provides the processes that tasks run in. Each serves one task, and a few are forked before they are needed.

They are forked from the forkserver (`__main__.py`), which has done the slow imports once.
"""

import json
import logging
import multiprocessing.connection
import os
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO

import psutil

from onnxfit.errors import CannotStart
from onnxfit.processes.output import PrintedOutput

log = logging.getLogger(__name__)

_START_SECONDS = 60  # from the fork, which comes after the forkserver's imports
_IDLE_SECONDS = 0.25  # to wait before a refill: tasks come in bursts, and forking would compete with them


class Forkserver:
    """The service's handle on the forkserver process. It starts that again if it has died."""

    def __init__(self, preloads: Sequence[str]) -> None:
        self._preloads = preloads
        self._lock = threading.Lock()
        self._is_closed = False
        self.has_failed = False  # whether the latest try to start a child failed
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def fork(self, connections: Sequence[Connection]) -> None:
        """Ask for a new child, which gets these connections."""
        socket.send_fds(self.start(), [b"f"], [connection.fileno() for connection in connections])

    def start(self) -> socket.socket:
        """Start the forkserver unless it is running, and return the socket to it."""
        with self._lock:
            if self._is_closed:
                raise BrokenPipeError("The forkserver has been ended.")
            if self._running and self._running[0].poll() is not None:
                log.warning("The forkserver has died, and is started again")
                self._running[1].close()
                self._running = None
            self._running = self._running or self._launch()
            return self._running[1]

    def close(self) -> None:
        """Kill the forkserver and all its children."""
        with self._lock:
            self._is_closed = True
            if not self._running:
                return
            process, control = self._running
            self._running = None
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children():
                with suppress(psutil.Error):
                    child.kill()
        process.kill()
        process.wait()
        control.close()

    def _launch(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        variables = {
            "PYTHONSAFEPATH": "1",  # else a file in the working directory could stand in for a library
            "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread per core on import, and has little use for them
        }
        with theirs:
            arguments = [str(theirs.fileno()), json.dumps(sys.path), *self._preloads]
            process = subprocess.Popen(
                [sys.executable, "-m", "onnxfit.processes", *arguments],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )
        threading.Thread(target=_log_output, args=(process.stdout,), name="forkserver output", daemon=True).start()
        return process, ours


def _log_output(stream: IO[bytes]) -> None:
    with stream:
        output = PrintedOutput(stream.fileno(), lambda text: log.warning("The forkserver printed: %s", text))
        while output.is_open:
            multiprocessing.connection.wait([stream.fileno()])
            output.read()
        output.finish()


class Process:
    """A forked child that waits for an `inside.TaskOrder` on `pipe`.

    `output` carries what it prints. It dies when its lifeline, a pipe that only this process holds open, closes.
    """

    def __init__(self, forkserver: Forkserver) -> None:
        self._exit_code: int | None = None
        self.is_closed = False
        try:
            with ExitStack() as ours:
                self._fork(forkserver, ours)
                self.handle = psutil.Process(self._status.recv())
                self._wait_until_started()
                self._connections = ours.pop_all()
        except (OSError, EOFError, psutil.Error) as error:
            forkserver.has_failed = True
            raise CannotStart("The service could not start a child process. Its log has the details.") from error
        forkserver.has_failed = False

    def _fork(self, forkserver: Forkserver, ours: ExitStack) -> None:
        """Make the child's pipes and have it forked. Our ends go into `ours`, and its ends are closed here."""
        with ExitStack() as theirs:
            self._status, their_status = Pipe(duplex=False)
            self.pipe, their_pipe = Pipe()
            their_lifeline, self._lifeline = Pipe(duplex=False)
            self.output, their_output = Pipe(duplex=False)
            for connection in (self._status, self.pipe, self._lifeline, self.output):
                ours.enter_context(connection)
            passed = (their_status, their_pipe, their_lifeline, their_output)
            forkserver.fork([theirs.enter_context(connection) for connection in passed])

    def _wait_until_started(self) -> None:
        if not self.pipe.poll(_START_SECONDS):
            self.handle.kill()
        self.pipe.recv()  # `inside.Started`

    def rehearse(self, rehearsal: object) -> None:
        """Have the child run a `Rehearse` of the task that it will get, and wait until it has."""
        try:
            self.pipe.send(rehearsal)
            self._wait_until_started()
        except (OSError, EOFError, psutil.Error) as error:
            raise CannotStart("The child process ended in its rehearsal.") from error

    def has_died(self) -> bool:
        """Whether a child that has no task yet is gone. Such a one sends nothing, so its pipe is readable only then."""
        return self.pipe.poll()

    def exit_code(self) -> int | None:
        """Wait for the process to end, and return its exit code.

        It is None if the forkserver has died, as only that knows it.
        """
        if self._exit_code is None:
            with suppress(EOFError, OSError):
                self._exit_code = self._status.recv()
        return self._exit_code

    def close(self) -> None:
        self._lifeline.close()  # this ends it, if nothing else has
        self.exit_code()
        self._connections.close()
        self.is_closed = True


class _SparePool:
    """Keeps children forked in advance, since forking with torch imported takes longer than many tasks."""

    def __init__(self, forkserver: Forkserver, count: int) -> None:
        self.forkserver = forkserver
        self._count = count
        self._waiting: deque[Process] = deque()
        self._changed = threading.Condition()
        self._refilling = False
        self._idle_at = 0.0

    def take(self) -> Process:
        """Hand out a spare, or fork a child if none is left. The pool refills in the background."""
        try:
            while process := self._next():
                if not process.has_died():
                    return process
                process.close()
            return Process(self.forkserver)
        finally:
            with self._changed:
                self._idle_at = time.monotonic() + _IDLE_SECONDS
                self._changed.notify_all()
                if self._count and not self._refilling:
                    self._refilling = True
                    threading.Thread(target=self._refill, name="spares", daemon=True).start()

    def close(self) -> None:
        with self._changed:
            self._count = 0
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._refilling)
        while process := self._next():
            process.close()

    def _next(self) -> Process | None:
        with self._changed:
            return self._waiting.popleft() if self._waiting else None

    def _refill(self) -> None:
        try:
            with suppress(CannotStart):  # the next task meets the same fault, and tells of it
                while self._another_is_due():
                    self._waiting.append(Process(self.forkserver))
        finally:
            with self._changed:
                self._refilling = False
                self._changed.notify_all()

    def _another_is_due(self) -> bool:
        """Whether to fork another spare. While some are left, it first waits for a pause between tasks."""
        with self._changed:
            while 0 < len(self._waiting) < self._count and (rest := self._idle_at - time.monotonic()) > 0:
                self._changed.wait(rest)
            return len(self._waiting) < self._count


_spares = _SparePool(Forkserver([]), 0)


def fresh_process() -> Process:
    """A child process that has run no task yet."""
    return _spares.take()


def require_processes() -> None:
    """Raise `CannotStart` if the latest process could not be started, and another cannot either."""
    if _spares.forkserver.has_failed:
        Process(_spares.forkserver).close()


@contextmanager
def forkserver(*preloads: str, spares: int = 0) -> Iterator[Forkserver]:
    """Start importing `preloads` in the process that children are forked from. On leaving, end every child.

    From the first task on, `spares` children are kept ready.
    """
    global _spares
    server = Forkserver(preloads)
    outer_pool = _spares
    server.start()
    _spares = _SparePool(server, spares)
    try:
        yield server
    finally:
        own_pool = _spares
        _spares = outer_pool
        server.close()  # first, as a spare may be waiting for its imports
        own_pool.close()
