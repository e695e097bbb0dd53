"""Passes announcements between the processes of one machine, through a named pipe in each one's scratch folder.

They may get lost, and never reach another machine, so whoever waits for one polls as well.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_NAME = "bell"
_CLOSING = b"\n"


class Wakeups:
    def __init__(self, share: Path, hear: Callable[[str], object]) -> None:
        self._path, self._hear = share / _NAME, hear
        self._listener: threading.Thread | None = None
        with suppress(OSError):  # some file systems have no named pipes
            os.mkfifo(self._path)
            self._pipe = os.open(self._path, os.O_RDWR)  # as a writer too, or it would end with each ringer
            self._listener = threading.Thread(target=self._listen, name="bell", daemon=True)
            self._listener.start()

    def ring_others(self, topic: str) -> None:
        with suppress(OSError):
            for share in self._path.parents[1].iterdir():
                if share != self._path.parent:
                    _ring(share / _NAME, topic)

    def close(self) -> None:
        if self._listener:
            os.write(self._pipe, _CLOSING)
            self._listener.join()
            os.close(self._pipe)
            self._listener = None

    def _listen(self) -> None:
        with os.fdopen(self._pipe, "rb", closefd=False) as lines:
            for line in iter(lines.readline, _CLOSING):
                self._hear(line.decode(errors="replace").strip())


def _ring(path: Path, topic: str) -> None:
    """Never waits: with a dead process opening fails, and with a frozen one writing does once the pipe is full."""
    with suppress(OSError):
        pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(pipe, f"{topic}\n".encode())
        finally:
            os.close(pipe)
