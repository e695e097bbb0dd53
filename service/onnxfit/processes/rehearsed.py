"""Keeps a child ready for each task on a job's way, which has already run that task once on made-up files.

A new child spends most of a small task on doing things for the first time: it faults its pages in, and its libraries
set themselves up. Rehearsals pay for that while no task runs, so they take no time from one.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from onnxfit.errors import CannotStart, first_line
from onnxfit.processes.forkserver import Forkserver, Process, fresh_process
from onnxfit.processes.output import PrintedOutput
from onnxfit.schemas.tasks import Declaration, Rehearse
from onnxfit.settings import Settings

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.25  # a job's tasks follow each other more closely than this

TaskType = type[Declaration[Any]]
Scratch = Callable[[], AbstractContextManager[Path]]  # gives a folder for a while


class _RehearsedPool:
    """Holds at most one child for each of some tasks. A thread replaces those that were taken."""

    def __init__(self, server: Forkserver, tasks: Sequence[TaskType], settings: Settings, scratch: Scratch) -> None:
        self._server, self._tasks, self._settings = server, tasks, settings
        self._scratch = scratch
        self._due = list(tasks)
        self._ready: dict[TaskType, Process] = {}
        self._at_work: list[Process] = []  # all that were handed out, rehearsed or not, and may still run
        self._quiet_at = time.monotonic() + _QUIET_SECONDS
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._keep_rehearsing, name="rehearsals", daemon=True)
        self._thread.start()

    def take(self, task: TaskType) -> Process:
        with self._changed:
            self._quiet_at = time.monotonic() + _QUIET_SECONDS
            process = self._ready.pop(task, None)
        if process and process.has_died():
            process.close()
            process = None
        process = process or fresh_process()
        with self._changed:
            self._at_work = [*(each for each in self._at_work if not each.is_closed), process]
            if task in self._tasks and task not in self._due:
                self._due.append(task)
                self._changed.notify()
        return process

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._server.close()  # first, as a rehearsal may be waiting for its imports
        self._thread.join()
        for process in self._ready.values():
            process.close()

    def _keep_rehearsing(self) -> None:
        while task := self._next_due():
            try:
                process = self._rehearse(task)
            except (CannotStart, OSError) as error:  # the task does without, and meets any lasting fault itself
                log.debug("%s could not be rehearsed: %s", task.__name__, first_line(error))
                continue
            with self._changed:
                self._ready[task] = process

    def _next_due(self) -> TaskType | None:
        """Wait until a rehearsal is due and no task runs. Returns None once the pool is closed."""
        with self._changed:
            while not self._is_closed:
                if not self._due:
                    self._changed.wait()
                elif not all(process.is_closed for process in self._at_work):
                    self._changed.wait(_QUIET_SECONDS)
                elif (seconds := self._quiet_at - time.monotonic()) > 0:
                    self._changed.wait(seconds)
                elif (task := self._due.pop(0)) not in self._ready:
                    return task
        return None

    def _rehearse(self, task: TaskType) -> Process:
        cache_dir, cache_bytes = self._settings.cache_folder, int(self._settings.cache_size)
        process = Process(self._server)
        # What it prints is for the service's log, and not for that of the job which gets this child.
        printed = PrintedOutput(process.output.fileno(), lambda text: log.warning("A rehearsal printed: %s", text))
        try:
            with self._scratch() as folder:
                process.rehearse(Rehearse(task, folder, cache_dir, cache_bytes))
            printed.finish()
        except BaseException:
            if not self._is_closed:
                printed.finish()
            process.close()
            raise
        return process


_pool: _RehearsedPool | None = None


def process_for(task: Declaration[Any]) -> Process:
    """A child that has seen no user's files: one that has rehearsed this task, or else a fresh one."""
    if _pool:
        return _pool.take(type(task))
    return fresh_process()


@contextmanager
def rehearsing(server: Forkserver, tasks: Sequence[TaskType], settings: Settings, scratch: Scratch) -> Iterator[None]:
    """Within this block, keep a rehearsed child for each of `tasks`. On leaving, end the forkserver."""
    global _pool
    _pool = pool = _RehearsedPool(server, tasks, settings, scratch)
    try:
        yield
    finally:
        _pool = None
        pool.close()
