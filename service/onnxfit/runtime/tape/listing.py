"""A tape as text."""

from collections.abc import Sequence

from onnxfit.runtime.tape.instructions import FusedLoop, Instruction, Stage, TorchCall
from onnxfit.runtime.tape.operands import Buffer, Operand, replacing


def listing(stages: Sequence[Stage]) -> str:
    """Write a line for each instruction and call."""
    names: dict[Buffer, str] = {}

    def text(operand: Operand) -> str:
        buffer = operand.buffer
        if buffer.argument is not None:
            names[buffer] = f"a{buffer.argument}"
        name = names.setdefault(buffer, f"{'t' if buffer.is_temporary else 'c'}{len(names)}")
        offset = f"+{operand.offset}" if operand.offset else ""
        return f"{name}{offset}{list(operand.shape)}"

    def line(stage: Instruction | TorchCall) -> str:
        if isinstance(stage, Instruction):
            result, *inputs = map(text, stage.operands)
            return f"{result} = {stage.kernel}({', '.join(inputs)})"
        arguments = [str(each) for each in replacing(Operand, text, stage.args)]
        arguments += [f"{name}={each}" for name, each in replacing(Operand, text, stage.kwargs).items()]
        return f"{', '.join(map(text, stage.written))} = torch.ops.{stage.operator}({', '.join(arguments)})"

    lines = []
    for stage in stages:
        if isinstance(stage, FusedLoop):
            lines.append(f"for each block of {stage.instructions[0].elements} elements:")
            lines += [f"    {line(instruction)}" for instruction in stage.instructions]
        else:
            lines.append(line(stage))
    return "\n".join(lines) + "\n"
