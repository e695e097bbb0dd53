"""Runs a function once on real tensors, and notes each operator that it calls."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from onnxfit.runtime import collectives
from onnxfit.runtime.tape.instructions import TorchCall
from onnxfit.runtime.tape.operands import Buffer, Operand, all_of, replacing
from onnxfit.torch_internals.dispatch import DispatchMode
from onnxfit.torch_internals.operators import is_written_in, written_arguments

aten = torch.ops.aten
# These read a tensor's numbers without calling an operator.
_READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr)
_READERS_OF_LISTS = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
_RESIZING = (aten.resize_, aten.resize_as_, aten.set_)
_STATISTICS = (3, 4)  # among the arguments of `native_batch_norm`, whose schema does not say that it changes them
_IS_TRAINING = 5


class NotRecordable(Exception):
    """The function might call other operators, or on other shapes, if its arguments held other numbers."""


def record(function: Callable[[], object], arguments: Sequence[Tensor]) -> list[TorchCall]:
    """Record a function whose only effect is to change `arguments` in place. They keep their values meanwhile.

    Any other tensor that it reads counts as a constant.
    """
    recorder = _Recorder(arguments)
    with _ReadGuard(recorder), recorder:
        function()
    return recorder.calls


class _Recorder(DispatchMode):
    """Tells tensors apart by their storage, and so keeps no temporary one alive."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[TorchCall] = []
        self._buffers: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()
        for position, tensor in enumerate(arguments):
            storage = tensor.untyped_storage()
            self._buffers.setdefault(storage, Buffer(storage.nbytes(), argument=position))

    def refuse_reading(self, tensors: Sequence[Tensor]) -> None:
        """Raise `NotRecordable` unless these are constants, whose numbers are the same in every run."""
        if any(self._operand(tensor).buffer.constant is None for tensor in tensors):
            raise NotRecordable("it reads the values of a tensor")

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.overloadpacket in _RESIZING:
            raise NotRecordable(f"it calls {operator}")
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return _view(operator, args, kwargs)
        self.refuse_reading(_whose_values_matter(operator, args))

        noted = replacing(Tensor, self._operand, (args, kwargs))
        changed = _changed(operator, args, kwargs)
        changed_operands = [self._operand(tensor) for tensor in changed]
        if any(operand.buffer.constant is not None for operand in changed_operands):
            raise NotRecordable("it changes a tensor that lasts from step to step, but is no weight")

        returned = self._compute(operator, args, kwargs, changed)
        results = self._new_operands(returned)
        if changed or any(results):
            self.calls.append(
                TorchCall(operator, noted[0], noted[1], all_of(Operand, noted), changed_operands, results)
            )
        return returned

    def _compute(self, operator: Any, args: Any, kwargs: Any, changed: list[Tensor]) -> Any:
        """Call the operator, but with no effect on the arguments or on other processes."""
        if operator is collectives.SUM:
            return args[0].clone(memory_format=torch.contiguous_format)
        kept = [tensor for tensor in changed if not self._operand(tensor).buffer.is_temporary]
        if not kept:
            return operator(*args, **kwargs)
        if (
            len(changed) == 1 and changed[0] is args[0]
        ):  # it would only return that, and no later call depends on values
            return args[0]
        copies = {id(tensor): tensor.clone() for tensor in kept}
        args, kwargs = replacing(Tensor, lambda tensor: copies.get(id(tensor), tensor), (args, kwargs))
        return operator(*args, **kwargs)

    def _new_operands(self, returned: Any) -> list[Operand | None]:
        results = flat_results(returned)
        is_new = [isinstance(each, Tensor) and each.untyped_storage() not in self._buffers for each in results]
        operands: list[Operand | None] = [None] * len(results)
        for position, result in enumerate(results):
            if is_new[position]:
                storage = result.untyped_storage()
                self._buffers.setdefault(storage, Buffer(storage.nbytes()))
                operands[position] = self._operand(result)
        return operands

    def _operand(self, tensor: Tensor) -> Operand:
        storage = tensor.untyped_storage()
        # torch negates, conjugates and zeroes some tensors only by a flag, which an operand would lose.
        if tensor.is_conj() or tensor.is_neg() or (tensor.numel() and not storage.data_ptr()):
            raise NotRecordable("it uses a tensor whose numbers are not those in its memory")
        buffer = self._buffers.get(storage)
        if buffer is None:
            buffer = self._buffers[storage] = Buffer(storage.nbytes(), constant=tensor)
        return Operand(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class _ReadGuard(TorchFunctionMode):
    """Catches Python code that reads a tensor's numbers, which a recording would keep for ever."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READERS:
            self._recorder.refuse_reading(args[:1])
        elif function in _READERS_OF_LISTS:
            self._recorder.refuse_reading(all_of(Tensor, [each for each in args if not isinstance(each, Tensor)]))
        elif function is torch.autograd.grad:  # torch suspends this guard within the call
            _refuse_foreign_gradients(all_of(Tensor, args[:1]))
        return function(*args, **(kwargs or {}))


def _refuse_foreign_gradients(outputs: list[Tensor]) -> None:
    """Raise `NotRecordable` if the backward pass would run a plugin's Python code, which might read any numbers."""
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [earlier for earlier, _ in node.next_functions]
        if isinstance(node, BackwardCFunction) and not is_written_in(node, ("onnxfit.", "torch.")):
            raise NotRecordable(f"{node.name()} is a backward pass in Python")


def flat_results(returned: Any) -> list[Any]:
    """List what an operator has returned: one value, or tuples and lists of them."""
    if not isinstance(returned, list | tuple):
        return [returned]
    return [result for part in returned for result in flat_results(part)]


def _view(operator: Any, args: Any, kwargs: Any) -> Any:
    """Call an operator that needs no record, since its results lie in its first argument's memory."""
    storage = args[0].untyped_storage()
    returned = operator(*args, **kwargs)
    if any(result.untyped_storage() is not storage for result in flat_results(returned)):
        raise NotRecordable(f"{operator} has made a copy")  # in inference mode, `reshape` counts as a view
    return returned


def _whose_values_matter(operator: Any, args: Any) -> list[Tensor]:
    """The tensors on whose numbers a Python value, or the shape of a result, depends."""
    if operator is aten.index.Tensor:
        return [index for index in all_of(Tensor, args[1]) if index.dtype in (torch.bool, torch.uint8)]
    if torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags:
        return all_of(Tensor, args)
    return []


def _changed(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if operator is aten.native_batch_norm.default and args[_IS_TRAINING]:
        return all_of(Tensor, [args[position] for position in _STATISTICS])
    written = [args[at] if at < len(args) else kwargs.get(name) for at, name in written_arguments(operator)]
    return all_of(Tensor, written)
