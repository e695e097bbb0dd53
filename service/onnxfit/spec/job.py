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
    """Which model to train, on which data, and how. Only `model_id` and `dataset_id` are required."""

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
    """A name for people to recognise the job by."""
    optimizer: Optimizer = Adam()
    """How weights are updated. Default: a learning rate of `auto`, with `lbfgs` for linear models and trees, and
    otherwise `adam`."""
    schedule: Schedule | None = None
    """How the learning rate changes. Default: `cosine` with a short warm-up if the rate is `auto`, else `constant`."""
    penalty: Penalty = Penalty()
    """An L1 or L2 penalty that keeps the trained weights small. Default: none."""
    groups: list[Group] = []
    """Groups of weights with an optimizer, a schedule or a penalty of their own."""
    clip_norm: Positive | None = None
    """The largest norm of all gradients together. Larger gradients are scaled down to it. Default: 0.1 for a detector
    that Adam or AdamW trains at a rate of `auto`, 1 for a pretrained language model, and otherwise none."""
    clip_value: Positive | None = None
    """The largest absolute value of a gradient's elements. They are clamped to it before `clip_norm`."""
    accumulation: Count = 1
    """How many batches make one update. The result is that of a batch that many times as large, in less memory.
    Where a large decoder's `batch_size` is left out too, the default makes an update of 8 rows."""
    train: list[str] | None = None
    """The weights to train, as shell-style patterns over their names and aliases. A pattern that matches nothing is an
    error. Default: all, or with `lora`, none."""
    freeze: list[str] = []
    """Patterns for weights to leave as they are, even if `train` matches them."""
    batch_norm: Literal["auto", "update", "fixed"] = "auto"
    """Whether BatchNorm statistics change. With `update`, a layer's statistics follow the data while its weights train.
    With `fixed`, none change. `auto` is chosen along with a learning rate of `auto`, and otherwise means `update`;
    where absent classes are kept, it means `fixed`."""
    absent_classes: Literal["keep", "forget"] = "keep"
    """What happens to classes that no training row has: `keep` them as the model knew them, or let the plain loss
    `forget` them."""
    keep_zeros: Literal["auto"] | bool | list[str] = "auto"
    """Whether the zeros in weight matrices stay zero, or patterns for the matrices whose zeros do. `auto` keeps those
    of a pruned matrix or a sparse linear model."""
    preserve: Preserve | None = None
    """Ways to limit forgetting: a pull towards the starting weights or outputs, and old rows to replay."""
    init: Literal["keep", "glorot", "normal"] = "keep"
    """The starting weights. `keep` takes the model's own. To train from scratch, give `glorot` (with zero biases) or
    `normal` (all from N(0, 1))."""
    head: Head | None = None
    """A new last layer, for the target's classes."""
    lora: Lora | None = None
    """Train low-rank updates in place of whole matrices."""
    epochs: Count | None = None
    """The number of passes over the training rows. Default: chosen along with a learning rate of `auto`, and otherwise
    10. `lbfgs` stops once it has converged, and at 40 by default."""
    max_steps: Count | None = None
    """Stop after this many updates, even within an epoch."""
    shuffle: bool = True
    """Whether each epoch visits the rows in a new order."""
    oversample: bool | None = None
    """With boxes or masks: whether the images that show an object are repeated in place of empty ones, until they make
    up a third of an epoch. Default: true with a learning rate of `auto`."""
    seed: Annotated[int, Field(ge=0, lt=2**63, strict=True)] = 0
    """The seed of every random draw."""
    validation: Validation | Literal["auto"] | None = "auto"
    """The rows to measure on. `auto` takes the dataset's own validation part, if it has one. Otherwise it holds rows
    out or uses folds if the learning rate is `auto`, or the dataset has a test part, and does not validate if a rate
    is given. With null, the result is measured on training rows."""
    keep_best: bool | None = None
    """Whether to return the best epoch's weights. The uploaded weights are returned instead, unless those of the best
    epoch beat them by more than chance. Default: true with a learning rate of `auto`."""
    back_off: bool | None = None
    """Whether a job that diverges or collapses goes back to earlier weights and continues at a lower learning rate,
    instead of failing. Default: true with a rate of `auto`."""
    early_stopping: EarlyStopping | None = None
    """Stop when validation stops improving."""
    require: list[Requirement] = []
    """What the result must achieve, or the job fails."""
    mismatch: Literal["error", "train"] = "error"
    """What to do with data that does not belong to the model: refuse it with `data_mismatch` (`error`), or `train` on
    it anyway."""
    resume_from: str | None = None
    """The id of a job to resume, with its weights and its optimizer's state. `epochs` is the total of both jobs, and
    this spec's learning rate applies."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d{1,3})?)$")] = "auto"
    """The device to train on: `cpu`, `cuda` or `cuda:N`. `auto` takes CUDA where it is available."""
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32"
    """The type that matrix products and convolutions compute in. Weights and updates keep their full precision.
    `tf32` is `fp32` on a device that lacks it."""
    compile: Literal["auto", "on", "off"] = "auto"
    """Whether the training step is [compiled](performance.md#the-compiled-step). On the CPU, `auto` compiles a small
    step and leaves a large one eager. On a GPU it starts eagerly, and switches if that pays."""
    replicas: Annotated[int, Field(ge=1, le=512, strict=True)] = 1
    """The number of data-parallel processes that share each batch, with a GPU each where there are enough. They take
    the same steps as a single process, except for random draws such as dropout's."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in_kinds(cls, given: Any) -> Any:
        """Fill in each missing `kind`: a group's optimizer takes the job's, and a rate of `auto` a cosine schedule.

        An optimizer that says nothing counts as left out, so that the model decides its kind.
        """
        if not isinstance(given, dict):
            return given
        optimizer = given.get("optimizer", {})
        if not isinstance(optimizer, dict):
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

        spec = completed(given)
        if isinstance(given.get("groups"), list):
            spec["groups"] = [completed(group) for group in given["groups"]]
        return spec

    @model_validator(mode="after")
    def _sections_go_together(self) -> Self:
        trains_on_all_rows = not self.validation or (self.split and (self.split.folds or self.split.refit))
        if self.early_stopping and trains_on_all_rows:
            raise ValueError("early_stopping needs validation with a fraction or a dataset, to have something to watch")
        if self.preserve and self.init != "keep":
            raise ValueError("preserve keeps what the model knew, so init must be keep")
        if self.lora and self.init != "keep":
            raise ValueError("lora adapts the weights that the model has, so init must be keep")
        if self.head and any(requirement.min_gain is not None for requirement in self.require):
            raise ValueError("a new head has no score before training to gain on, so require takes at_least or at_most")
        if self.replicas > 1 and ":" in self.device:
            raise ValueError(f"each of the replicas needs a GPU of its own, so device must be cuda, not {self.device}")
        if self.train is None:
            self.train = [] if self.lora else ["*"]
        return self

    @property
    def split(self) -> Validation | None:
        """The `validation` section, or None if that field is `auto` or null."""
        return self.validation if isinstance(self.validation, Validation) else None

    def references(self) -> list[str]:
        datasets = [section.dataset_id for section in (self.split, self.preserve) if section]
        ids = [*super().references(), *datasets, self.resume_from]
        return list(dict.fromkeys(id for id in ids if id is not None))
