"""Gets rows to a GPU: sent ahead while the steps before them run, and kept there where they fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.plan import Plan
from onnxfit.runtime.values import on_device
from onnxfit.training.cuda.memory import Spares
from onnxfit.training.step.batches import Batches

_SENT_BYTES = 2**25  # at a time
_SHARE_OF_ROOM = 0.5  # that the rows may take, of what is free beside a second step's worth of memory


@dataclass(frozen=True)
class _DeviceBatches(Batches):
    """`columns` hold one row, to show the shapes. The rows themselves are on the device."""

    supply: Callable[[Array], Iterator[list[Tensor]]]

    def each(self, device: torch.device) -> Iterator[list[Any]]:
        return self.supply(self.places)


@dataclass(frozen=True)
class _Block:
    """Rows on the device, and what the host must know of each."""

    rows: Array
    columns: list[Tensor]
    counts: Array
    lengths: Array  # zeros without padding

    def first(self, count: int) -> "_Block":
        columns = [each[:count] for each in self.columns]
        return _Block(self.rows[:count], columns, self.counts[:count], self.lengths[:count])

    def joined(self, other: "_Block") -> "_Block":
        return _Block(
            np.concatenate([self.rows, other.rows]),
            [torch.cat(pair) for pair in zip(self.columns, other.columns, strict=True)],
            np.concatenate([self.counts, other.counts]),
            np.concatenate([self.lengths, other.lengths]),
        )


class _Resident:
    """It fills as rows pass by, so no step waits for a pass over the dataset."""

    def __init__(self, examples: Examples, like: list[Tensor]) -> None:
        total, self.room = examples.dataset.rows, len(examples.rows)
        self.columns = [each.new_empty((self.room, *each.shape[1:])) for each in like]
        # By the dataset's row.
        self.places, self.counts, self.lengths = np.full(total, -1), np.zeros(total, bool), np.zeros(total, np.int64)

    def has(self, rows: Array) -> bool:
        return bool((self.places[rows] >= 0).all())

    def keep(self, block: _Block) -> None:
        rows, at = np.unique(block.rows, return_index=True)
        is_new = self.places[rows] < 0
        rows, at = rows[is_new], at[is_new]
        start, picked = len(self.columns[0]) - self.room, torch.from_numpy(at).to(self.columns[0].device)
        for kept, column in zip(self.columns, block.columns, strict=True):
            torch.index_select(column, 0, picked, out=kept[start : start + len(rows)])
        self.places[rows] = np.arange(start, start + len(rows))
        self.counts[rows], self.lengths[rows] = block.counts[at], block.lengths[at]
        self.room -= len(rows)


class DeviceFeeder:
    """As `Feeder`, for batches that are all tensors."""

    def __init__(self, plan: Plan, spares: Spares) -> None:
        self.examples = examples = plan.train
        self.spares, self.gpu = spares, spares.gpu
        self._samples = examples.take(examples.rows[:1])
        self._row_bytes = max(1, sum(each.nbytes for each in self._samples))
        self._may_keep = plan.length.steps > plan.length.steps_per_epoch and not examples.varies
        self._resident: _Resident | None = None
        self._ahead: tuple[Examples, _Block] | None = None
        self._has_stepped = False
        spares.holders.append(self._let_go)

    @property
    def is_resident(self) -> bool:
        return self._resident is not None and not self._resident.room

    def most_steps(self, size: int) -> int | None:
        return None if self.is_resident else max(1, _SENT_BYTES // self._row_bytes // size)

    def batches(self, examples: Examples, rows: Array, following: Array) -> Batches:
        if self._resident and self._resident.has(rows):
            places, counts, lengths = rows, self._resident.counts, self._resident.lengths
            supply = self._from_resident
        else:
            block = self.spares.with_room(partial(self._fetch, examples, rows.reshape(-1)))
            places, counts, lengths = np.arange(rows.size).reshape(rows.shape), block.counts, block.lengths
            supply = partial(self._from_block, block, examples, following)
            examples.expect(following)
        return _DeviceBatches.of(self._samples, places, counts, lengths if examples.padding else None, supply=supply)

    def _fetch(self, examples: Examples, rows: Array) -> _Block:
        """Runs differ in length, so what was sent ahead may be more than these rows, or only their start."""
        (source, ahead), self._ahead = self._ahead or (None, None), None
        shared = min(len(rows), len(ahead.rows)) if ahead and source is examples else 0
        parts = [ahead.first(shared)] if ahead and shared and np.array_equal(rows[:shared], ahead.rows[:shared]) else []
        if len(rest := rows[shared:] if parts else rows):
            parts.append(self._send(examples, rest))
        self.gpu.await_uploads()
        block = parts[0].joined(parts[1]) if len(parts) > 1 else parts[0]
        if self._may_keep and self._has_stepped:  # only a step shows how much room steps need
            self._may_keep = False
            room = self.gpu.free_bytes() - self.gpu.peak_bytes()
            if self._row_bytes * len(examples.rows) <= _SHARE_OF_ROOM * room:
                self._make_resident(block)
        if self._resident:
            self._resident.keep(block)
        return block

    def _make_resident(self, like: _Block) -> None:
        try:
            self._resident = _Resident(self.examples, like.columns)
        except torch.OutOfMemoryError:  # another process has taken the room
            self._resident = None

    def _send(self, examples: Examples, rows: Array) -> _Block:
        arrays = examples.take(rows)
        lengths = examples.padding.lengths(arrays) if examples.padding else np.zeros(len(rows), np.int64)
        return _Block(rows, self.gpu.start_upload(arrays), examples.counting(arrays), lengths)

    def _from_block(self, block: _Block, examples: Examples, following: Array, places: Array) -> Iterator[list[Tensor]]:
        for start in places[:, 0].tolist():
            yield [each[start : start + places.shape[1]] for each in block.columns]
        # The steps are queued by now, and the device works on them while the host gathers.
        self._has_stepped = True
        if len(following) and not (self._resident and self._resident.has(following)):
            self._ahead = examples, self.spares.with_room(partial(self._send, examples, following))

    def _from_resident(self, rows: Array) -> Iterator[list[Tensor]]:
        device, examples = self.gpu.device, self.examples
        places = torch.from_numpy(self._resident.places[rows]).to(device).unbind() if self._resident else ()

        def gathered(at: int) -> list[Tensor]:
            if self._resident is None:  # given up in the middle of this run
                return on_device(examples.take(rows[at]), device)
            return [each.index_select(0, places[at]) for each in self._resident.columns]

        for at in range(len(rows)):
            yield self.spares.with_room(partial(gathered, at))

    def _let_go(self) -> bool:
        held = self._resident is not None
        self._resident, self._may_keep = None, False
        return held
