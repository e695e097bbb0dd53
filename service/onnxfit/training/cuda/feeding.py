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
from onnxfit.training.cuda.memory import SpareMemory
from onnxfit.training.step.batches import Batches

_SENT_BYTES = 2**25  # the most that one upload holds
_SHARE_OF_ROOM = 0.5  # that resident rows may take, of what is free beside a second step's worth of memory


@dataclass(frozen=True)
class _DeviceBatches(Batches):
    """Batches whose rows are on the device. `columns` hold only one row, to show the shapes."""

    supply: Callable[[Array], Iterator[list[Tensor]]]

    def each(self, device: torch.device) -> Iterator[list[Any]]:
        return self.supply(self.places)


@dataclass(frozen=True)
class _DeviceRows:
    """Rows on the device, and what the host must know of each."""

    rows: Array
    columns: list[Tensor]
    counts: Array
    lengths: Array  # zeros without padding

    def first(self, count: int) -> "_DeviceRows":
        columns = [each[:count] for each in self.columns]
        return _DeviceRows(self.rows[:count], columns, self.counts[:count], self.lengths[:count])

    def joined(self, other: "_DeviceRows") -> "_DeviceRows":
        return _DeviceRows(
            np.concatenate([self.rows, other.rows]),
            [torch.cat(pair) for pair in zip(self.columns, other.columns, strict=True)],
            np.concatenate([self.counts, other.counts]),
            np.concatenate([self.lengths, other.lengths]),
        )


class _ResidentRows:
    """The training rows, kept on the device for later epochs.

    It fills as rows pass by in the first epoch, so no step waits for a pass over the dataset.
    """

    def __init__(self, examples: Examples, like: list[Tensor]) -> None:
        self.room = len(examples.rows)  # the rows that are still missing
        self.columns = [column.new_empty((self.room, *column.shape[1:])) for column in like]
        # These are indexed by the dataset's row.
        total = examples.dataset.rows
        self.places = np.full(total, -1)  # in `columns`, or -1
        self.counts = np.zeros(total, bool)
        self.lengths = np.zeros(total, np.int64)

    def has(self, rows: Array) -> bool:
        return bool((self.places[rows] >= 0).all())

    def keep(self, block: _DeviceRows) -> None:
        """Copy in those of the block's rows that are not here yet."""
        rows, at = np.unique(block.rows, return_index=True)
        is_new = self.places[rows] < 0
        rows, at = rows[is_new], at[is_new]
        start = len(self.columns[0]) - self.room
        picked = torch.from_numpy(at).to(self.columns[0].device)
        for kept, column in zip(self.columns, block.columns, strict=True):
            torch.index_select(column, 0, picked, out=kept[start : start + len(rows)])
        self.places[rows] = np.arange(start, start + len(rows))
        self.counts[rows], self.lengths[rows] = block.counts[at], block.lengths[at]
        self.room -= len(rows)


class DeviceFeeder:
    """Supplies batches on a GPU. It has `Feeder`'s interface, and needs batches that are all tensors."""

    def __init__(self, plan: Plan, spare_memory: SpareMemory) -> None:
        self.examples = examples = plan.train
        self.spare_memory, self.gpu = spare_memory, spare_memory.gpu
        self._samples = examples.take(examples.rows[:1])
        self._row_bytes = max(1, sum(each.nbytes for each in self._samples))
        self._may_keep = plan.length.steps > plan.length.steps_per_epoch and not examples.varies
        self._resident: _ResidentRows | None = None
        self._prefetched: tuple[Examples, _DeviceRows] | None = None
        self._has_stepped = False
        spare_memory.holders.append(self._release_memory)

    @property
    def is_resident(self) -> bool:
        return self._resident is not None and not self._resident.room

    def most_steps(self, size: int) -> int | None:
        """The longest run of steps on batches of this size that one upload holds. None if no upload is needed."""
        if self.is_resident:
            return None
        return max(1, _SENT_BYTES // self._row_bytes // size)

    def batches(self, examples: Examples, rows: Array, following: Array) -> Batches:
        """The batches for `rows`, which is [steps, batch size]. The `following` rows are uploaded while they run."""
        if self._resident and self._resident.has(rows):
            places = rows
            counts, lengths = self._resident.counts, self._resident.lengths
            supply = self._from_resident
        else:
            block = self.spare_memory.with_retry(partial(self._fetch, examples, rows.reshape(-1)))
            places = np.arange(rows.size).reshape(rows.shape)
            counts, lengths = block.counts, block.lengths
            supply = partial(self._from_block, block, examples, following)
            examples.expect(following)
        return _DeviceBatches.of(self._samples, places, counts, lengths if examples.padding else None, supply=supply)

    def _fetch(self, examples: Examples, rows: Array) -> _DeviceRows:
        """Bring these rows to the device, and keep them there for later epochs if all rows fit."""
        parts = []
        missing = rows
        if prefetched := self._take_prefetched(examples, rows):
            parts.append(prefetched)
            missing = rows[len(prefetched.rows) :]
        if len(missing):
            parts.append(self._send(examples, missing))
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

    def _take_prefetched(self, examples: Examples, rows: Array) -> _DeviceRows | None:
        """The start of `rows`, as far as it was uploaded ahead. Runs differ in length, so that may be only a part."""
        if self._prefetched is None:
            return None
        source, block = self._prefetched
        self._prefetched = None
        shared = min(len(rows), len(block.rows))
        if source is examples and shared and np.array_equal(rows[:shared], block.rows[:shared]):
            return block.first(shared)
        return None

    def _make_resident(self, like: _DeviceRows) -> None:
        try:
            self._resident = _ResidentRows(self.examples, like.columns)
        except torch.OutOfMemoryError:  # another process has taken the room
            self._resident = None

    def _send(self, examples: Examples, rows: Array) -> _DeviceRows:
        arrays = examples.take(rows)
        lengths = examples.padding.lengths(arrays) if examples.padding else np.zeros(len(rows), np.int64)
        return _DeviceRows(rows, self.gpu.start_upload(arrays), examples.counting(arrays), lengths)

    def _from_block(
        self, block: _DeviceRows, examples: Examples, following: Array, places: Array
    ) -> Iterator[list[Tensor]]:
        for start in places[:, 0].tolist():
            yield [each[start : start + places.shape[1]] for each in block.columns]
        # The steps are queued by now, and the device works on them while the host gathers.
        self._has_stepped = True
        if len(following) and not (self._resident and self._resident.has(following)):
            self._prefetched = examples, self.spare_memory.with_retry(partial(self._send, examples, following))

    def _from_resident(self, rows: Array) -> Iterator[list[Tensor]]:
        device = self.gpu.device
        places = torch.from_numpy(self._resident.places[rows]).to(device).unbind() if self._resident else ()

        def gathered(at: int) -> list[Tensor]:
            if self._resident is None:  # released in the middle of this run
                return on_device(self.examples.take(rows[at]), device)
            return [each.index_select(0, places[at]) for each in self._resident.columns]

        for at in range(len(rows)):
            yield self.spare_memory.with_retry(partial(gathered, at))

    def _release_memory(self) -> bool:
        held = self._resident is not None
        self._resident = None
        self._may_keep = False
        return held
