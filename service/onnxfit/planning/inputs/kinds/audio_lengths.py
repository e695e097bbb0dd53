"""Pads clips to lengths that a model takes, where its input leaves them open."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxfit.data.audio.decoded import DecodedAudio
from onnxfit.data.binding import bind
from onnxfit.data.lazy import Array
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import inputs_of, sequence_first_inputs
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.planning.inputs.kinds.audio_beside import with_inputs_beside
from onnxfit.planning.inputs.kinds.base import Preparation, Prepared
from onnxfit.planning.state_pairs import state_pairs
from onnxfit.runtime.batches import run_reference
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.spec import Audio

_MANY_WEIGHTS = 2**22
_UPSAMPLING = ("ConvTranspose", "Resize", "Upsample")
# Products of the strides that layers usually have.
_STRIDES = (2**twos * 3**threes * 5**fives for twos in range(14) for threes in range(3) for fives in range(3))
_MULTIPLES = sorted(product for product in _STRIDES if product <= 2**13)


def with_common_lengths(columns: dict[str, DecodedAudio], data: Prepared, job: Preparation) -> Prepared:
    """Pad the clips that share a row to the longest of them, and on to a length that the model takes."""
    name, first = next(iter(columns.items()))
    lengths = np.max([audio.lengths for audio in columns.values()], axis=0)

    def fed_as(lengths: Array) -> Prepared:
        for audio in columns.values():
            audio.feed_as(lengths)
        return with_inputs_beside(first, data, job)

    settings = data.preprocess[name]
    assert isinstance(settings, Audio)
    if settings.frame_length:
        return fed_as(lengths)
    multiple = settings.multiple
    if state_pairs(job.spec, job.model, data.dataset):  # it cannot be tried before its state is bound
        multiple = multiple or 1
    if multiple is None:
        row = int(lengths.argsort()[len(lengths) // 2])
        multiple = _length_multiple(job.model, lambda each: fed_as(np.full_like(lengths, each)), row, int(lengths[row]))
    filled = {column: data.preprocess[column].model_copy(update={"multiple": multiple}) for column in columns}
    return replace(fed_as(lengths + -lengths % multiple), preprocess={**data.preprocess, **filled})


def _length_multiple(model: OnnxFile, at_length: Callable[[int], Prepared], row: int, length: int) -> int:
    """Find the least number whose multiples the model runs on, as a U-Net does only on those of its strides.

    `at_length` gives the data with its clips padded to a length. It is tried on one `row`, from this `length` up.
    Returns 1 if none is found, so that the job is refused with the model's own error.
    """
    graph = model.program.graph
    if model.program.size > _MANY_WEIGHTS and not any(node.op_type in _UPSAMPLING for node in graph.walk()):
        return 1  # loading it once more would take seconds
    data = at_length(length)
    sources = data.roles.sources(data.dataset)
    if not (outputs := [name for name in graph.outputs if sources.keys() >= set(model.program.inputs_behind(name))]):
        return 1
    runner = reference_runner_for(model.for_inference(), outputs)

    def runs_on(length: int) -> bool:
        dataset = at_length(length).dataset.only(np.array([row]))
        binding = bind(inputs_of(model), sources, dataset, sequence_first=sequence_first_inputs(model.program))
        inputs = {name: feed.take(dataset, np.arange(1)) for name, feed in binding.rows.items()}
        try:
            run_reference(runner, binding, inputs, 1)
        except ReferenceRunFailed:
            return False
        return True

    for multiple in _MULTIPLES:
        first = -(-length // multiple)
        if all(runs_on(multiple * count) for count in range(first, first + 3)):
            return multiple
    return 1
