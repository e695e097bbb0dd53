"""Sends pickled messages over a pipe, each after its length.

They are read in pieces, so a child that stops half way through one cannot block its reader.
"""

import os
import pickle
from typing import Any

_LENGTH_BYTES = 8
_MOST_AT_ONCE = 2**20


def packed(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def send(descriptor: int, payload: bytes) -> None:
    """Write one packed message, blocking until all of it is in the pipe."""
    rest = memoryview(len(payload).to_bytes(_LENGTH_BYTES, "big") + payload)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


class Inbox:
    """Reassembles the messages that arrive on a pipe."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._received = bytearray()
        self._length: int | None = None  # of the message; None while the length itself is being read

    def read(self) -> Any:
        """Read what has arrived, and return the message once it is whole, or else None.

        Call it only when the pipe is readable. Raises `EOFError` once the pipe has closed.
        """
        wanted = self._length or _LENGTH_BYTES
        piece = os.read(self._descriptor, min(wanted - len(self._received), _MOST_AT_ONCE))
        if not piece:
            raise EOFError
        self._received += piece
        if len(self._received) < wanted:
            return None
        whole = self._received
        self._received = bytearray()
        if self._length is None:
            self._length = int.from_bytes(whole, "big")
            return None
        self._length = None
        return pickle.loads(whole)
