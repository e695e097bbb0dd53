"""Reads the files that describe a model from beside it: transformers' and timm's `config.json`, an image processor's
`preprocessor_config.json`, a vocabulary, and those of `text_config.py`. Only the fields below are read.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from onnxfit.errors import InvalidInput
from onnxfit.graph.config_files import Fields, Length, read_json, read_text
from onnxfit.graph.text_config import TextConfig, read_text_config
from onnxfit.schemas.companions import CONFIG, PREPROCESSOR_CONFIG, VOCABULARY
from onnxfit.schemas.vocabularies import Vocabulary, parse_vocabulary
from onnxfit.spec.audio import HIGHEST_RATE, LOWEST_RATE
from onnxfit.user_text import is_unicode

__all__ = ["Configs", "TextConfig", "read_configs"]

PLACEHOLDER_NAME = re.compile(r"LABEL_\d+")  # what transformers calls a class that has no name

Number = Annotated[float, Field(ge=-1e6, le=1e6)]
Factor = Annotated[float, Field(ge=1e-6, le=1e6)]
Means = Number | Annotated[list[Number], Field(min_length=1)]
Deviations = Factor | Annotated[list[Factor], Field(min_length=1)]


class Sides(Fields):
    """A size, in any of the ways that an image processor gives one."""

    height: Length | None = None
    width: Length | None = None
    shortest_edge: Length | None = None
    longest_edge: Length | None = None
    max_height: Length | None = None
    max_width: Length | None = None


AnySize = Sides | Length | tuple[Length, Length]


class ProcessorConfig(Fields):
    """A `preprocessor_config.json`. Old ones leave out whatever was their processor's default."""

    image_processor_type: str | None = None
    feature_extractor_type: str | None = None
    do_resize: bool | None = None
    size: AnySize | None = None
    max_size: Length | None = None
    size_divisor: Annotated[int, Field(ge=0, le=1024)] | None = None
    resample: int | str | None = None
    do_center_crop: bool | None = None
    crop_size: AnySize | None = None
    crop_pct: Factor | None = None
    do_pad: bool | None = None
    pad_size: AnySize | None = None
    do_rescale: bool | None = None
    rescale_factor: Factor | None = None
    rescale_offset: bool | None = None
    do_normalize: bool | None = None
    image_mean: Means | None = None
    image_std: Deviations | None = None
    include_top: bool | None = None
    do_flip_channel_order: bool | None = None
    do_flip_channels: bool | None = None
    sampling_rate: Annotated[int, Field(ge=LOWEST_RATE, le=HIGHEST_RATE)] | None = None
    feature_size: Length | None = None  # of audio: 1 for a waveform, or else a spectrogram's bands


class TimmConfig(Fields):
    """The `pretrained_cfg` of a timm model."""

    input_size: tuple[Length, Length, Length] | None = None
    interpolation: str | None = None
    crop_pct: Factor | None = None
    crop_mode: str | None = None
    mean: Means | None = None
    std: Deviations | None = None


class ModelConfig(Fields):
    """A `config.json`."""

    model_type: str | None = None
    id2label: dict[int, str | int] | None = None
    label_names: list[str] | dict[int, str] | None = None  # timm's
    pretrained_cfg: TimmConfig | None = None
    pad_token_id: Any = None  # files mark a missing token in many ways

    def classes(self) -> list[str] | None:
        """The class names in the order of the model's scores. Placeholders such as `LABEL_0` are no names."""
        labels = self.id2label or self.label_names or {}
        by_position = dict(enumerate(labels)) if isinstance(labels, list) else labels
        if set(by_position) != set(range(len(by_position))):
            return None
        names = [str(by_position[position]) for position in range(len(by_position))]
        if all(map(PLACEHOLDER_NAME.fullmatch, names)) or not all(map(is_unicode, names)):
            return None
        return names


@dataclass(frozen=True)
class Configs:
    """The files that came with a model. One that it lacks is None."""

    model: ModelConfig | None = None
    processor: ProcessorConfig | None = None
    text: TextConfig = field(default_factory=TextConfig)
    vocabulary_file: Path | None = None

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        """The symbols of the vocabulary file. Only a recogniser needs them, so no other model pays or is refused."""
        if self.vocabulary_file is None:
            return None
        try:
            return parse_vocabulary(read_text(VOCABULARY, {VOCABULARY: self.vocabulary_file}) or "")
        except ValueError as fault:
            detail = f"The model's vocabulary file {fault}. Mend it, or list the alphabet in `classes`."
            raise InvalidInput(detail, "invalid_config") from None


def read_configs(files: Mapping[str, Path]) -> Configs:
    """Read those of a model's files that are under the names in `COMPANIONS`, all but its tokenizer."""
    model = read_json(ModelConfig, CONFIG, files)
    processor = read_json(ProcessorConfig, PREPROCESSOR_CONFIG, files)
    return Configs(model, processor, read_text_config(files), files.get(VOCABULARY))
