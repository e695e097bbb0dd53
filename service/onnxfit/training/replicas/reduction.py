"""Adds up the replicas' gradients."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from onnxfit.runtime.collectives import Sums
from onnxfit.training.optim.gradients import Accumulator
from onnxfit.training.team import Team

_BUCKET_BYTES = 2**25  # small tensors travel together, and no copy holds all gradients at once


def sum_dense(own: Accumulator, weights: Mapping[str, Tensor], losses: list[Tensor], sums: Sums) -> list[Tensor]:
    """Leaves the sums in `own`, and returns those of `losses`.

    A replica whose rows took another branch has no gradient for a weight. If none has one, the weight gets no update.
    """
    lacking = [name for name in weights if name not in own.dense]
    ones, zeros = losses[0].new_ones(1), losses[0].new_zeros(1)
    has = torch.cat([zeros if name in lacking else ones for name in weights]) if lacking else ones.expand(len(weights))
    tensors = [own.dense.pop(name) if name in own.dense else torch.zeros_like(each) for name, each in weights.items()]
    tensors += [has, *losses]
    for bucket in _buckets(tensors):
        flat = [tensors[at].reshape(-1) for at in bucket]
        total = sums.over_replicas(torch.cat(flat) if len(flat) > 1 else flat[0])
        for at, part in zip(bucket, total.split([len(each) for each in flat]), strict=True):
            tensors[at] = part.view(tensors[at].shape)
    *gradients, has = tensors[: len(weights) + 1]
    wanted = has.tolist() if lacking else [True] * len(weights)  # reading it waits for the device
    own.dense = {name: each for name, each, is_wanted in zip(weights, gradients, wanted, strict=True) if is_wanted}
    return tensors[len(weights) + 1 :]


def gather_rows(own: Accumulator, tables: Mapping[str, Tensor], team: Team) -> None:
    """Gives `own` the touched rows of all replicas. The tables themselves never travel."""
    mine: list[Tensor] = []
    for name, table in tables.items():
        none = table.new_empty(0, dtype=torch.int64), table.detach()[:0]
        mine += [torch.cat(each) for each in zip(none, *own.rows.pop(name, []), strict=True)]
    gathered = team.gathered(mine) if mine else []
    for name, indices, rows in zip(tables, gathered[::2], gathered[1::2], strict=True):
        if any(map(len, indices)):
            own.rows[name] = list(zip(indices, rows, strict=True))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Places in `tensors`, of one type each."""
    sizes, types = [each.numel() * each.itemsize for each in tensors], [each.dtype for each in tensors]
    for dtype in dict.fromkeys(types):
        bucket, filled = list[int](), 0
        for at in (at for at, each in enumerate(types) if each == dtype):
            if bucket and filled + sizes[at] > _BUCKET_BYTES:
                yield bucket
                bucket, filled = [], 0
            bucket.append(at)
            filled += sizes[at]
        yield bucket
