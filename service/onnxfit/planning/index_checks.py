"""Checks that the indices in the data lie inside the tables that they are looked up in."""

from collections.abc import Iterator

import numpy as np

from onnxfit.data.casts import refuse_first
from onnxfit.data.lazy import row_number
from onnxfit.errors import InvalidSpec
from onnxfit.graph.ir import Program
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.planning.examples import Examples
from onnxfit.planning.weights.trainability import Trainability
from onnxfit.runtime.batches import run_reference
from onnxfit.runtime.reference import reference_runner_for

_KEEPING_VALUES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
_PICKING = (*_KEEPING_VALUES, "Gather", "Slice", "Split", "ArrayFeatureExtractor")
_ROWS_AT_ONCE, _MOST_CALLS = 2**14, 2**14


def check_indices(trainability: Trainability, examples: Examples) -> None:
    """Refuse data with an index outside the embedding table that it is looked up in.

    A negative index is refused too: ONNX would count it from the table's end, which data never means.
    """
    program, columns = trainability.program, examples.binding.columns()
    for table, indices in _lookups(trainability, trainability.part(term.reading for term in examples.terms)):
        size = program.stored[table].shape[0]
        why = f"is outside the table {table!r}, which has the rows 0 to {size - 1}"
        if (source := _source(program, indices, _KEEPING_VALUES)) in columns:
            for name in columns[source]:
                values = examples.dataset.columns[name]
                refuse_first(name, values, lambda block, size=size: (block < 0) | (block >= size), why, "bad_index")  # type: ignore[misc]
        elif (source := _source(program, indices, _PICKING)) in columns:
            _check_picked(trainability, examples, indices, source, size, why)


def _lookups(trainability: Trainability, needed: Program) -> Iterator[tuple[str, str]]:
    """Yield the names of the table and the indices of each lookup in a weight."""
    for node in needed.graph.nodes:
        if node.op_type == "Gather" and not node.attributes.get("axis"):
            pairs = [(node.inputs[0], node.inputs[1])]
        elif node.op_type == "EmbedLayerNormalization":  # words and segments
            pairs = [(node.inputs[2], node.inputs[0]), (node.inputs[4], node.inputs[1])]
        else:
            continue
        yield from (pair for pair in pairs if pair[0] in trainability.weights)


def _source(program: Program, name: str, through: tuple[str, ...]) -> str:
    """Follow a value back to where it comes from, through these operators only."""
    while (node := program.producers.get(name)) and node.op_type in through:
        name = node.inputs[0]
    return name


def _check_picked(
    trainability: Trainability, examples: Examples, indices: str, source: str, size: int, why: str
) -> None:
    """Check indices that are only a part of an input. The graph is run up to them, since only it knows which part."""
    dataset, binding = examples.dataset, examples.binding
    if indices not in {name for node in trainability.model.proto.graph.node for name in node.output}:
        return
    runner = reference_runner_for(trainability.model, [indices])
    columns = binding.columns()[source]
    feeds = {name: feed for name, feed in binding.rows.items() if name in runner.inputs}

    def outside(rows: np.ndarray) -> list[int]:
        inputs = {name: feed.take(dataset, rows) for name, feed in feeds.items()}
        values = run_reference(runner, binding, inputs, len(rows))[indices]
        return values[(values < 0) | (values >= size)][:1].tolist()

    checked = min(dataset.rows, _MOST_CALLS * (binding.fixed_rows or _ROWS_AT_ONCE))
    try:
        for rows in np.split(np.arange(checked), range(_ROWS_AT_ONCE, checked, _ROWS_AT_ONCE)):
            if outside(rows):
                row = next(row for row in rows if outside(np.array([row])))
                number = row_number(dataset.columns[columns[0]], row)
                value = outside(np.array([row]))[0]
                holding = [name for name in columns if (dataset.columns[name][int(row)] == value).any()] or columns
                raise InvalidSpec(f"Column {holding[0]!r}, row {number}: {value} {why}.", "bad_index")
    except ReferenceRunFailed as failure:
        raise InvalidSpec(f"The model does not run on this data: {failure}", "model_fails") from None
