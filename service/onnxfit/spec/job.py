"""The spec as a whole."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, model_validator

from onnxfit.spec.base import Classes, Columns, Count, Positive, Section, with_kind
from onnxfit.spec.fine_tuning import Head, Lora
from onnxfit.spec.images import Image
from onnxfit.spec.losses import Loss
from onnxfit.spec.optimizers import Adam, Group, Optimizer, Penalty
from onnxfit.spec.quality import EarlyStopping, Metric, Requirement, Validation
from onnxfit.spec.schedules import Schedule
from onnxfit.spec.text import Text

Preprocess = Annotated[Text | Image, Field(discriminator="kind")]


class Constant(Section):
    """An input that is the same for every batch."""

    value: JsonValue
    """A number, a truth value or a text, which fills the input's shape; or nested lists of them."""


# Fields of the interface that take only their default so far. Any other value is refused, never ignored.
_NOT_BUILT: dict[str, Any] = {"replicas": 1}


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
    preprocess: dict[str, Preprocess] = {}
    """By column: how its text or images become the model's inputs. Default: as the model was last trained."""
    missing: Literal["error", "drop"] = "error"
    """Whether rows that lack a value in a column in use are refused or left out."""
    classes: Classes | None = None
    """The labels, in the order of the model's output. Default: the model's own list."""
    target: Columns | None = None
    """The column or columns to predict. Default: the one called target, label, y or class."""
    sample_weight: str | None = None
    """A column. Each loss is then `sum(weight * row's loss) / sum(weight)`."""
    losses: Annotated[list[Loss], Field(min_length=1)] = [Loss()]
    """Their weighted sum is minimised."""
    optimizer: Optimizer = Adam()
    schedule: Schedule | None = None
    """Default: `cosine` with a short warm-up if the rate is `auto`, else `constant`."""
    penalty: Penalty = Penalty()
    groups: list[Group] = []
    clip_norm: Positive | None = None
    """Scale the gradients down to this norm, taken over all of them together."""
    clip_value: Positive | None = None
    """Clamp each number of the gradients to this size, before `clip_norm`."""
    accumulation: Count = 1
    """How many batches make one update. The result is that of a batch so many times as large, in less memory."""
    train: list[str] | None = None
    """Shell-style patterns over the weights' names and aliases. One that matches nothing is an error. Default: all,
    or with `lora`, none."""
    freeze: list[str] = []
    """Patterns for weights to leave as they are, even if `train` matches them."""
    batch_norm: Literal["update", "fixed"] = "update"
    """`update`: a BatchNorm layer's statistics follow the data while its weights train. `fixed`: none change."""
    init: Literal["keep", "glorot", "normal"] = "keep"
    """To train from scratch: `glorot` (with zero biases) or `normal` (all from N(0, 1))."""
    head: Head | None = None
    lora: Lora | None = None
    epochs: Count = 10
    max_steps: Count | None = None
    """Stop after this many updates, even within an epoch."""
    batch_size: Count = 32
    shuffle: bool = True
    seed: Annotated[int, Field(ge=0, lt=2**63, strict=True)] = 0
    """Fixes every random draw."""
    validation: Validation | None = None
    metrics: list[Metric] | None = None
    """`accuracy`, `top_<k>_accuracy`, `f1`, `auc`, `mae`, `rmse`, `r2` or `perplexity`. Default: all that fit."""
    early_stopping: EarlyStopping | None = None
    require: list[Requirement] = []
    resume_from: str | None = None
    """A job to go on from, with its weights and its optimizer's state. `epochs` is the total, and this spec's rate
    holds."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d{1,3})?)$")] = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes CUDA where there is one."""
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32"
    """The type that matrix products and convolutions compute in. Weights and updates keep their full precision.
    `tf32` is `fp32` on a device that lacks it."""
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

    @model_validator(mode="before")
    @classmethod
    def _kinds_that_are_left_out(cls, given: Any) -> Any:
        """A group's optimizer is of the job's kind, and a schedule for a rate of `auto` is cosine."""
        if not isinstance(given, dict) or not isinstance(optimizer := given.get("optimizer", {}), dict):
            return given

        def completed(part: Any) -> Any:
            if not isinstance(part, dict):
                return part
            own = with_kind(part.get("optimizer") or optimizer, optimizer.get("kind", "adam"))
            is_auto = isinstance(own, dict) and own.get("learning_rate", "auto") == "auto"
            filled = {
                "optimizer": own,
                "schedule": with_kind(part.get("schedule"), "cosine" if is_auto else "constant"),
            }
            return part | {name: section for name, section in filled.items() if part.get(name)}

        groups = given.get("groups")
        return completed(given) | ({"groups": list(map(completed, groups))} if isinstance(groups, list) else {})

    @model_validator(mode="after")
    def _sections_go_together(self) -> Self:
        if self.early_stopping and not self.validation:
            raise ValueError("early_stopping needs validation, to have something to watch")
        if self.lora and self.init != "keep":
            raise ValueError("lora adapts the weights that the model has, so init must be keep")
        if self.head and any(each.min_gain is not None for each in self.require):
            raise ValueError("a new head has no score before training to gain on, so require takes at_least or at_most")
        if not any(loss.weight for loss in self.losses):
            raise ValueError("every loss has a weight of 0, so nothing would be learned")
        if self.train is None:
            self.train = [] if self.lora else ["*"]
        return self

    def references(self) -> list[str]:
        """The ids of all that the job reads. None of it may be deleted while the job is unfinished."""
        ids = [self.model_id, self.dataset_id, self.validation.dataset_id if self.validation else None]
        ids += [self.resume_from, *(loss.model_id for loss in self.losses)]
        return list(dict.fromkeys(each for each in ids if each is not None))
