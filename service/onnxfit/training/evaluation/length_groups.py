"""Scores padded rows in groups of like length, so that one long row does not lengthen all the others."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.planning.inputs.padding import tight_lengths, token_axis
from onnxfit.training.objective.forward import Network


def order_by_length(examples: Examples) -> Array | None:
    """The places of the rows from the shortest to the longest. None if the scores would depend on that order."""
    if examples.padding is None or examples.padding.cost_of_a_call is None:
        return None
    # An uploaded loss may look at other rows, and a sum's mean over the steps depends on which rows the last one has.
    if any(term.is_one_number or term.graph or term.spec.reduction == "sum" for term in examples.terms):
        return None
    return np.argsort(examples.lengths(), kind="stable")


def in_length_groups(network: Network, examples: Examples) -> Network:
    """Wrap a network whose inputs are arrays. Its outputs keep the rows' order, and have zeros for the padding."""
    padding = examples.padding
    if padding is None or padding.cost_of_a_call is None:
        return network
    cost_of_a_call = padding.cost_of_a_call
    axes = {term.reading.name: token_axis(term, padding.mask.feed.row_shape[0]) for term in examples.terms}

    def run(inputs: Mapping[str, Array], rows: int) -> Mapping[str, Tensor]:
        flat = list(inputs.values())
        is_real = padding.mask.is_real(flat[padding.mask_place])
        lengths, width = tight_lengths(is_real), is_real.shape[1]
        joined: dict[str, Tensor] = {}
        for group in length_groups(lengths, cost_of_a_call):
            length = int(lengths[group].max())
            cut = padding.cut([values[group] for values in flat], length)
            outputs = network(dict(zip(inputs, cut, strict=True)), len(group))
            for name, axis in axes.items():
                output = outputs[name]
                if name not in joined:
                    shape = [width if at == axis else size for at, size in enumerate(output.shape)]
                    joined[name] = output.new_zeros(rows, *shape[1:])
                room = joined[name] if axis is None else joined[name].narrow(axis, 0, length)
                room[torch.from_numpy(group)] = output
        return joined

    return run


def length_groups(lengths: Array, cost_of_a_call: float) -> list[Array]:
    """Split the rows so that the fewest positions are computed, where each group costs so many more."""
    order = np.argsort(lengths, kind="stable")
    sizes, counts = np.unique(lengths, return_counts=True)
    ends = np.concatenate([[0], counts.cumsum()])
    # For the rows of the shortest few sizes: the least that they can cost, and where their groups then start.
    costs, starts = [0.0], [[0]]
    for last, size in enumerate(sizes, 1):
        totals = np.array(costs) + (ends[last] - ends[:last]) * size + cost_of_a_call
        best = int(totals.argmin())
        costs.append(totals[best])
        starts.append([*starts[best], int(ends[last])])
    return np.split(order, starts[-1][1:-1])
