"""Notices a model whose rows affect each other, as they do when its first axis is time and not a batch.

Its scores would depend on the batch size, and training would learn from neighbours that a shuffle made.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxfit.data.feeds import Binding
from onnxfit.data.lazy import Array
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.gradient_flow import downstream
from onnxfit.graph.outputs.readings import Reading, nodes_for
from onnxfit.graph.quantised.rounding import rounds_by_batch
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.graph.stored import is_half
from onnxfit.runtime.batches import Runner, run_reference
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.runtime.registry import is_random_in_inference
from onnxfit.runtime.rounding import differ_by_rounding
from onnxfit.runtime.unrounded_runner import UnroundedRunner
from onnxfit.schemas.descriptions import Notice
from onnxfit.targets.probing import Probe, ProbedOutput, few_tokens
from onnxfit.targets.row_layouts import rows_first

# Of an output's scale. Among other neighbours a row meets the same kernels, but in another place it may not.
_SAME_PLACE, _OTHER_PLACE, _COARSE = 1e-4, 1e-2, 5e-2
_MANY_ROWS, _FEW_ROWS = 8, 3
_MANY_WEIGHTS, _MANY_NUMBERS = 2**22, 2**14  # in a model, and in a row
_LOUDER = 8
_BRANCHES = "::branches"  # among the results, it tells which branch each If took

Results = dict[str, Array]
Run = Callable[[Mapping[str, Array]], Results]  # from a batch's inputs to each output, as [rows, numbers]


class Mixing(NamedTuple):
    """The outputs in which a row's result changes with the other rows of its batch."""

    directly: tuple[str, ...] = ()
    by_a_branch: tuple[str, ...] = ()  # only where an If looks at the whole batch, and takes its other branch

    @property
    def warnings(self) -> tuple[Notice, ...]:
        if not self.by_a_branch:
            return ()
        detail = (
            f"The model picks a branch for {listed(self.by_a_branch)} from the values of a whole batch, so its scores "
            'depend on `batch_size`. To run each row alone, give "state": {}.'
        )
        return (Notice(code="branch_by_batch", detail=detail),)


def outputs_that_mix_rows(outputs: Sequence[ProbedOutput]) -> Mixing:
    """Run a probe's model on the same rows in several batches, and compare these outputs."""
    outputs = [output for output in outputs if output.row_shape is not None and not _is_random(output)]
    if not outputs or outputs[0].probe.binding.fixed_rows == 1 or not outputs[0].probe.binding.rows:
        return Mixing()
    # Rounding that the float form keeps cannot be switched off, and would pass for mixing. Scores are row by row.
    if rounds_by_batch(outputs[0].probe.model.program):
        return Mixing()
    directly: set[str] = set()
    by_a_branch: set[str] = set()
    with suppress(ReferenceRunFailed):  # scoring will say which rows the model fails on
        for found, expected, share in _comparisons(outputs[0].probe, _results_by_row(outputs)):
            mixing = directly if np.array_equal(found[_BRANCHES], expected[_BRANCHES]) else by_a_branch
            for output in outputs:
                allowed = max(share, _COARSE) if is_half(output.dtype) else share
                if not differ_by_rounding(found[output.name], expected[output.name], allowed):
                    mixing.add(output.name)
    return Mixing(tuple(sorted(directly)), tuple(sorted(by_a_branch)))


def refusal_of_mixed_rows(outputs: Sequence[str], state: Mapping[str, str]) -> InvalidSpec:
    """Word the error, with the `state` that lets the model train."""
    start = ", which starts from a state of zeros" if state else ", which runs alone"
    return InvalidSpec(
        f"The rows of a batch affect each other in the model's output {listed(outputs)}, as they do when its first "
        f'axis is time. Scores would depend on the batch size. Give "state": {json.dumps(state)}. Each row of the data '
        f"is then a whole sequence{start}.",
        "rows_affect_each_other",
    )


