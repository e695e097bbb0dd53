"""The processes that tasks run in. Each serves one task, and some are forked before they are needed."""

import logging
import multiprocessing.connection
import multiprocessing.forkserver
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from onnxfit.children import inside
from onnxfit.children.output import Output
from onnxfit.errors import Unavailable

log = logging.getLogger(__name__)

_START_SECONDS = 60  # from the fork, which comes after the forkserver's imports
_LULL_SECONDS = 0.25  # tasks come in bursts, and forking would compete with them
_context = multiprocessing.get_context("forkserver")
_preloads: list[str] = []
# Starting a process polls all the others, and two threads that poll one process lose its exit code.
_processes_lock = threading.Lock()


class Process:
    """Waits for an `inside.Order` on `pipe`."""

    def __init__(self) -> None:
        self.pipe, their_pipe = _context.Pipe()
        their_lifeline, self._lifeline = _context.Pipe(duplex=False)
        self.output, their_output = _context.Pipe(duplex=False)
        self._process = _context.Process(target=inside.main, args=(_preloads, their_pipe, their_lifeline, their_output))
        try:
            with their_pipe, their_lifeline, their_output, _processes_lock:
                self._process.start()
            self.handle = psutil.Process(self._process.pid)
            if not self.pipe.poll(_START_SECONDS):
                self.handle.kill()
            not_preloaded = self.pipe.recv().not_preloaded
        except (OSError, EOFError, psutil.Error) as error:
            self.pipe.close()
            self._lifeline.close()
            self.output.close()
            raise Unavailable("The service could not start a child process. Its log has the details.") from error
        if not_preloaded:
            log.warning("The forkserver could not import %s, so tasks start slowly or fail", ", ".join(not_preloaded))

    def exit_code(self) -> int | None:
        """Waits for the process to end."""
        multiprocessing.connection.wait([self._process.sentinel])
        with _processes_lock:
            return self._process.exitcode

    def close(self) -> None:
        self._lifeline.close()  # this ends it, if nothing else has
        self.exit_code()
        with _processes_lock:
            self._process.close()
        self.pipe.close()
        self.output.close()


class _Spares:
    """Forking a process that has imported torch takes longer than many a task."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._waiting: deque[Process] = deque()
        self._changed = threading.Condition()
        self._refilling = False
        self._lull_at = 0.0

    def take(self) -> Process:
        try:
            while process := self._next():
                if not process.pipe.poll():  # one that waits sends nothing, so this one has died
                    return process
                process.close()
            return Process()
        finally:
            with self._changed:
                self._lull_at = time.monotonic() + _LULL_SECONDS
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
            with suppress(Unavailable):  # the next task meets the same fault, and tells of it
                while self._another_is_due():
                    self._waiting.append(Process())
        finally:
            with self._changed:
                self._refilling = False
                self._changed.notify_all()

    def _another_is_due(self) -> bool:
        """At once if none is left, and else only after a lull."""
        with self._changed:
            while 0 < len(self._waiting) < self._count and (rest := self._lull_at - time.monotonic()) > 0:
                self._changed.wait(rest)
            return len(self._waiting) < self._count


_spares = _Spares(0)


def fresh_process() -> Process:
    """One that has run no task."""
    return _spares.take()


@contextmanager
def _logging_what_is_printed() -> Iterator[None]:
    """By the processes that are started in the block, for as long as they live."""
    reading, writing = os.pipe()

    def pass_on() -> None:
        output = Output(reading, lambda text: log.warning("The forkserver printed: %s", text))
        while output.is_open:
            multiprocessing.connection.wait([reading])
            output.read()
        output.finish()
        os.close(reading)

    usual = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in usual:
            os.dup2(writing, descriptor)
        yield
    finally:
        for descriptor, copy in usual.items():
            os.dup2(copy, descriptor)
            os.close(copy)
        os.close(writing)
        threading.Thread(target=pass_on, name="forkserver output", daemon=True).start()


@contextmanager
def forkserver(*preloads: str, spares: int = 0) -> Iterator[None]:
    """Start importing `preloads` in the process that children are forked from. On leaving, end every child.

    From the first task on, `spares` children are kept ready.
    """
    global _spares
    os.environ["PYTHONSAFEPATH"] = "1"  # else a file in the working directory could stand in for a library
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy sizes this pool on import, by the machine, and has little for it
    _preloads[:] = [inside.__name__, *preloads]
    _context.set_forkserver_preload(_preloads)
    with _logging_what_is_printed():
        multiprocessing.forkserver.ensure_running()
    _spares = _Spares(spares)
    try:
        yield
    finally:
        _spares.close()
        with _processes_lock:
            for process in _context.active_children():
                process.kill()
