"""A few real rows, on which a model runs to show where a head can go, and whether it still works with one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfit.data.feeds import TokenMask
from onnxfit.data.streams import Steps
from onnxfit.errors import InvalidSpec, first_line, listed
from onnxfit.graph.checker import checkers_fault
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.graph.stored import Array
from onnxfit.planning.head.classes import HeadTarget
from onnxfit.planning.inputs.kinds.base import Prepared
from onnxfit.planning.streaming.binding import bind_model
from onnxfit.runtime.batches import feeds_for
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.transformer_names import attention_mask


@dataclass(frozen=True)
class HeadSample:
    """All inputs for one call of the graph."""

    feeds: dict[str, Array]
    rows: int
    mask: TokenMask | None
    steps: int = 1  # how many such calls give results for a row, if the model streams

    def run(self, model: OnnxFile, names: Iterable[str]) -> dict[str, Any]:
        return reference_runner_for(model.for_inference(), list(names)).run(self.feeds)


def take_sample(
    data: Prepared, model: OnnxFile, outputs: list[str], target: HeadTarget
) -> tuple[HeadSample, list[str]]:
    """Take the first rows as the model's inputs. Also returns those of the outputs that need no other input."""
    graph, dataset = model.program.graph, target.dataset
    needed = graph.pruned(outputs).inputs
    if (mask := attention_mask(graph.inputs)) and mask not in needed:
        needed = [*needed, mask]
    binding = bind_model(data.spec, data.roles, dataset, needed, outputs, model).binding
    bound = {*binding.rows, *binding.constants}
    if not (outputs := [name for name in outputs if bound.issuperset(model.program.inputs_behind(name))]):
        raise InvalidSpec(
            f"Nothing feeds the model's input {listed(name for name in needed if name not in bound)}. The dataset has "
            f"{listed(dataset.columns, 30)}. In `inputs`, give each a column or a constant.",
            "unbound_input",
        )

    stream = binding.stream
    steps = stream.count if isinstance(stream, Steps) and not stream.keeps_only_the_last else 1

    def first(count: int) -> HeadSample:
        taken = {name: feed.take(dataset, np.arange(count) % dataset.rows) for name, feed in binding.rows.items()}
        return HeadSample(feeds_for(taken, binding, count), count, binding.mask, steps)

    sample = first(binding.fixed_rows or 2)
    try:
        sample.run(model, outputs)
    except ReferenceRunFailed:  # a batch size of 1 may be baked into a Reshape
        sample = first(binding.fixed_rows or 1)
    return sample, outputs


def check_edited(edited: OnnxFile, model: OnnxFile, sample: HeadSample) -> None:
    """Refuse an edited model that fails to run, or that ONNX's checker rejects although it accepts the original."""
    program = edited.program
    computable = [name for name in program.graph.outputs if set(program.inputs_behind(name)) <= sample.feeds.keys()]
    try:
        sample.run(edited, computable)
    except ReferenceRunFailed as failure:
        raise _does_not_fit(str(failure)) from None
    fault = checkers_fault(edited.proto, with_shapes=True)
    if fault and not checkers_fault(model.proto, with_shapes=True):
        raise _does_not_fit(first_line(fault))


def _does_not_fit(fault: str) -> InvalidSpec:
    return InvalidSpec(f"The rest of the graph does not fit a new head: {fault}", "head_unsupported")
