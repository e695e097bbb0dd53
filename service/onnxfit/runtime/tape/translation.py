"""Replaces calls of torch's operators by instructions, wherever a rule suits them."""

from dataclasses import replace
from typing import Any

import torch

from onnxfit.runtime.tape.builder import Builder, LeftToTorch, Number, require
from onnxfit.runtime.tape.instructions import STORED_TYPES, Instruction, TorchCall
from onnxfit.runtime.tape.operands import Buffer, Operand, replacing
from onnxfit.runtime.tape.rules import rule_for
from onnxfit.runtime.tape.values import Value


def translate(calls: list[TorchCall], threads: int) -> list[Instruction | TorchCall]:
    """Return a list with the same effect as `calls`."""
    translator = _Translator(threads)
    return [stage for call in calls for stage in translator.stages_for(call)]


class _Translator:
    def __init__(self, threads: int) -> None:
        self._builder = Builder(threads)
        # A rule computes into buffers of its own. These take the place of the recorded results, to save a copy.
        self._replacements: dict[Buffer, Buffer] = {}

    def stages_for(self, call: TorchCall) -> list[Instruction] | list[TorchCall]:
        call = self._with_replacements(call)
        self._builder.instructions = []
        try:
            self._apply_rule(call)
        except LeftToTorch:
            for result in call.made:
                self._replacements.pop(result.buffer, None)
            return [call]
        return self._builder.instructions

    def _with_replacements(self, call: TorchCall) -> TorchCall:
        def replaced(operand: Operand) -> Operand:
            return Operand(self._replacements.get(operand.buffer, operand.buffer), *operand[1:])

        args, kwargs, inputs, changed = replacing(
            Operand, replaced, (call.args, call.kwargs, call.inputs, call.changed)
        )
        return replace(call, args=args, kwargs=kwargs, inputs=inputs, changed=changed)

    def _apply_rule(self, call: TorchCall) -> None:
        rule = rule_for(call.operator)
        targets = call.results if call.made else call.changed
        if rule is None or targets[0] is None:
            raise LeftToTorch
        dtype = _type_to_compute_in(call, targets[0])

        def as_value(operand: Operand) -> Value:
            return Value(self._builder, operand, dtype)

        args, kwargs = replacing(Operand, as_value, (call.args, call.kwargs))
        computed = rule(*args, **kwargs)
        for target, content in zip(targets, computed if isinstance(computed, tuple) else [computed], strict=True):
            if target is None or content is None or not target.size:
                continue
            if isinstance(content, torch.Tensor):
                content = as_value(self._builder.constant(content))
            if not isinstance(content, Value) or not self._is_in_place(call, target, content.operand):
                as_value(target).write(content)

    def _is_in_place(self, call: TorchCall, target: Operand, content: Operand) -> bool:
        """Whether the content is the target already, or has now been made so."""
        if content == target:
            return True
        if call.changed and target in call.changed:
            return False
        is_alike = (content.dtype, content.shape) == (target.dtype, target.shape) and content.is_contiguous(
            target.order
        )
        if not (is_alike and content.buffer.is_temporary and content.is_whole_buffer and target.is_whole_buffer):
            return False
        taken = [each.buffer for each in call.inputs] + [self._replacements.get(each.buffer) for each in call.made]
        if content.buffer in taken:
            return False
        self._replacements[target.buffer] = content.buffer
        return True


def _type_to_compute_in(call: TorchCall, result: Operand) -> torch.dtype:
    """The result's type, or for a comparison its inputs'. Narrower integers and booleans are widened."""
    require(all(operand.dtype in STORED_TYPES for operand in call.operands))
    dtype = result.dtype
    compared = [_stand_in(each) for each in call.args[:2] if isinstance(each, Operand | Number)]
    if dtype == torch.bool and call.inputs and compared:
        dtype = torch.result_type(compared[0], compared[-1])
    if dtype == torch.bool:
        return torch.float32
    return dtype if dtype.is_floating_point else torch.int64


def _stand_in(term: Operand | Number) -> Any:
    """Something that takes the same part in torch's type promotion."""
    if isinstance(term, Operand):
        return torch.empty([0] * len(term.shape), dtype=term.dtype)
    return term
