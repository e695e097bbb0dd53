"""A custom loss: an uploaded graph from (output, target) to a loss."""

from dataclasses import dataclass

import numpy as np

from onnxfit.data.binding import bind
from onnxfit.data.feeds import RowFeed
from onnxfit.data.lazy import Array
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.gradient_flow import differentiated
from onnxfit.graph.interface import inputs_of
from onnxfit.graph.ir import Program
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.runtime.support import unsupported_nodes
from onnxfit.targets.output_and_target import OutputAndTarget


@dataclass(frozen=True)
class LossGraph:
    """An uploaded loss graph, checked against the output and the target that it will be given."""

    program: Program
    output_input: str  # the names of its two inputs
    target_input: str
    output_dtype: np.dtype[np.floating]
    is_per_row: bool  # else it gives one number for the batch
    example: dict[str, Array]  # inputs, and under the output's name what onnxruntime makes of them


def fit_loss_graph(graph: OnnxFile, pair: OutputAndTarget) -> tuple[LossGraph, RowFeed]:
    """Check that the graph is a differentiable loss of this output and target. Returns it with the target's feed."""
    inputs = inputs_of(graph)
    results = graph.program.graph.outputs
    if len(inputs) != 2 or (len(results) != 1 and "loss" not in results):
        raise InvalidSpec(
            "The graph of an `onnx` loss must take the output and then the target, and give the loss. This one takes "
            f"{listed(each.name for each in inputs)} and gives {listed(results)}."
        )
    output, target = inputs
    if output.name == "target" or target.name == "output":
        output, target = target, output
    result = "loss" if "loss" in results else results[0]
    program = graph.program.pruned([result])
    unsupported = unsupported_nodes(program)
    if output.name not in differentiated(program, [result], unsupported) or not output.dtype.startswith("float"):
        blockers = "".join(f" At {node.label}, onnxfit does not support {what}." for node, what in unsupported.items())
        raise InvalidSpec(f"The loss graph has no gradient for its input {output.name!r}.{blockers}", "no_gradient")

    assert pair.output.row_shape is not None
    has_output_rank = not target.shape or len(target.shape) == len(pair.output.row_shape) + 1
    if pair.lines_up and has_output_rank:
        # Left to broadcasting, a target of [N] against an output of [N, 1] would give a loss over all pairs.
        target = target.model_copy(update={"shape": [None, *pair.output.row_shape]})
    feed = bind([target], {target.name: pair.columns}, pair.dataset).rows[target.name]
    rows = np.arange(3) % pair.dataset.rows
    outputs = np.resize(pair.output.sample(), (3, *pair.output.row_shape)).astype(output.dtype)
    example = {output.name: outputs, target.name: feed.take(pair.dataset, rows)}
    try:
        loss = np.asarray(reference_runner_for(graph.for_inference(), [result]).run(example)[result])
    except ReferenceRunFailed as failure:
        raise pair.mismatch(
            f"the loss graph must take a batch of any size, but it fails on 3 rows: {failure}"
        ) from None
    if loss.size != 1 and loss.shape[:1] != (3,):
        raise InvalidSpec(
            f"For 3 rows, the loss graph gives the shape {list(loss.shape)}. It must give one number for the batch, or "
            "one for each row."
        )
    return LossGraph(program, output.name, target.name, outputs.dtype, loss.size > 1, example | {result: loss}), feed
