"""Scores a dynamically quantised file row by row. It takes one scale for a whole batch, which would sway each score."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.planning.examples import Examples
from onnxfit.training.evaluation.length_groups import in_length_groups
from onnxfit.training.objective.forward import Network


def row_by_row(network: Network, examples: Examples) -> Network:
    """Wrap a network whose inputs are arrays, so that it gets each row alone, and no needless padding."""
    if examples.binding.fixed_rows or any(term.row_shape is None for term in examples.terms):
        return in_length_groups(network, examples)  # the file itself says which rows go together

    def run(inputs: Mapping[str, Array], rows: int) -> Mapping[str, Tensor]:
        alone = [network({name: values[at : at + 1] for name, values in inputs.items()}, 1) for at in range(rows)]
        return {name: torch.cat([torch.atleast_1d(each[name]) for each in alone]) for name in alone[0]}

    if examples.padding and examples.padding.cost_of_a_call is not None:  # no call is saved by grouping lengths
        examples = replace(examples, padding=replace(examples.padding, cost_of_a_call=0))
    return in_length_groups(run, examples)
