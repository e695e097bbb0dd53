"""Plays a tape, for many steps in one call of C++."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onnxfit.errors import first_line
from onnxfit.graph.stored import Array
from onnxfit.runtime.tape.assembly import ARENA, Assembly, Interlude
from onnxfit.runtime.tape.instructions import Stage, TorchCall
from onnxfit.runtime.tape.operands import Operand, replacing
from onnxfit.runtime.tape.passes import fused, without_unused
from onnxfit.runtime.tape.recorder import flat_results, record
from onnxfit.runtime.tape.translation import translate

StepHook = Callable[[int], None]  # takes the step's place in its run

_CALL_BACK = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_ssize_t)
_RUN = ctypes.c_ssize_t * 17  # the player's `Run`
_PLAY_STEPS = ctypes.CFUNCTYPE(ctypes.c_char_p, _RUN)


class KernelFailed(Exception):
    """A check in a kernel failed, such as that of an index."""


class Player:
    """The loaded library of `cpp/tape/`."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.play_steps = _PLAY_STEPS(("play_steps", library))
        self.address_of = cache(lambda kernel: _address(library[kernel]))


class Ports(NamedTuple):
    """The arguments through which a tape's steps differ. All are contiguous."""

    batch: Sequence[Tensor]  # each gets other rows of its column before a step. Of longer rows, it takes the start.
    settings: Tensor  # is overwritten before a step
    results: Tensor  # is read after it


def stages_of(function: Callable[[], object], arguments: Sequence[Tensor]) -> list[Stage]:
    """Record a function that changes `arguments` in place, and translate it. It has no effect on them now."""
    return fused(without_unused(translate(record(function, arguments), torch.get_num_threads())))


class Tape:
    """A recorded function. It keeps no argument, and can be played on any that lie in memory as the first ones did."""

    def __init__(self, player: Player, stages: Sequence[Stage]) -> None:
        self.player = player
        self.assembly = Assembly(stages, player.address_of)


