"""Adds up the replicas' gradients."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from onnxfit.runtime.collectives import ReplicaSums
from onnxfit.training.optim.gradients import GradientAccumulator
from onnxfit.training.team import Team

_BUCKET_BYTES = 2**25  # small tensors travel together, and no copy holds all gradients at once


def sum_dense(
    own: GradientAccumulator, weights: Mapping[str, Tensor], losses: list[Tensor], sums: ReplicaSums
) -> list[Tensor]:
    """All-reduce the dense gradients in `own`, in place, together with the losses. Returns the summed losses.

    A replica whose rows took another branch has no gradient for a weight. If none has one, the weight gets no update.
    """
    lacking = [name for name in weights if name not in own.dense]
    ones, zeros = losses[0].new_ones(1), losses[0].new_zeros(1)
    if lacking:
        has_gradient = torch.cat([zeros if name in lacking else ones for name in weights])
    else:
        has_gradient = ones.expand(len(weights))
    tensors = []
    for name, weight in weights.items():
        if name in lacking:
            tensors.append(torch.zeros_like(weight))
        else:
            tensors.append(own.dense.pop(name))
    tensors += [has_gradient, *losses]
    for bucket in _buckets(tensors):
        flat = [tensors[index].reshape(-1) for index in bucket]
        total = sums.over_replicas(torch.cat(flat) if len(flat) > 1 else flat[0])
        for index, part in zip(bucket, total.split([len(each) for each in flat]), strict=True):
            tensors[index] = part.view(tensors[index].shape)

    *gradients, has_gradient = tensors[: len(weights) + 1]
    own.dense = dict(zip(weights, gradients, strict=True))
    if lacking:  # reading this waits for the device, so it is read only if it can matter
        for name, replicas in zip(weights, has_gradient.tolist(), strict=True):
            if not replicas:
                del own.dense[name]
    return tensors[len(weights) + 1 :]


def gather_rows(own: GradientAccumulator, tables: Mapping[str, Tensor], team: Team) -> None:
    """Give `own` the gradient rows that any replica has for the sparse tables. Whole tables are never sent."""
    mine: list[Tensor] = []
    for name, table in tables.items():
        empty = table.new_empty(0, dtype=torch.int64), table.detach()[:0]
        mine += [torch.cat(each) for each in zip(empty, *own.rows.pop(name, []), strict=True)]
    gathered = team.gathered(mine) if mine else []
    for name, indices, rows in zip(tables, gathered[::2], gathered[1::2], strict=True):
        if any(map(len, indices)):
            own.rows[name] = list(zip(indices, rows, strict=True))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Group the tensors' indices into buckets of one dtype and a limited size."""
    sizes = [tensor.numel() * tensor.itemsize for tensor in tensors]
    types = [tensor.dtype for tensor in tensors]
    for dtype in dict.fromkeys(types):
        bucket, filled = list[int](), 0
        for index in range(len(tensors)):
            if types[index] != dtype:
                continue
            if bucket and filled + sizes[index] > _BUCKET_BYTES:
                yield bucket
                bucket, filled = [], 0
            bucket.append(index)
            filled += sizes[index]
        yield bucket
