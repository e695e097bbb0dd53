"""Binds a model's inputs to a dataset whose rows may be whole sequences."""

import json
from collections.abc import Mapping

from onnxfit.data.binding import Source
from onnxfit.data.columns import ColumnDataset
from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import inputs_of
from onnxfit.graph.recurrence import state_behind
from onnxfit.planning.inputs.roles import ColumnRoles
from onnxfit.planning.state_pairs import pairs_to_suggest, state_pairs, zeros_for_the_state
from onnxfit.planning.streaming.last_step import target_shapes
from onnxfit.planning.streaming.layouts import layouts_to_try
from onnxfit.planning.streaming.trial import BoundModel, LayoutTrial, bind_as_usual, feeds_as_stored
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.spec import JobSpec

USUAL_UNROLL = 256


def bind_model(
    spec: JobSpec, roles: ColumnRoles, dataset: ColumnDataset, needed: list[str], outputs: list[str], model: OnnxFile
) -> BoundModel:
    """Bind the `needed` inputs, and any others that the state needs. A loss may be on any of the `outputs`."""
    graph = model.program.graph
    state = state_behind(graph, outputs, state_pairs(spec, model, dataset))
    if state or spec.state is not None:
        with_state = {*needed, *graph.pruned(state.values()).inputs}
        sources = roles.sources(dataset, [name for name in graph.inputs if name in with_state])
        inputs = [info for info in inputs_of(model) if info.name in with_state]
        targets = target_shapes(spec, roles, dataset)
        trial = LayoutTrial(model, inputs, sources, dataset, state, outputs, targets, spec.unroll or USUAL_UNROLL)
        if spec.state is not None:
            return trial.for_sequences()
        guessed = zeros_for_the_state(spec, model, dataset)
        if trial.fits_as_sequences and (bound := trial.for_sequences()).has_sequences:
            # Where the spec feeds the state itself and that will do, the state is an input and an output like any.
            if guessed or spec.unroll or not trial.is_as_usual(bound.binding):
                return bound
            return BoundModel(bound.binding, bound.sources)
        # With single steps, zeros for the state would be a guess.
        sources = {name: source for name, source in sources.items() if name not in guessed}
    else:
        sources = roles.sources(dataset, needed)
    inputs = [info for info in inputs_of(model) if info.name in needed]
    try:
        return BoundModel(bind_as_usual(model, inputs, sources, dataset), sources)
    except InvalidSpec as refusal:
        raise _with_a_hint(refusal, model, inputs, sources, dataset) from None


def _with_a_hint(
    refusal: InvalidSpec,
    model: OnnxFile,
    inputs: list[TensorInfo],
    sources: Mapping[str, Source],
    dataset: ColumnDataset,
) -> InvalidSpec:
    """Point to `state`, if the rows that did not fit would do so as sequences."""
    feeds = feeds_as_stored(inputs, sources, dataset)
    if refusal.code != "shape_mismatch" or not any(len(feed.row_shape) > 1 for feed in feeds.values()):
        return refusal
    pairs = pairs_to_suggest(model, (info.name for info in inputs if info.name not in feeds))
    for layouts in layouts_to_try(feeds, {info.name: info.shape for info in inputs}):
        if pairs or not any(layout.steps for layout in layouts.values()):
            return InvalidSpec(
                f'{refusal.detail} If each row is a sequence, give "state": {json.dumps(pairs)}.', refusal.code
            )
    return refusal
