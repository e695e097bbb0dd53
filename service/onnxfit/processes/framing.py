"""Messages from a child. They are read in pieces, so a child that stops half way through one holds no one up."""

import os
import pickle
from typing import Any

_LENGTH_BYTES = 8
_MOST_AT_ONCE = 2**20


def packed(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def send(descriptor: int, payload: bytes) -> None:
    rest = memoryview(len(payload).to_bytes(_LENGTH_BYTES, "big") + payload)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


class Inbox:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._received = bytearray()
        self._length: int | None = None

    def read(self) -> Any:
        """Call it when there is something to read. None until a message is whole."""
        wanted = self._length or _LENGTH_BYTES
        if not (piece := os.read(self._descriptor, min(wanted - len(self._received), _MOST_AT_ONCE))):
            raise EOFError
        self._received += piece
        if len(self._received) < wanted:
            return None
        whole, self._received = self._received, bytearray()
        if self._length is None:
            self._length = int.from_bytes(whole, "big")
            return None
        self._length = None
        return pickle.loads(whole)
