"""Measures the memory and CPU time that a task's process and its subprocesses use."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from onnxfit.errors import TaskDied
from onnxfit.processes.inside import RANK_NAME


def require_memory_within(most_bytes: int, processes: Iterable[psutil.Process], subject: str, setting: str) -> None:
    """Raise `TaskDied` if the processes together use more than `most_bytes`.

    The message names `subject` and `setting`.
    """
    if sum(map(_private_memory, processes)) > most_bytes:
        limit = f"{most_bytes / 2**20:,.0f} MiB ({setting})"
        raise TaskDied(f"{subject} passed its memory limit of {limit}.", "out_of_memory")


def descendants_of(process: psutil.Process) -> list[psutil.Process]:
    """All that a process has started, directly or not."""
    if not Path("/proc/thread-self/children").exists():
        return process.children(recursive=True)  # slow, as it reads about every process on the machine
    descendants = []
    parents = [process.pid]
    while parents:
        for pid in _children_of(parents.pop()):
            with suppress(psutil.Error):
                descendants.append(psutil.Process(pid))
                parents.append(pid)
    return descendants


def _children_of(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += map(int, (thread / "children").read_bytes().split())
    return children


def _private_memory(process: psutil.Process) -> int:
    """The process's resident bytes without mapped files, such as a dataset, which the system can drop at any time."""
    try:
        memory = process.memory_info()
    except psutil.Error:
        return 0
    return memory.rss - getattr(memory, "shared", 0)


def processor_seconds(process: psutil.Process) -> float:
    """The CPU time that a process has used, as a sign of life.

    A replica counts as 0, since it may spin while it waits for one that hangs. It sends ticks instead.
    """
    try:
        if process.name().startswith(RANK_NAME):
            return 0
        times = process.cpu_times()
    except psutil.Error:
        return 0
    return times.user + times.system
