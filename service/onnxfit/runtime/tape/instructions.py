"""What a tape is made of: instructions for C++, loops of them, and calls that stay with torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from onnxfit.runtime.tape.operands import Operand

# The types that the kernels read and write, by their numbers in cpp/tape/copies.h. They compute in the first three.
STORED_TYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)


class Access(Enum):
    """How an instruction goes through an operand."""

    IN_ORDER = auto()  # element after element in memory, one for each element of the instruction
    SCALAR = auto()  # its one element stands for all
    ANY = auto()


class Instruction(NamedTuple):
    """A call of one kernel of `cpp/tape/`. It writes its first operand."""

    kernel: str
    operands: Sequence[Operand]
    access: Sequence[Access]
    sizes: Sequence[int]

    @property
    def written(self) -> Sequence[Operand]:
        return self.operands[:1]

    @property
    def elements(self) -> int:
        """How many elements it goes through in order. It is 0 unless it can do so in blocks."""
        return self.sizes[0] if Access.IN_ORDER in self.access else 0


@dataclass(frozen=True, slots=True)
class TorchCall:
    """A call of one of torch's operators, with operands in place of its tensors."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Operand]  # all that are among its arguments
    changed: list[Operand]  # those of them that it changes in place
    results: list[Operand | None]  # None for one that is absent, or that lies in an input's memory

    @property
    def made(self) -> list[Operand]:
        """The results whose memory it allocates."""
        return [result for result in self.results if result]

    @property
    def written(self) -> Sequence[Operand]:
        return [*self.changed, *self.made]

    @property
    def operands(self) -> Sequence[Operand]:
        return [*self.inputs, *self.made]


@dataclass(frozen=True, slots=True)
class FusedLoop:
    """Instructions of as many elements each, which all finish one block of them before the next."""

    instructions: list[Instruction]

    @property
    def operands(self) -> Sequence[Operand]:
        return [operand for instruction in self.instructions for operand in instruction.operands]


Stage = Instruction | FusedLoop | TorchCall
