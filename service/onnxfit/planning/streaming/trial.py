"""Finds out how a graph takes a row that is a whole sequence.

Shapes leave that open: `[?, 576]` is a batch of frames in one file, and a row of frames in another. So each layout that
fits is tried in onnxruntime, and the first that keeps the state's shape is taken.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxfit.data.audio.decoded import is_framed
from onnxfit.data.binding import Source, bind, columns_of, named_batch_axis
from onnxfit.data.casts import check_cast, numpy_dtype
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding, ColumnFeed, ConstantFeed
from onnxfit.data.lazy import Array, LazyColumn
from onnxfit.data.streams import Steps
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import imputed_inputs, sequence_first_inputs
from onnxfit.graph.outputs.readings import Reading
from onnxfit.graph.reference_runner import ReferenceRunFailed, ReferenceRunner
from onnxfit.planning.row_mixing import outputs_that_mix_rows
from onnxfit.planning.state_pairs import ZEROS
from onnxfit.planning.streaming.last_step import are_for_whole_rows, ends_with
from onnxfit.planning.streaming.layouts import Layout, layouts_to_try
from onnxfit.planning.streaming.states import first_state, is_a_batch, may_follow
from onnxfit.runtime.batches import feeds_for, run_reference
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.runtime.rounding import differ_by_rounding
from onnxfit.schemas.descriptions import Notice, TensorInfo
from onnxfit.spec import Constant
from onnxfit.targets.probing import probe_outputs

_STEPS_TRIED, _ROUNDING = 4, 1e-3
_FAILS = "The model does not run along the first row of this data:"


@dataclass(frozen=True)
class BoundModel:
    """What feeds a model's inputs, and its state if the rows are taken as sequences."""

    binding: Binding
    sources: dict[str, Source]
    state: dict[str, str] | None = None
    has_sequences: bool = False  # whether a row is more than a single step

    @property
    def warnings(self) -> tuple[Notice, ...]:
        if isinstance(self.binding.stream, Steps) and self.binding.stream.keeps_only_the_last:
            detail = "The target has no entry for each step, so it is compared with the output at each row's last step."
            return (Notice(code="last_step", detail=detail),)
        if not self.state or self.has_sequences:
            return ()
        detail = (
            "Each row is a single step, and no state passes from one row to another. For the model to learn from what "
            "came before, give a whole sequence in each row."
        )
        return (Notice(code="single_steps", detail=detail),)


def bind_as_usual(
    model: OnnxFile, inputs: list[TensorInfo], sources: Mapping[str, Source], dataset: ColumnDataset
) -> Binding:
    """Bind the inputs as for a model whose rows are no sequences."""
    return bind(inputs, sources, dataset, imputed_inputs(model.program), sequence_first_inputs(model.program))


def feeds_as_stored(
    inputs: list[TensorInfo], sources: Mapping[str, Source], dataset: ColumnDataset
) -> dict[str, ColumnFeed]:
    """Make a feed for each input that has columns, with their own shape."""
    feeds = {}
    for info in inputs:
        if columns := columns_of(sources.get(info.name)):
            feeds[info.name] = ColumnFeed(tuple(columns), numpy_dtype(info.dtype), dataset.row_shape(columns))
    return feeds


