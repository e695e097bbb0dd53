"""Passes announcements between the processes of one machine, through a named pipe in each one's scratch folder.

They may get lost, and never reach another machine, so whoever waits for one polls as well.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_PIPE_NAME = "bell"  # other processes look for it under this name
_CLOSING = b"\n"


class Wakeups:
    """This process's named pipe. A thread calls `on_topic` for each topic that another process writes to it."""

    def __init__(self, share: Path, on_topic: Callable[[str], object]) -> None:
        self._path = share / _PIPE_NAME
        self._on_topic = on_topic
        self._listener: threading.Thread | None = None
        with suppress(OSError):  # some file systems have no named pipes
            os.mkfifo(self._path)
            self._pipe = os.open(self._path, os.O_RDWR)  # as a writer too, or reading would end with each sender
            self._listener = threading.Thread(target=self._listen, name="wakeups", daemon=True)
            self._listener.start()

    def notify_others(self, topic: str) -> None:
        """Send a topic to every other process that uses this scratch folder."""
        with suppress(OSError):
            for share in self._path.parents[1].iterdir():
                if share != self._path.parent:
                    _notify(share / _PIPE_NAME, topic)

    def close(self) -> None:
        if self._listener:
            os.write(self._pipe, _CLOSING)
            self._listener.join()
            os.close(self._pipe)
            self._listener = None

    def _listen(self) -> None:
        with os.fdopen(self._pipe, "rb", closefd=False) as lines:
            for line in iter(lines.readline, _CLOSING):
                self._on_topic(line.decode(errors="replace").strip())


def _notify(path: Path, topic: str) -> None:
    """Write a topic to a pipe without ever waiting.

    If its process is dead, opening fails. If that is frozen, writing fails once the pipe is full.
    """
    with suppress(OSError):
        pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(pipe, f"{topic}\n".encode())
        finally:
            os.close(pipe)
