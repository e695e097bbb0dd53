"""The spec of how a column of audio files becomes a model's input or a loss's target."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from onnxfit.spec.base import ColumnSettings

LOWEST_RATE, HIGHEST_RATE = 100, 768_000
MOST_SAMPLES = 2**27  # of a clip, over all its channels
Samples = Annotated[int, Field(ge=1, le=MOST_SAMPLES, strict=True)]


class Audio(ColumnSettings):
    """Decode the column's clips to floats from -1 to 1, at the model's sample rate and with its number of channels."""

    kind: Literal["audio"]
    """Marks the column as audio."""
    rate: Annotated[int, Field(ge=LOWEST_RATE, le=HIGHEST_RATE, strict=True)] | None = None
    """The sample rate that the model takes, in Hz. It is never guessed. Default: the model's own, if it states one."""
    length: Samples | None = None
    """How many samples each clip has, at that rate. A clip is cut, or padded with zeros, at its end. Default: the
    model's length if it has a fixed one, and otherwise each clip's own."""
    multiple: Annotated[int, Field(ge=1, le=2**20, strict=True)] | None = None
    """Without a `length`, each clip is padded with zeros to a multiple of this. Default: the least that the model runs
    on, which is 1 unless it is built like a U-Net."""
    padding: Annotated[float, Field(ge=0, le=100)] | None = None
    """In training only, how much of its own length a clip may get as padding, so that clips of like lengths share a
    call. Default: 0.3 for spans or audio as the target of a job whose rate is `auto`, and otherwise 0."""
    normalize: bool | None = None
    """Whether each clip is scaled to a mean of 0 and a variance of 1, as wav2vec 2.0 expects. Default: the model's
    `do_normalize`, or else false."""
    frame_length: Samples | None = None
    """How many samples a [streaming model](streaming.md) takes at a time. A row is then a clip's frames. Default, if
    there is a `frame_step`: the model's length."""
    frame_step: Samples | None = None
    """How many samples lie between one frame's end and the next one's. A longer frame reaches back, with zeros before
    the clip's start. Default: `frame_length`."""

    @model_validator(mode="after")
    def _frames_leave_no_gaps(self) -> Self:
        if self.frame_length and self.frame_step and self.frame_step > self.frame_length:
            raise ValueError("`frame_step` is longer than `frame_length`, so the frames would skip samples")
        return self
