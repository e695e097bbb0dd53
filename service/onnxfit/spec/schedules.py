"""The spec of how the learning rate changes."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from onnxfit.spec.base import Count, NonNegative, Section, with_kind

Factor = Annotated[float, Field(gt=0, le=1)]


class _Schedule(Section):
    kind: str
    warmup_steps: Annotated[int, Field(ge=0, le=2**53, strict=True)] = 0
    """The number of warm-up steps. The rate rises linearly to its full value, which the last of these steps uses."""


class Steady(_Schedule):
    """The learning rate stays constant."""

    kind: Literal["constant"] = "constant"


class InverseScaling(_Schedule):
    """Epoch e, from 1, uses `learning_rate / e ** power`."""

    kind: Literal["inverse_scaling"]
    power: NonNegative = 0.25
    """The exponent of the epoch's number."""


class Stepwise(_Schedule):
    """The rate is multiplied by `gamma` after every `step_size` epochs."""

    kind: Literal["step"]
    step_size: Count = 10
    """The number of epochs between reductions."""
    gamma: Factor = 0.1
    """The factor of each reduction."""


class Exponential(_Schedule):
    """The rate is multiplied by `gamma` after each epoch."""

    kind: Literal["exponential"]
    gamma: Factor = 0.95
    """The factor that is applied after each epoch."""


class Annealing(_Schedule):
    """After the warm-up, the rate falls with each step, along a line or half a cosine."""

    kind: Literal["linear", "cosine"]
    end_factor: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The final learning rate, as a share of the full one."""


class Plateau(_Schedule):
    """The rate falls when the validation loss, or without one the training loss, stops improving.

    It follows `torch.optim.lr_scheduler.ReduceLROnPlateau`.
    """

    kind: Literal["plateau"]
    factor: Factor = 0.1
    """The factor of each reduction."""
    patience: Annotated[int, Field(ge=0, strict=True)] = 10
    """How many times in a row the loss may fail to improve before the rate is reduced."""
    threshold: Annotated[float, Field(ge=0, lt=1)] = 1e-4
    """The smallest relative fall in the loss that counts as an improvement."""


Schedule = Annotated[
    Steady | InverseScaling | Stepwise | Exponential | Annealing | Plateau,
    Field(discriminator="kind"),
    BeforeValidator(lambda given: with_kind(given, "constant")),
]
