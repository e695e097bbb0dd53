"""Runs of bytes that stay in their file until they are needed, and files that are put together from such pieces."""

import mmap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from onnx import TensorProto

_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Span:
    """`length` bytes of a file, from `offset` on."""

    path: Path
    offset: int
    length: int

    @classmethod
    def of(cls, tensor: TensorProto, folder: Path) -> Self:
        """Return where an external tensor's bytes lie. Its location must be one that onnxfit wrote."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        return cls(folder / entries["location"], int(entries["offset"]), int(entries["length"]))

    def __len__(self) -> int:
        return self.length

    def blocks(self) -> Iterator[bytes]:
        """Read the bytes, a mebibyte at a time."""
        left = self.length
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offset)
            while left:
                if not (block := file.read(min(left, _BLOCK_BYTES))):
                    raise EOFError(f"{self.path} is cut short.")
                left -= len(block)
                yield block

    def read(self) -> bytes:
        return b"".join(self.blocks())

    def mapped(self) -> memoryview:
        """Map the bytes, read-only. Only the pages that are used get read, and they go with the last view of them."""
        before = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), before + self.length, access=mmap.ACCESS_READ, offset=self.offset - before)
        return memoryview(pages)[before:]

    def replacing(self, changed: Mapping["Span", memoryview]) -> list["Piece"]:
        """Return the span in pieces, with new bytes for some separate parts of it."""
        pieces: list[Piece] = []
        done = self.offset
        for part in sorted(changed, key=lambda part: part.offset):
            assert len(changed[part]) == len(part)
            pieces += [Span(self.path, done, part.offset - done), changed[part]]
            done = part.offset + part.length
        return [*pieces, Span(self.path, done, self.offset + self.length - done)]


Piece = bytes | memoryview | Span


def point_at(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Make a tensor external data at this place. Entries that it has already stay, but the new ones overrule them."""
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def bring_inside(tensor: TensorProto, content: bytes) -> None:
    """Make an external tensor hold its own bytes."""
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.DEFAULT
    tensor.raw_data = content


def blocks_of(pieces: Iterable[Piece]) -> Iterator[bytes | memoryview]:
    """Yield the bytes of all pieces in order, with little of them in memory at once."""
    for piece in pieces:
        if isinstance(piece, Span):
            yield from piece.blocks()
        else:
            yield piece
