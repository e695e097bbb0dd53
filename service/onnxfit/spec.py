"""The job spec: one definition for the API, the command line and the trainer."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, StrictInt, field_validator, model_validator

Count = Annotated[int, Field(ge=1, le=2**53, strict=True)]
NonNegative = Annotated[float, Field(ge=0, le=1e30)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Columns = str | Annotated[list[str], Field(min_length=1)]
Classes = Annotated[list[StrictInt | str], Field(min_length=2)]
LossKind = Literal["mse", "cross_entropy", "binary_cross_entropy", "output"]
OutputKind = Literal["values", "logits", "probabilities", "log_probabilities"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class Constant(Section):
    """An input that is the same for every batch."""

    value: JsonValue
    """A number, a truth value or a text, which fills the input's shape; or nested lists of them."""


class Loss(Section):
    """One term of what is minimised."""

    kind: LossKind | None = None
    """`output` takes a graph output as the loss itself. Default: chosen from the graph and the target."""
    output: str | None = None
    """The graph output to judge. Default: the only one that fits."""
    target: Columns | None = None
    """The column to compare it with, or several side by side. Default: the job's `target`."""
    classes: Classes | None = None
    """Default: the job's `classes`, for the job's `target`."""
    name: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """Names its curve, `train/loss/<name>`. Default: the output's name."""
    weight: NonNegative = 1.0
    """Its factor in the sum of the losses."""
    class_axis: Annotated[int, Field(ge=-16, le=16)] | None = None
    """For `cross_entropy`: the output's axis that holds the classes. Default: the one that the target lacks."""
    reduction: Literal["mean", "sum"] = "mean"
    """Over all elements of a batch; for `cross_entropy`, over its labels."""
    output_kind: Literal["auto"] | OutputKind = "auto"
    """What the output holds. `auto` recognises a Softmax, LogSoftmax or Sigmoid that ends the graph."""


class _Optimizer(Section):
    learning_rate: Literal["auto"] | NonNegative = "auto"
    weight_decay: NonNegative = 0.0


class Sgd(_Optimizer):
    """As `torch.optim.SGD`."""

    kind: Literal["sgd"]
    momentum: Fraction = 0.0
    nesterov: bool = False

    @model_validator(mode="after")
    def _nesterov_needs_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")
        return self


class Adam(_Optimizer):
    """As `torch.optim.Adam`."""

    kind: Literal["adam"] = "adam"
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: NonNegative = 1e-8


Optimizer = Annotated[Sgd | Adam, Field(discriminator="kind")]


class Schedule(Section):
    """How the learning rate changes."""

    kind: Literal["constant", "inverse_scaling"] = "constant"
    """`inverse_scaling`: epoch e, from 1, uses `learning_rate / e ** power`."""
    power: NonNegative = 0.25

    @model_validator(mode="after")
    def _power_needs_its_kind(self) -> Self:
        if self.kind == "constant" and self.power != 0.25:
            raise ValueError("power needs the kind inverse_scaling")
        return self


class Penalty(Section):
    """Keeps the trained weights small."""

    l1: NonNegative = 0.0
    l2: NonNegative = 0.0
    mode: Literal["loss", "decay"] = "loss"
    """`loss` adds `l1 * sum(|w|) + l2 * sum(w²)` to what is minimised. `decay` applies
    `w = w * (1 - 2 * l2) - l1 * sign(w)` after each update, whatever the rate."""


class Validation(Section):
    """Rows to measure on and not to train on. Give `fraction` or `dataset_id`."""

    fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the rows to hold out, stratified by class."""
    dataset_id: str | None = None
    """Another dataset with the same columns."""
    every_epochs: Count = 1

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.fraction is None) == (self.dataset_id is None):
            raise ValueError("give either fraction or dataset_id")
        return self


# Fields of the interface that take only their default so far. Any other value is refused, never ignored.
_NOT_BUILT: dict[str, Any] = {
    "preprocess": {},
    "sample_weight": None,
    "missing": "error",
    "groups": [],
    "head": None,
    "lora": None,
    "early_stopping": None,
    "require": [],
    "resume_from": None,
    "precision": "fp32",
    "replicas": 1,
}


class JobSpec(Section):
    """What to train, on what, and how. Only `model_id` and `dataset_id` are required."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "model_id": "model_6f1c0e2a9b7d4c35",
                    "dataset_id": "data_0b8e5d7a41c2f963",
                    "optimizer": {"kind": "adam", "learning_rate": 0.003},
                    "epochs": 30,
                    "validation": {"fraction": 0.1},
                }
            ]
        }
    )

    model_id: str
    dataset_id: str
    name: Annotated[str, Field(max_length=200)] | None = None
    """For people to recognise the job by."""
    inputs: dict[str, Columns | Constant] = {}
    """For an input's name or a pattern: a column, a list of columns or a constant. Default: columns named like the
    inputs; a single input takes all other columns."""
    ignore: list[str] = []
    """Columns that are no input, such as an id."""
    classes: Classes | None = None
    """The labels, in the order of the model's output. Default: the model's own list."""
    target: Columns | None = None
    """The column or columns to predict. Default: the one called target, label, y or class."""
    losses: Annotated[list[Loss], Field(min_length=1)] = [Loss()]
    """Their weighted sum is minimised."""
    optimizer: Optimizer = Adam()
    schedule: Schedule | None = None
    penalty: Penalty = Penalty()
    train: Annotated[list[str], Field(min_length=1)] = ["*"]
    """Shell-style patterns over the weights' names and aliases. One that matches nothing is an error."""
    freeze: list[str] = []
    """Patterns for weights to leave as they are, even if `train` matches them."""
    batch_norm: Literal["update", "fixed"] = "update"
    """`update`: a BatchNorm layer's statistics follow the data while its weights train. `fixed`: none change."""
    init: Literal["keep", "glorot", "normal"] = "keep"
    """To train from scratch: `glorot` (with zero biases) or `normal` (all from N(0, 1))."""
    epochs: Count = 10
    max_steps: Count | None = None
    """Stop after this many updates, even within an epoch."""
    batch_size: Count = 32
    shuffle: bool = True
    seed: Annotated[int, Field(ge=0, lt=2**63, strict=True)] = 0
    """Fixes every random draw."""
    validation: Validation | None = None
    metrics: list[Literal["accuracy"]] | None = None
    """Default: all that fit the loss."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d{1,3})?)$")] = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes CUDA where there is one."""
    compile: Literal["auto", "on", "off"] = "auto"
    """`on` waits for the compiled step, `off` never uses it, `auto` starts at once and switches when it is ready."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_not_built(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, default in _NOT_BUILT.items():
            if given.get(name, default) != default:
                raise ValueError(f"{name} is not supported yet; leave it out")
        return {name: value for name, value in given.items() if name not in _NOT_BUILT}

    @field_validator("optimizer", mode="before")
    @classmethod
    def _adam_by_default(cls, given: Any) -> Any:
        return {"kind": "adam", **given} if isinstance(given, dict) else given

    def references(self) -> list[str]:
        """The ids of all that the job reads. None of it may be deleted while the job is unfinished."""
        ids = [self.model_id, self.dataset_id, self.validation.dataset_id if self.validation else None]
        return list(dict.fromkeys(each for each in ids if each is not None))
