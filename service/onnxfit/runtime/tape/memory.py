"""Decides where each temporary buffer lives, and for how long."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from onnxfit.runtime.tape.instructions import Access, FusedLoop, Stage, TorchCall
from onnxfit.runtime.tape.operands import Buffer
from onnxfit.runtime.tape.passes import BLOCK

_ALIGNMENT = 64
_MOST_IN_THE_ARENA = 2**20  # bytes of one buffer. Larger ones come and go, so that a tape needs no more than torch.


class Layout:
    """Offsets in one block of memory, for buffers that take turns in it."""

    def __init__(self, stages: Sequence[Stage], sizes: Mapping[Buffer, int]) -> None:
        """Place the buffers in `sizes`, for as long as these stages use them."""
        self.offsets: dict[Buffer, int] = {}
        self.nbytes = 0
        free: dict[int, list[int]] = defaultdict(list)  # offsets, by size
        rounded = {buffer: -(-size // _ALIGNMENT) * _ALIGNMENT for buffer, size in sizes.items()}
        firsts, lasts = first_and_last_uses(stages)
        for first, last in zip(firsts, lasts, strict=True):
            for buffer in filter(rounded.__contains__, first):
                if not free[rounded[buffer]]:
                    free[rounded[buffer]].append(self.nbytes)
                    self.nbytes += rounded[buffer]
                self.offsets[buffer] = free[rounded[buffer]].pop()  # the latest to be freed is still in the cache
            for buffer in filter(rounded.__contains__, last):
                free[rounded[buffer]].append(self.offsets[buffer])


class MemoryPlan:
    """Puts each temporary in a loop's registers or in the arena, unless it is allocated anew in each step."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        firsts, lasts = first_and_last_uses(stages)
        self.registers: dict[int, Layout] = {}  # this and the next two are by the stage's position
        self.allocated_before: list[list[Buffer]] = []
        self.freed_after: list[list[Buffer]] = []
        in_arena: dict[Buffer, int] = {}
        in_registers: dict[Buffer, int] = {}
        for position, stage in enumerate(stages):
            elsewhere: set[Buffer] = set()
            if isinstance(stage, TorchCall):
                elsewhere = {operand.buffer for operand in stage.made}
            elif isinstance(stage, FusedLoop):
                in_registers = _register_sizes(stage, set(firsts[position]) & set(lasts[position]))
                self.registers[position] = Layout(stage.instructions, in_registers)
                elsewhere = set(in_registers)
            to_place = [buffer for buffer in firsts[position] if buffer not in elsewhere]
            in_arena |= {buffer: buffer.nbytes for buffer in to_place if buffer.nbytes <= _MOST_IN_THE_ARENA}
            self.allocated_before.append([buffer for buffer in to_place if buffer not in in_arena])
            self.freed_after.append(
                [each for each in lasts[position] if each not in in_arena and each not in in_registers]
            )
        self.arena = Layout(stages, in_arena)


def first_and_last_uses(stages: Sequence[Stage]) -> tuple[list[list[Buffer]], list[list[Buffer]]]:
    """List, for each stage, the temporaries that it is the first to use, and those that it is the last to."""
    firsts: list[list[Buffer]] = [[] for _ in stages]
    lasts: list[list[Buffer]] = [[] for _ in stages]
    latest: dict[Buffer, int] = {}
    for position, stage in enumerate(stages):
        for operand in stage.operands:
            if operand.buffer not in latest and operand.buffer.is_temporary:
                firsts[position].append(operand.buffer)
            latest[operand.buffer] = position
    for buffer, position in latest.items():
        if buffer.is_temporary:
            lasts[position].append(buffer)
    return firsts, lasts


def _register_sizes(loop: FusedLoop, only_here: set[Buffer]) -> dict[Buffer, int]:
    """Choose the buffers of which a loop needs just one block at a time, and give the bytes of that."""
    sizes: dict[Buffer, int] = {}
    needed_whole: set[Buffer] = set()
    for instruction in loop.instructions:
        for operand, access in zip(instruction.operands, instruction.access, strict=True):
            sizes[operand.buffer] = BLOCK * operand.dtype.itemsize
            if access is not Access.IN_ORDER or operand.offset:
                needed_whole.add(operand.buffer)
    return {buffer: size for buffer, size in sizes.items() if buffer in only_here and buffer not in needed_whole}
