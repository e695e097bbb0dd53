"""The spec of ways to adapt a pretrained model."""

from typing import Annotated

from pydantic import Field

from onnxfit.spec.base import Patterns, Positive, Section


class Lora(Section):
    """Train a low-rank update for each matrix picked, and merge it into the matrix at the end."""

    match: Patterns
    """Patterns, as in `train`. Only matrices count among what they match."""
    rank: Annotated[int, Field(ge=1, le=4096, strict=True)] = 8
    alpha: Positive = 16.0
    """The update is scaled by `alpha / rank`."""
