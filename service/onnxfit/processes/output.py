"""Collects what a child prints: the beginning as it comes, and the end, which explains a crash. The rest is dropped."""

import os
from collections.abc import Callable
from contextlib import suppress

_PIECE_BYTES = 7000  # fits one entry of a job's log
_MOST_PIECES, _MOST_BYTES = 200, 2**17  # of the beginning
_TAIL_BYTES = 4 * _PIECE_BYTES
_PIPE_BYTES = 2**20  # no pipe holds more


class PrintedOutput:
    """Reads a child's output from a pipe, and passes it to `on_text` in pieces of whole lines."""

    def __init__(self, descriptor: int, on_text: Callable[[str], object]) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self._on_text = on_text
        self.is_open = True
        self._pending = b""
        self._pieces = self._bytes = self._left_out = 0

    def read(self) -> bool:
        """Pass on the whole lines that have arrived, without waiting. Returns whether anything was read."""
        try:
            new = os.read(self.descriptor, _PIPE_BYTES)
        except BlockingIOError:
            return False
        self.is_open = bool(new)
        self._pending += new
        while self._pieces < _MOST_PIECES and self._bytes < _MOST_BYTES and (size := self._next_piece_size()):
            self._emit(size)
        self._left_out += max(0, len(self._pending) - _TAIL_BYTES)
        self._pending = self._pending[-_TAIL_BYTES:]
        return self.is_open

    def finish(self) -> None:
        """Pass on the end of the output, after a note of how much was left out."""
        with suppress(OSError):
            self.read()
        if self._left_out:
            self._on_text(f"[{self._left_out:,} bytes of output are left out]")
            self._left_out = 0
        while self._pending:
            self._emit(self._next_piece_size() or len(self._pending))

    def _next_piece_size(self) -> int:
        """The size of the next piece, or 0 if no line is complete. A line that is longer than a piece is cut."""
        size = self._pending.rfind(b"\n", 0, _PIECE_BYTES) + 1
        if not size and len(self._pending) >= _PIECE_BYTES:
            return _PIECE_BYTES
        return size

    def _emit(self, size: int) -> None:
        piece, self._pending = self._pending[:size], self._pending[size:]
        self._pieces += 1
        self._bytes += size
        if text := piece.decode(errors="replace").rstrip():
            self._on_text(text)
