"""The spec of how the learning rate changes."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from onnxfit.spec.base import Count, NonNegative, Section, with_kind

Factor = Annotated[float, Field(gt=0, le=1)]


class _Schedule(Section):
    kind: str
    warmup_steps: Annotated[int, Field(ge=0, le=2**53, strict=True)] = 0
    """The rate rises in equal steps to its full value, which the last of these steps uses."""


class Steady(_Schedule):
    """The rate stays as it is."""

    kind: Literal["constant"] = "constant"


class InverseScaling(_Schedule):
    """Epoch e, from 1, uses `learning_rate / e ** power`."""

    kind: Literal["inverse_scaling"]
    power: NonNegative = 0.25


class Stepwise(_Schedule):
    """The rate is multiplied by `gamma` after every `step_size` epochs."""

    kind: Literal["step"]
    step_size: Count = 10
    gamma: Factor = 0.1


class Exponential(_Schedule):
    """The rate is multiplied by `gamma` after each epoch."""

    kind: Literal["exponential"]
    gamma: Factor = 0.95


class Annealing(_Schedule):
    """After the warm-up, the rate falls with each step, along a line or half a cosine."""

    kind: Literal["linear", "cosine"]
    end_factor: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the rate that it falls to."""


class Plateau(_Schedule):
    """As `torch.optim.lr_scheduler.ReduceLROnPlateau`, on the validation loss, or else the training loss."""

    kind: Literal["plateau"]
    factor: Factor = 0.1
    patience: Annotated[int, Field(ge=0, strict=True)] = 10
    threshold: Annotated[float, Field(ge=0, lt=1)] = 1e-4


Schedule = Annotated[
    Steady | InverseScaling | Stepwise | Exponential | Annealing | Plateau,
    Field(discriminator="kind"),
    BeforeValidator(lambda given: with_kind(given, "constant")),
]
