"""Turns stages into the array of words that `cpp/tape/player.cpp` plays. Its `frame.h` describes an instruction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxfit.runtime.tape.instructions import Access, FusedLoop, Instruction, Stage, TorchCall
from onnxfit.runtime.tape.memory import Layout, MemoryPlan
from onnxfit.runtime.tape.operands import Buffer
from onnxfit.runtime.tape.passes import BLOCK

ARENA = 0  # its slot
_REGISTERS = _SCALAR = -1


@dataclass
class Interlude:
    """What Python does in the middle of a step, in this order. Buffers go by their slots."""

    freed: list[int]
    allocated: list[tuple[int, int]] = field(default_factory=list)  # with their bytes
    call: TorchCall | None = None


class Assembly:
    """A tape's code, and what it refers to. A slot is an entry in the table of addresses."""

    def __init__(self, stages: Sequence[Stage], address_of: Callable[[str], int]) -> None:
        """`address_of` finds a kernel by its name."""
        memory = MemoryPlan(stages)
        self.arena = memory.arena
        self.slots: dict[Buffer, int] = {}  # of the buffers that are outside the arena
        self.interludes: list[Interlude] = []
        self._address_of = address_of

        words: list[int] = []
        unused: list[int] = []  # to be freed when Python next has its turn
        for position, stage in enumerate(stages):
            allocated = [(self.place_of(buffer)[0], buffer.nbytes) for buffer in memory.allocated_before[position]]
            call = stage if isinstance(stage, TorchCall) else None
            if call or allocated:
                words += self._encoded("call_python", [len(self.interludes)])
                self.interludes.append(Interlude(unused, allocated, call))
                unused = []
            if isinstance(stage, TorchCall):
                for operand in stage.operands:
                    self.place_of(operand.buffer)
            elif isinstance(stage, FusedLoop):
                words += self._loop(stage, memory.registers[position])
            else:
                words += self._instruction(stage, {})
            unused += [self.slots[buffer] for buffer in memory.freed_after[position]]
        if unused:  # that is in the next step
            self.interludes[0].freed = unused
        self.code = np.array(words, np.intp)

    def place_of(self, buffer: Buffer) -> tuple[int, int]:
        """Return a buffer's slot, and its offset from that slot's address."""
        if buffer in self.arena.offsets:
            return ARENA, self.arena.offsets[buffer]
        return self.slots.setdefault(buffer, len(self.slots) + 1), 0

    def _loop(self, loop: FusedLoop, registers: Layout) -> list[int]:
        inner = [word for each in loop.instructions for word in self._instruction(each, registers.offsets)]
        return self._encoded("fused_loop", [loop.instructions[0].elements, BLOCK, registers.nbytes, len(inner), *inner])

    def _instruction(self, instruction: Instruction, registers: dict[Buffer, int]) -> list[int]:
        words: list[int] = []
        for operand, access in zip(instruction.operands, instruction.access, strict=True):
            if operand.buffer in registers:
                words += [_REGISTERS, registers[operand.buffer], 0]
                continue
            slot, offset = self.place_of(operand.buffer)
            width = operand.dtype.itemsize
            step = 0
            if access is Access.IN_ORDER:
                step = width
            elif access is Access.SCALAR:
                step = _SCALAR
            words += [slot, offset + operand.offset * width, step]
        return self._encoded(instruction.kernel, [*words, *instruction.sizes])

    def _encoded(self, kernel: str, words: list[int]) -> list[int]:
        return [self._address_of(kernel), 2 + len(words), *words]
