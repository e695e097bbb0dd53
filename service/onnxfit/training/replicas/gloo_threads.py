"""Keeps gloo's own threads from stalling an exchange where the replicas use every core."""

import os
from contextlib import suppress
from pathlib import Path

_SOCKET_THREAD = b"gloo_tcp_loop"


def stop_preempting() -> None:
    """Linux only. The thread that watches the sockets keeps its share of time, but no longer takes a core on waking.

    Otherwise many exchanges, however small, last until the scheduler's next tick, which is milliseconds away.
    """
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # the thread has ended, or a sandbox forbids it
            if (thread / "comm").read_bytes().strip() == _SOCKET_THREAD:
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