def _comparisons(probe: Probe, run: Run) -> Iterator[tuple[Results, Results, float]]:
    """Yield pairs of one row's results in two batches, with how far rounding may part them.

    A large model gets the first few, which show all the usual ways to mix rows.
    """
    numbers = sum(values.size for values in _take(probe, np.arange(1)).values())
    is_small = probe.model.program.size < _MANY_WEIGHTS and numbers < _MANY_NUMBERS
    is_free = probe.binding.fixed_rows is None
    size = probe.binding.fixed_rows or (_MANY_ROWS if is_small else _FEW_ROWS)
    batch = _take(probe, np.linspace(0, probe.dataset.rows - 1, size).round().astype(np.int64))

    def among_copies(place: int, count: int = size) -> Results:
        return run({name: values[[place] * count] for name, values in batch.items()})

    middle = size // 2
    together, copies = run(batch), among_copies(middle)
    yield _at(middle, together), _at(middle, copies), _SAME_PLACE
    if is_free:  # a file of a fixed batch may store a weight for each place in it
        yield _at(0, copies), _at(-1, copies), _OTHER_PLACE
    if is_small or size == 2:
        for place in (0, size - 1):
            yield _at(place, together), _at(place, among_copies(place)), _SAME_PLACE
    if is_small:
        if is_free:
            yield _at(0, copies), _at(0, among_copies(middle, 2)), _OTHER_PLACE
        # A limit on the batch's largest value shows only beside a row that reaches it.
        yield _at(middle, together), _at(middle, run(_louder_around(middle, batch))), _SAME_PLACE


def _at(place: int, results: Results) -> Results:
    return {name: values[place] for name, values in results.items()}


def _louder_around(place: int, batch: Mapping[str, Array]) -> dict[str, Array]:
    """Scale up the floats of all rows but one."""
    louder = dict(batch)
    for name, values in batch.items():
        if values.dtype.kind == "f":
            louder[name] = values * values.dtype.type(_LOUDER)
            louder[name][place] = values[place]
    return louder


def _results_by_row(outputs: Sequence[ProbedOutput]) -> Run:
    """Make a function that runs the model on a batch. Long texts are cut, which keeps it cheap."""
    probe = outputs[0].probe
    tokens = few_tokens(probe)
    model, readings = probe.model, [replace(output.reading, layout=None) for output in outputs]
    conditions = _conditions_on_the_data(model, readings, probe.binding)
    runner: Runner
    if rounds_by_batch(model.as_written):  # that is no reason to refuse it, as such a file is scored row by row
        runner = UnroundedRunner(model.program, [*readings, *conditions])
    elif conditions or model.with_training_mode is not None:
        runner = reference_runner_for(model.for_inference(), [*readings, *conditions])
    else:
        runner = probe.runner

    def run(inputs: Mapping[str, Array]) -> Results:
        if tokens:
            inputs = {name: values[:, :tokens] for name, values in inputs.items()}
        rows = len(next(iter(inputs.values())))
        results = run_reference(runner, probe.binding, inputs, rows)
        by_row = {_BRANCHES: np.tile([np.all(results[name]) for name in conditions], (rows, 1))}
        for output in outputs:
            values = rows_first(results[output.reading.name], output.reading.layout)
            if values.size % rows:  # such as a slice of a batch's first rows
                raise refusal_of_mixed_rows([output.name], {})
            by_row[output.name] = np.nan_to_num(values.astype(np.float32)).reshape(rows, -1)
        return by_row

    return run


def _conditions_on_the_data(model: OnnxFile, readings: list[Reading], binding: Binding) -> list[str]:
    """Name the conditions of the main graph's Ifs that the readings need, and that the rows' values decide."""
    nodes = model.program.graph.pruned(reading.output for reading in readings).nodes
    conditions = [node.inputs[0] for node in nodes if node.op_type == "If"]
    if not conditions:
        return []
    in_the_file = {name for node in model.proto.graph.node for name in node.output}
    return sorted(downstream(model.program, binding.rows).intersection(conditions, in_the_file))


def _take(probe: Probe, rows: Array) -> dict[str, Array]:
    return {name: feed.take(probe.dataset, rows) for name, feed in probe.binding.rows.items()}


def _is_random(output: ProbedOutput) -> bool:
    program = output.probe.model.program
    part = program.extended(nodes_for(program, output.reading) or []).pruned([output.reading.name])
    return any(map(is_random_in_inference, part.graph.walk()))