@dataclass(frozen=True)
class LayoutTrial:
    """Finds out how a model takes a dataset's rows as sequences."""

    model: OnnxFile
    inputs: list[TensorInfo]
    sources: dict[str, Source]
    dataset: ColumnDataset
    state: dict[str, str]
    outputs: list[str]
    targets: list[tuple[int, ...]]  # the shape of a row of each
    unroll: int

    @property
    def fits_as_sequences(self) -> bool:
        """Whether the shapes allow that a row has several steps. Nothing runs for this."""
        if self._unfed or not self._feeds:
            return False
        if self._usual:
            return self._has_an_axis_of_time(self._usual)
        return any(layouts_to_try(self._feeds, self._declared))

    def for_sequences(self) -> BoundModel:
        """Take the first layout that works, or refuse the job."""
        if self._unfed or not self._feeds:
            raise InvalidSpec(
                f"Nothing feeds the model's input {listed(self._unfed or self._declared)}. The dataset has "
                f"{listed(self.dataset.columns, 30)}. In `inputs`, give each a column, or a constant such as "
                '{"value": 0}. If it is a state, add it to `state`.',
                "unbound_input",
            )
        faults = []
        for binding, has_sequences in self._candidates():
            if fault := self._fault_of(binding):
                faults.append(fault)
                continue
            self._check_types()
            if has_sequences and self.state and self.targets:
                binding = self._at_the_last_step(binding) or binding
            return BoundModel(self._side_by_side(binding), self.sources, self.state, has_sequences)
        if faults:
            raise InvalidSpec(f"{_FAILS} {faults[-1]}", "model_fails")
        shapes = "; ".join(
            f"the input {name!r} has the shape {self._declared[name]}, and {listed(feed.columns)} has rows of shape "
            f"{list(feed.row_shape)}"
            for name, feed in self._feeds.items()
        )
        raise InvalidSpec(
            f"With `state`, a row is what the model takes in one call, or a whole number of those. But {shapes}.",
            "shape_mismatch",
        )

    def is_as_usual(self, binding: Binding) -> bool:
        """Whether a binding takes stored arrays as they are, with nothing that only sequences need."""
        columns = (self.dataset.columns[name] for feed in self._feeds.values() for name in feed.columns)
        return binding is self._usual and not any(isinstance(column, LazyColumn) for column in columns)

    def _candidates(self) -> list[tuple[Binding, bool]]:
        """List the bindings that the shapes allow, the likeliest first, and whether a row has several steps in each."""
        # Without a state, rows that merely divide into calls are no sequences, unless they were cut into frames.
        may_step = bool(self.state) or any(map(is_framed, self.dataset.columns.values()))
        others = [
            (binding, bool(binding.stream) or self._has_an_axis_of_time(binding))
            for binding in self._for_each_layout
            if may_step or not binding.stream
        ]
        usual = self._usual
        if usual is None:
            return others
        has_sequences = self._has_an_axis_of_time(usual)
        if not self._fault_of(usual) and not self._mixes_rows(usual):
            return [(usual, has_sequences)]
        if usual.fixed_rows not in (None, 1):
            return others
        alone = (replace(usual, fixed_rows=1), has_sequences)
        has_a_batch_axis = any(named_batch_axis(self._declared[name] or []) is not None for name in self._feeds)
        if has_a_batch_axis or not has_sequences:
            return [alone, *others]
        return [*others, alone]

    def _for_single_rows(self, layouts: Mapping[str, Layout]) -> Binding:
        """Make a binding under which each row runs alone."""
        rows = {name: layout.feed for name, layout in layouts.items()}
        binding = Binding(rows, self._constants, dict.fromkeys(rows), fixed_rows=1)
        stepped = {name: layout for name, layout in layouts.items() if layout.steps}
        if not stepped:
            return binding
        axes = {name: layout.batch_axis for name, layout in layouts.items() if layout.batch_axis is not None}
        axes |= {name: feed.shape.index(None) for name, feed in self._constants.items() if None in feed.shape}
        count = next(iter(stepped.values())).steps or 1
        steps = Steps(self.state, self.unroll, {name: layout.chunk for name, layout in stepped.items()}, count)
        if axes.keys() >= {*rows, *self.state}:
            steps = replace(steps, batch_axes=axes)
        return replace(binding, stream=steps)

    def _fault_of(self, binding: Binding) -> str | None:
        """Make the first call of the first row. Returns why that shows the binding to be wrong, if it does."""
        count = binding.fixed_rows or 1
        feeds = feeds_for(self._take(binding, np.arange(count) % self.dataset.rows), binding, count)
        runner, state = self._runner.carrying(self.state)
        try:
            results = runner.run(feeds)
        except ReferenceRunFailed as failure:
            return str(failure)
        for name, output in state.items():
            old, new = feeds[name], results[output]
            if not may_follow(new.shape, old.shape):
                return f"the state {name!r} has the shape {list(old.shape)}, and {output!r} has {list(new.shape)}."
        if isinstance(binding.stream, Steps):
            for name, chunk in binding.stream.stepped.items():
                if chunk and is_a_batch(self._runner, self.state, feeds, name, chunk):
                    return (
                        f"its input {name!r} takes a fixed batch of {chunk.size} sequences, step by step. Export it "
                        "with a batch of 1, or of any size."
                    )
        return None

    def _at_the_last_step(self, binding: Binding) -> Binding | None:
        """Keep only each row's last step, if the targets are for whole rows and the results are for each step.

        A graph that could take a row at once then goes step by step too, provided that this gives the same.
        """
        stepped = binding if binding.stream else next((each for each in self._for_each_layout if each.stream), None)
        if not stepped or not isinstance(steps := stepped.stream, Steps) or self._fault_of(stepped):
            return None
        at_the_end = replace(stepped, stream=replace(steps, keeps_only_the_last=True))
        last = self._on_the_first_row(at_the_end)
        if not are_for_whole_rows(self.targets, last.values(), steps.count):
            return None
        if stepped is not binding:
            whole = self._on_the_first_row(binding)
            if not all(ends_with(whole[name], last[name], steps.count) for name in last):
                return None
        return at_the_end

    def _on_the_first_row(self, binding: Binding) -> dict[str, Array]:
        try:
            results = run_reference(self._runner, binding, self._take(binding, np.arange(1)), 1)
        except ReferenceRunFailed as failure:
            raise InvalidSpec(f"{_FAILS} {failure}", "model_fails") from None
        return {name: np.asarray(results[Reading(name).name]) for name in self._predictions}

    def _mixes_rows(self, binding: Binding) -> bool:
        outputs = probe_outputs(self.model, self._predictions, binding, self.dataset)
        are_apart = any(output.needs_single_rows or output.row_shape is None for output in outputs)
        return are_apart or any(outputs_that_mix_rows(outputs))

    def _side_by_side(self, binding: Binding) -> Binding:
        """Let one call take a step of many rows only if that gives what each row does alone."""
        steps = binding.stream
        if not isinstance(steps, Steps) or not steps.batch_axes:
            return binding
        alone = replace(binding, stream=replace(steps, batch_axes=None))
        inputs = self._take(binding, np.linspace(0, self.dataset.rows - 1, 3).astype(np.int64))
        inputs |= {name: inputs[name][:, :_STEPS_TRIED] for name, chunk in steps.stepped.items() if not chunk}
        try:
            found, expected = (run_reference(self._runner, each, inputs, 3) for each in (binding, alone))
        except ReferenceRunFailed:
            return alone
        floats = [name for name, values in expected.items() if values.dtype.kind == "f"]
        return binding if all(differ_by_rounding(found[name], expected[name], _ROUNDING) for name in floats) else alone

    def _has_an_axis_of_time(self, binding: Binding) -> bool:
        """Whether a row that goes into one call has a free axis, or more axes than a vector of features."""
        for name in self._feeds:
            feed, declared = binding.rows[name], self._declared[name] or []
            assert isinstance(feed, ColumnFeed)
            long_axes = sum(size > 1 for size in feed.row_shape)
            if long_axes > min(1, sum(isinstance(size, int) and size > 1 for size in declared)):
                return True
        return False

    def _check_types(self) -> None:
        imputed = imputed_inputs(self.model.program)
        for name, feed in self._feeds.items():
            for column in feed.columns:
                may_lack = name in imputed and feed.dtype.kind == "f"
                check_cast(column, self.dataset.columns[column], feed.dtype, f"the input {name!r}", may_lack)

    def _take(self, binding: Binding, rows: Array) -> dict[str, Array]:
        return {name: feed.take(self.dataset, rows) for name, feed in binding.rows.items()}

    @cached_property
    def _usual(self) -> Binding | None:
        """The binding that the model would have without a state, if the rows fit it."""
        inputs = [info for info in self.inputs if info.name not in self._zeros]
        try:
            binding = bind_as_usual(self.model, inputs, self.sources, self.dataset)
        except InvalidSpec as refusal:
            if refusal.code != "shape_mismatch":
                raise
            return None
        return replace(binding, constants={**binding.constants, **self._zeros})

    @cached_property
    def _for_each_layout(self) -> list[Binding]:
        return [self._for_single_rows(layouts) for layouts in layouts_to_try(self._feeds, self._declared)]

    @cached_property
    def _feeds(self) -> dict[str, ColumnFeed]:
        return feeds_as_stored(self.inputs, self.sources, self.dataset)

    @cached_property
    def _declared(self) -> dict[str, list[int | str | None] | None]:
        return {info.name: info.shape for info in self.inputs}

    @cached_property
    def _zeros(self) -> dict[str, ConstantFeed]:
        starts = [info for info in self.inputs if info.name in self.state and self.sources.get(info.name) == ZEROS]
        return {info.name: first_state(info) for info in starts}

    @cached_property
    def _constants(self) -> dict[str, ConstantFeed]:
        given = [info for info in self.inputs if isinstance(self.sources.get(info.name), Constant)]
        others = [info for info in given if info.name not in self._zeros]
        return {**bind(others, self.sources, self.dataset).constants, **self._zeros}

    @cached_property
    def _computable(self) -> list[str]:
        """The outputs whose inputs are all fed."""
        program = self.model.program
        return [name for name in self.outputs if self.sources.keys() >= set(program.inputs_behind(name))]

    @cached_property
    def _predictions(self) -> list[str]:
        return [name for name in self._computable if name not in self.state.values()] or self._computable

    @cached_property
    def _unfed(self) -> list[str]:
        """The inputs that lack a source, although the state needs them, or every output."""
        wanted = [*self.state.values(), *([] if self._computable else self.outputs)]
        return [name for name in self.model.program.graph.pruned(wanted).inputs if name not in self.sources]

    @cached_property
    def _runner(self) -> ReferenceRunner:
        return reference_runner_for(self.model.for_inference(), [Reading(name) for name in self._predictions])