class BoundTape:
    """A tape with its arguments. It holds on to the columns that it last played."""

    def __init__(self, tape: Tape, arguments: Sequence[Tensor], ports: Ports) -> None:
        assert all(each.is_contiguous() for each in (*ports.batch, ports.settings, ports.results))
        self._player, self._assembly, self._ports = tape.player, tape.assembly, ports
        self._results = ports.results.numpy()
        self._addresses = np.zeros(len(self._assembly.slots) + 1, np.intp)
        self._tensors: dict[int, Tensor] = {}  # for each slot, one that has its memory
        for buffer, slot in self._assembly.slots.items():
            if buffer.constant is not None:
                self._fill(slot, buffer.constant.detach())
            elif buffer.argument is not None:
                # The kernels check no bounds.
                assert arguments[buffer.argument].untyped_storage().nbytes() == buffer.nbytes
                self._fill(slot, arguments[buffer.argument])
        self._lasting = dict(self._tensors)
        self._views: dict[Operand, Tensor] = {}  # of memory that stays in place while it plays
        self._error: BaseException | None = None
        code = self._assembly.code
        self._first_words = code.ctypes.data, len(code), self._addresses.ctypes.data
        self._columns: _Columns | None = None

    def play(
        self, columns: Sequence[Array], places: Array, settings: Array, before_step: StepHook | None = None
    ) -> Array:
        """Take a step for each row of `places` and of `settings`. Returns each step's results.

        A step's batch is those places in the columns.
        """
        if self._columns is None or self._columns.given is not columns:
            self._columns = _Columns(self._ports.batch, columns)
        places, settings = np.ascontiguousarray(places, np.int64), np.ascontiguousarray(settings)
        steps, size = places.shape
        self._columns.check(places)
        assert settings.nbytes == steps * self._ports.settings.nbytes
        results = np.empty((steps, *self._results.shape), self._results.dtype)
        call_back = _CALL_BACK(partial(self._called_back, before_step))
        run = _RUN(
            *self._first_words,
            *(_address(call_back), before_step is not None),
            *(torch.get_num_threads(), steps, size, places.ctypes.data),
            *(self._columns.address, len(columns)),
            *(self._ports.settings.data_ptr(), self._ports.settings.nbytes, settings.ctypes.data),
            *(self._ports.results.data_ptr(), self._results.nbytes, results.ctypes.data),
        )
        # A job may have many tapes, and only the one that plays needs an arena.
        self._fill(ARENA, torch.empty(self._assembly.arena.nbytes, dtype=torch.uint8))
        try:
            failure = self._player.play_steps(run)
        finally:
            self._tensors, self._views = dict(self._lasting), {}
        error, self._error = self._error, None
        if error:
            raise error
        if failure:
            raise KernelFailed(failure.decode())
        return results

    def _called_back(self, before_step: StepHook | None, number: int) -> bool:
        """Do Python's part of a step. An exception cannot pass through C++, so it is kept for `play` to raise."""
        try:
            if before_step and number < 0:
                before_step(-1 - number)
            else:
                self._play_interlude(self._assembly.interludes[number])
        except BaseException as error:
            self._error = error
            return False
        return True

    def _play_interlude(self, interlude: Interlude) -> None:
        for slot in interlude.freed:
            self._tensors.pop(slot, None)
        for slot, nbytes in interlude.allocated:
            self._fill(slot, torch.empty(nbytes, dtype=torch.uint8))
        if interlude.call:
            self._call_torch(interlude.call)

    def _call_torch(self, call: TorchCall) -> None:
        args = replacing(Operand, self._view, call.args)
        kwargs = call.kwargs and replacing(Operand, self._view, call.kwargs)
        try:
            returned = call.operator(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            raise KernelFailed(first_line(error)) from error
        for operand, tensor in zip(call.results, flat_results(returned), strict=True):
            if operand is None:
                continue
            if (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()) != operand[1:]:
                raise KernelFailed(f"the shape that {call.operator} gives depends on the values in a batch")
            self._fill(self._assembly.slots[operand.buffer], tensor)

    def _view(self, operand: Operand) -> Tensor:
        if operand in self._views:
            return self._views[operand]
        slot, start = self._assembly.place_of(operand.buffer)
        holder, offset = self._tensors[slot], operand.offset + start // operand.dtype.itemsize
        if holder.dtype == operand.dtype:
            view = holder.as_strided(operand.shape, operand.strides, offset)
        else:
            view = torch.empty(0, dtype=operand.dtype)
            view.set_(holder.untyped_storage(), offset, operand.shape, operand.strides)
        if slot == ARENA or slot in self._lasting:
            self._views[operand] = view
        return view

    def _fill(self, slot: int, tensor: Tensor) -> None:
        self._tensors[slot] = tensor
        self._addresses[slot] = tensor.untyped_storage().data_ptr()


class _Columns:
    """Columns as the player reads them. It checks no bounds, so that is done here."""

    def __init__(self, batch: Sequence[Tensor], columns: Sequence[Array]) -> None:
        self.given = columns
        self._arrays = [np.ascontiguousarray(column) for column in columns]
        self._fewest_rows = min(map(len, columns), default=1)
        self._batch_sizes = {len(argument) for argument in batch}
        fields = []
        for argument, column in zip(batch, self._arrays, strict=True):
            stride, taken = column.nbytes // len(column), argument.nbytes // len(argument)
            assert column.itemsize == argument.itemsize
            assert taken <= stride
            fields.append([argument.data_ptr(), column.ctypes.data, stride, taken])
        self._words = np.array(fields, np.intp)
        self.address = self._words.ctypes.data

    def check(self, places: Array) -> None:
        assert self._batch_sizes <= {places.shape[1]}
        assert places.view(np.uint64).max() < self._fewest_rows  # as unsigned, a negative place is too large


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
