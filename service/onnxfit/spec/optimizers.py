"""The spec of how weights are updated. Optimizers have `torch.optim`'s maths, option names and defaults."""

from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from onnxfit.spec.base import Fraction, NonNegative, Patterns, Positive, Section, with_kind
from onnxfit.spec.schedules import Schedule


class _Optimizer(Section):
    kind: str
    learning_rate: Literal["auto"] | NonNegative = "auto"
    """`auto` picks it by trial runs, and makes sure that the result is no worse than the upload."""
    weight_decay: NonNegative = 0.0
    sparse: bool | None = None
    """Update only the rows of a looked-up table that the batch touched. Default: where that changes no result."""

    @model_validator(mode="after")
    def _sparse_cannot_decay(self) -> Self:
        if self.sparse and self.weight_decay:
            raise ValueError("sparse updates leave most rows alone, so they cannot apply weight_decay; set it to 0")
        return self

    def ignores_zero_gradients(self) -> bool:
        """Whether a gradient of 0 changes neither its weight nor the state, weight decay aside.

        Sparse updates then change no result, so tables get them by default.
        """
        return False


class Sgd(_Optimizer):
    """As `torch.optim.SGD`."""

    kind: Literal["sgd"]
    momentum: Fraction = 0.0
    dampening: Fraction = 0.0
    nesterov: bool = False

    @model_validator(mode="after")
    def _options_need_momentum(self) -> Self:
        if (self.nesterov or self.dampening) and not self.momentum:
            raise ValueError(f"{'nesterov' if self.nesterov else 'dampening'} needs a momentum above 0")
        if self.nesterov and self.dampening:
            raise ValueError("nesterov takes no dampening")
        return self

    def ignores_zero_gradients(self) -> bool:
        return not self.momentum


class _Adam(_Optimizer):
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    amsgrad: bool = False


class Adam(_Adam):
    """As `torch.optim.Adam`, and for sparse tables `torch.optim.SparseAdam`."""

    kind: Literal["adam"] = "adam"


class AdamW(_Adam):
    """As `torch.optim.AdamW`."""

    kind: Literal["adamw"]
    weight_decay: NonNegative = 0.01


class RmsProp(_Optimizer):
    """As `torch.optim.RMSprop`."""

    kind: Literal["rmsprop"]
    alpha: Fraction = 0.99
    eps: NonNegative = 1e-8
    momentum: Fraction = 0.0
    centered: bool = False


class Adagrad(_Optimizer):
    """As `torch.optim.Adagrad`."""

    kind: Literal["adagrad"]
    lr_decay: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 0.0
    eps: NonNegative = 1e-10
    update_slots: bool = True
    """False leaves the accumulator as it is."""

    @model_validator(mode="after")
    def _divides_by_more_than_zero(self) -> Self:
        if not (self.initial_accumulator_value or self.eps):
            raise ValueError("with an eps of 0, initial_accumulator_value must be above 0")
        return self

    def ignores_zero_gradients(self) -> bool:
        return True


class Lbfgs(_Optimizer):
    """Solves for the weights with `torch.optim.LBFGS`, on all rows at once. An epoch is up to 25 passes over them."""

    kind: Literal["lbfgs"]
    learning_rate: Literal["auto"] | Positive = "auto"
    """The step that each line search tries first. `auto` is 1, and makes sure that the result is no worse than the
    upload."""
    pull: Literal["auto"] | NonNegative | None = None
    """How strongly the weights are drawn towards the uploaded ones, whatever the data's units. `auto` is chosen on
    rows that are held out. Default: `auto` with a rate of `auto`, and else 0."""

    @model_validator(mode="after")
    def _takes_no_steps(self) -> Self:
        if self.weight_decay or self.sparse:
            raise ValueError("lbfgs takes no weight_decay and no sparse updates; give a penalty instead")
        return self


# The optimizers that take gradient steps. Each has a module in `training/optim/rules/`, named after its kind.
_WithUpdateRule = Sgd | Adam | AdamW | RmsProp | Adagrad
UPDATE_RULE_KINDS: list[str] = [get_args(each.model_fields["kind"].annotation)[0] for each in get_args(_WithUpdateRule)]

Optimizer = Annotated[
    _WithUpdateRule | Lbfgs,
    Field(discriminator="kind"),
    BeforeValidator(lambda given: with_kind(given, "adam")),
]


class Penalty(Section):
    """Keeps the trained weights small."""

    l1: NonNegative = 0.0
    l2: NonNegative = 0.0
    mode: Literal["loss", "decay"] = "loss"
    """`loss` adds `l1 * sum(|w|) + l2 * sum(w²)` to what is minimised. `decay` applies
    `w = w * (1 - 2 * l2) - l1 * sign(w)` after each update, whatever the rate."""


class Group(Section):
    """Trained weights with settings of their own. A section that is left out is the job's."""

    match: Patterns
    """Patterns, as in `train`. A weight belongs to the first group that matches it."""
    optimizer: Optimizer | None = None
    schedule: Schedule | None = None
    penalty: Penalty | None = None

    @model_validator(mode="after")
    def _takes_steps(self) -> Self:
        if isinstance(self.optimizer, Lbfgs):
            raise ValueError("lbfgs solves for all weights together, so it cannot be a group's optimizer")
        return self
