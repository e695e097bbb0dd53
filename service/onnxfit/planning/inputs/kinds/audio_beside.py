"""The inputs that go beside a model's samples: the rate, the mask and the lengths."""

import re
from dataclasses import replace

from onnxfit.data.audio.decoded import DecodedAudio, RealSamples, SampleCounts
from onnxfit.data.binding import Source
from onnxfit.data.casts import numpy_dtype
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Column
from onnxfit.errors import InvalidSpec
from onnxfit.graph.interface import inputs_of
from onnxfit.planning.inputs.kinds.audio_settings import RATE_NAME, with_what_the_model_states
from onnxfit.planning.inputs.kinds.base import Preparation, Prepared
from onnxfit.planning.inputs.kinds.text.choice import given_source
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.spec import Audio, Constant
from onnxfit.spec.audio import HIGHEST_RATE, LOWEST_RATE
from onnxfit.transformer_names import is_mask

_OF_LENGTHS = re.compile(r"(.*[-_.])?(len|length|num_samples)s?", re.IGNORECASE)


def stated_settings(settings: Audio, column: str, info: TensorInfo, job: Preparation) -> Audio:
    """Add what the spec's `inputs` and the model itself say."""
    constants = (given_source(job.spec, each.name) for each in inputs_of(job.model) if _is_for_the_rate(each))
    for value in (each.value for each in constants if isinstance(each, Constant)):
        if settings.rate is None and isinstance(value, int) and LOWEST_RATE <= value <= HIGHEST_RATE:
            settings = settings.model_copy(update={"rate": value})
    return with_what_the_model_states(settings, job.model, info.name, column)


def _is_for_the_rate(info: TensorInfo) -> bool:
    return bool(RATE_NAME.fullmatch(info.name))


def goes_beside(info: TensorInfo) -> bool:
    return _is_for_the_rate(info) or is_mask(info.name) or bool(_OF_LENGTHS.fullmatch(info.name))


def with_inputs_beside(audio: DecodedAudio, data: Prepared, job: Preparation) -> Prepared:
    """Feed the inputs for the rate, the mask and the lengths."""
    columns: dict[str, Column] = {}
    sources: dict[str, Source] = {}
    rate = audio.transform.rate
    for info in filter(goes_beside, inputs_of(job.model)):
        given = given_source(job.spec, info.name)
        if _is_for_the_rate(info):
            if isinstance(given, Constant) and given.value not in (rate, [rate]):
                raise InvalidSpec(f"`inputs` gives {info.name!r} the value {given.value}, but the `rate` is {rate}.")
            sources[info.name] = given or Constant(value=rate)
        elif given in (None, info.name) and not audio.transform.frame_length:
            kind = RealSamples if is_mask(info.name) else SampleCounts
            columns[info.name], sources[info.name] = kind(audio, numpy_dtype(info.dtype)), info.name
    roles = replace(data.roles, given_inputs={**data.roles.given_inputs, **sources})
    return replace(data, dataset=ColumnDataset(data.dataset.columns | columns), roles=roles)
