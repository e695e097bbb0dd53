"""Makes a list of instructions cheaper, with the same effect on the arguments."""

import torch

from onnxfit.runtime import collectives
from onnxfit.runtime.tape.instructions import Access, FusedLoop, Instruction, Stage, TorchCall
from onnxfit.runtime.tape.operands import Buffer

BLOCK = 1024  # elements of a fused loop at a time. A handful of such blocks fits in a processor's first cache.
_MOST_FUSED = 256  # instructions in a loop, whose registers lie on the stack

Use = tuple[int, torch.dtype] | None  # where in a buffer a loop goes through it in order; None for any other use


def without_unused(stages: list[Instruction | TorchCall]) -> list[Instruction | TorchCall]:
    """Drop what computes only temporaries that nothing reads."""
    needed: set[Buffer] = set()
    kept = []
    for stage in reversed(stages):
        is_read = any(operand.buffer in needed or not operand.buffer.is_temporary for operand in stage.written)
        if is_read or _has_other_effects(stage):
            kept.append(stage)
            needed.update(operand.buffer for operand in stage.operands)
    return kept[::-1]


def _has_other_effects(stage: Instruction | TorchCall) -> bool:
    """Whether it draws random numbers, which later draws depend on, or other replicas wait for it."""
    if not isinstance(stage, TorchCall):
        return False
    return stage.operator is collectives.SUM or torch.Tag.nondeterministic_seeded in stage.operator.tags


def fused(stages: list[Instruction | TorchCall]) -> list[Stage]:
    """Gather neighbouring instructions of one length into loops, if they have more than a block of elements."""
    result: list[Stage] = []
    loop: _OpenLoop | None = None
    for stage in stages:
        if isinstance(stage, TorchCall) or stage.elements <= BLOCK:
            result.append(stage)
            loop = None
            continue
        if loop is None or not loop.allows(stage):
            loop = _OpenLoop()
            result.append(FusedLoop(loop.instructions))
        loop.add(stage)
    return result


class _OpenLoop:
    """A loop that is still taking instructions."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._uses: dict[Buffer, set[Use]] = {}
        self._written: set[Buffer] = set()

    def allows(self, instruction: Instruction) -> bool:
        """Whether the order of the blocks would still not matter.

        For that, all instructions must go through a buffer in the same way, if one of them writes it.
        """
        if instruction.elements != self.instructions[0].elements or len(self.instructions) == _MOST_FUSED:
            return False
        for position, (buffer, use) in enumerate(_uses(instruction)):
            is_written = position == 0 or buffer in self._written
            if is_written and buffer in self._uses and (use is None or self._uses[buffer] != {use}):
                return False
        return True

    def add(self, instruction: Instruction) -> None:
        self.instructions.append(instruction)
        self._written.add(instruction.operands[0].buffer)
        for buffer, use in _uses(instruction):
            self._uses.setdefault(buffer, set()).add(use)


def _uses(instruction: Instruction) -> list[tuple[Buffer, Use]]:
    pairs = zip(instruction.operands, instruction.access, strict=True)
    return [(each.buffer, (each.offset, each.dtype) if access is Access.IN_ORDER else None) for each, access in pairs]
