"""What a child prints: its beginning as it comes, and its end, which tells of a crash. The rest is left out."""

import os
from collections.abc import Callable
from contextlib import suppress

_PIECE_BYTES = 7000  # fits one entry of a job's log
_MOST_PIECES, _MOST_BYTES = 200, 2**17
_END_BYTES = 4 * _PIECE_BYTES
_PIPE_BYTES = 2**20  # no pipe holds more


class PrintedOutput:
    def __init__(self, descriptor: int, tell: Callable[[str], object]) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor, self._tell = descriptor, tell
        self.is_open = True
        self._untold = b""
        self._pieces = self._bytes = self._left_out = 0

    def read(self) -> bool:
        """Pass on the whole lines that have come, without waiting. Returns whether anything has."""
        try:
            new = os.read(self.descriptor, _PIPE_BYTES)
        except BlockingIOError:
            return False
        self.is_open = bool(new)
        self._untold += new
        while self._pieces < _MOST_PIECES and self._bytes < _MOST_BYTES and (size := self._whole_lines()):
            self._pass_on(size)
        self._left_out += max(0, len(self._untold) - _END_BYTES)
        self._untold = self._untold[-_END_BYTES:]
        return self.is_open

    def finish(self) -> None:
        with suppress(OSError):
            self.read()
        if self._left_out:
            self._tell(f"[{self._left_out:,} bytes of output are left out]")
            self._left_out = 0
        while self._untold:
            self._pass_on(self._whole_lines() or len(self._untold))

    def _whole_lines(self) -> int:
        """The size of the next piece. A line that is longer than a piece is cut."""
        size = self._untold.rfind(b"\n", 0, _PIECE_BYTES) + 1
        return size or (_PIECE_BYTES if len(self._untold) >= _PIECE_BYTES else 0)

    def _pass_on(self, size: int) -> None:
        piece, self._untold = self._untold[:size], self._untold[size:]
        self._pieces += 1
        self._bytes += size
        if text := piece.decode(errors="replace").rstrip():
            self._tell(text)
