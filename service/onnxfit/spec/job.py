"""The spec of a job as a whole."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from onnxfit.spec.base import Count, Positive, with_kind
from onnxfit.spec.evaluation import EvaluationSpec
from onnxfit.spec.fine_tuning import Head, Lora, Preserve
from onnxfit.spec.optimizers import Adam, Group, Optimizer, Penalty
from onnxfit.spec.quality import EarlyStopping, Requirement, Validation
from onnxfit.spec.schedules import Schedule


class JobSpec(EvaluationSpec):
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

    name: Annotated[str, Field(max_length=200)] | None = None
    """For people to recognise the job by."""
    optimizer: Optimizer = Adam()
    """How weights are updated. Default: a rate of `auto`, with `lbfgs` for linear models and trees, and else `adam`."""
    schedule: Schedule | None = None
    """How the rate changes. Default: `cosine` with a short warm-up if the rate is `auto`, else `constant`."""
    penalty: Penalty = Penalty()
    """Keeps the trained weights small. Default: none."""
    groups: list[Group] = []
    """Weights with an optimizer, a schedule or a penalty of their own."""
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
    batch_norm: Literal["auto", "update", "fixed"] = "auto"
    """`update`: a BatchNorm layer's statistics follow the data while its weights train. `fixed`: none change. `auto`
    is chosen along with a rate of `auto`, and is else `update`; where absent classes are kept, it is `fixed`."""
    absent_classes: Literal["keep", "forget"] = "keep"
    """Whether classes that no training row has are kept as the model knew them, or unlearned by the plain loss."""
    keep_zeros: Literal["auto"] | bool | list[str] = "auto"
    """Whether the zeros of matrices stay zeros, or patterns for those whose zeros do. `auto`: those of a pruned matrix
    or a sparse linear model."""
    preserve: Preserve | None = None
    """A pull towards the starting weights or outputs, and old rows to stay good on."""
    init: Literal["keep", "glorot", "normal"] = "keep"
    """To train from scratch: `glorot` (with zero biases) or `normal` (all from N(0, 1))."""
    head: Head | None = None
    """A new last layer, for the target's classes."""
    lora: Lora | None = None
    """Train low-rank updates in place of whole matrices."""
    epochs: Count | None = None
    """Passes over the training rows. Default: chosen along with a rate of `auto`, and else 10. `lbfgs` stops once it
    has converged, and at 40 by default."""
    max_steps: Count | None = None
    """Stop after this many updates, even within an epoch."""
    shuffle: bool = True
    """Whether each epoch visits the rows in a new order."""
    seed: Annotated[int, Field(ge=0, lt=2**63, strict=True)] = 0
    """Fixes every random draw."""
    validation: Validation | Literal["auto"] | None = "auto"
    """Rows to measure on. `auto`: with a rate of `auto`, rows held out or folds; with a given rate, none. With null,
    the result is measured on training rows."""
    keep_best: bool | None = None
    """Return the best epoch's weights, and the uploaded ones unless those beat them by more than chance. Default:
    with a rate of `auto`."""
    back_off: bool | None = None
    """If training diverges or collapses, go back to earlier weights and go on at a lower rate, instead of failing.
    Default: with a rate of `auto`."""
    early_stopping: EarlyStopping | None = None
    """Stop when validation stops improving."""
    require: list[Requirement] = []
    """What the result must achieve, or the job fails."""
    mismatch: Literal["error", "train"] = "error"
    """Whether data that does not belong to the model is refused with `data_mismatch`, or trained on all the same."""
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
    replicas: Annotated[int, Field(ge=1, le=512, strict=True)] = 1
    """Processes that share each batch, with a GPU each where there are enough. They take the steps that one would,
    but for random draws such as dropout's."""

    @model_validator(mode="before")
    @classmethod
    def _kinds_that_are_left_out(cls, given: Any) -> Any:
        """A group's optimizer is of the job's kind, and a schedule for a rate of `auto` is cosine.

        An optimizer that says nothing counts as left out, so that the model decides its kind.
        """
        if not isinstance(given, dict) or not isinstance(optimizer := given.get("optimizer", {}), dict):
            return given
        if optimizer in ({}, {"learning_rate": "auto"}):
            given = {field: value for field, value in given.items() if field != "optimizer"}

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
        if self.early_stopping and (not self.validation or (self.split and (self.split.folds or self.split.refit))):
            raise ValueError("early_stopping needs validation with a fraction or a dataset, to have something to watch")
        if self.preserve and self.init != "keep":
            raise ValueError("preserve keeps what the model knew, so init must be keep")
        if self.lora and self.init != "keep":
            raise ValueError("lora adapts the weights that the model has, so init must be keep")
        if self.head and any(each.min_gain is not None for each in self.require):
            raise ValueError("a new head has no score before training to gain on, so require takes at_least or at_most")
        if self.replicas > 1 and ":" in self.device:
            raise ValueError(f"each of the replicas needs a GPU of its own, so device must be cuda, not {self.device}")
        if self.train is None:
            self.train = [] if self.lora else ["*"]
        return self

    @property
    def split(self) -> Validation | None:
        """`validation`, if it is a section."""
        return self.validation if isinstance(self.validation, Validation) else None

    def references(self) -> list[str]:
        datasets = [section.dataset_id for section in (self.split, self.preserve) if section]
        ids = [*super().references(), *datasets, self.resume_from]
        return list(dict.fromkeys(each for each in ids if each is not None))
