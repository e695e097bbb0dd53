"""One term of what a job minimises: a loss, with the output and the target that it compares."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from onnxfit.data import boxes
from onnxfit.data.feeds import RowFeed
from onnxfit.data.lazy import Array
from onnxfit.graph.outputs.readings import Reading
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import Loss, OutputKind
from onnxfit.targets.detectors.detector import Detector
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.loss_graphs import LossGraph
from onnxfit.targets.masks import PixelLayout

_ENTITY_TAG = re.compile(r"[BI](-|$)")


class Queries(NamedTuple):
    """The queries of a reranker, whose rows are ranked among those with the same one."""

    column: str
    numbers: Array  # for each row of the dataset
    are_shared: bool  # whether most rows have a rival, so that this is a job of ranking


@dataclass(frozen=True)
class LossTerm:
    """One loss of a job, fully resolved: what it reads of the model, what it reads of the data, and how they line up.

    A `Loss` in the spec may leave almost everything open. Planning fills that in, and the trainer computes the loss and
    its metrics from the term alone. For an output `probs` that is a softmax over 3 classes, and a column of their
    names:

        spec.kind   "cross_entropy"
        reading     Reading("probs", "log_probabilities")
        holds       "log_probabilities"
        row_shape   (3,)
        class_axis  0
        target      a `LabelFeed`, which turns each name into its position

    A job minimises the weighted sum of its terms.
    """

    spec: Loss  # with every choice filled in
    reading: Reading
    row_shape: tuple[int, ...] | None  # how the loss views each row of it
    needs_single_rows: bool  # the output is only right when the model is given one row at a time
    holds: OutputKind = "values"  # what the reading gives
    target: RowFeed | None = None
    class_axis: int | None = None  # within `row_shape`
    frame_axis: int | None = None  # within `row_shape`, for `ctc`. The other axis has the classes.
    soft_labels: bool = False  # the target has a probability for each class
    uses_sigmoids: bool = False  # each class has a probability of its own, and not a share of a softmax
    is_regression: bool = False  # the output is meant to equal the target
    on_frames: bool = False  # the target has entries for each step of time, and these are no classes
    skips_nan: bool = False  # the target has NaN for its padding, which counts in no loss or metric
    couples_rows: bool = False  # a row's loss depends on the other rows of its batch
    # Further passes of the model, on other columns. Each has feeds that take the place of some inputs' own.
    views: tuple[Mapping[str, RowFeed], ...] = ()
    # For a column of masks: how the reading holds its scores. The loss views them as logits of `row_shape`, which is
    # then [classes, height, width] at the size of the masks.
    pixels: PixelLayout | None = None
    graph: LossGraph | None = None  # of an `onnx` loss
    detector: Detector | None = None  # of a `detection` loss
    queries: Queries | None = field(default=None, compare=False)  # for one score on a pair of texts
    warnings: tuple[Notice, ...] = ()

    @property
    def name(self) -> str:
        assert self.spec.name is not None
        return self.spec.name

    @property
    def class_count(self) -> int | None:
        if self.class_axis is None or self.row_shape is None:
            return None
        return self.row_shape[self.class_axis]

    @property
    def classifies(self) -> bool:
        return self.class_axis is not None or self.uses_sigmoids

    @property
    def is_one_against_the_rest(self) -> bool:
        """Whether labels train a sigmoid for each class."""
        return self.class_axis is not None and self.uses_sigmoids

    @property
    def labels_rows(self) -> bool:
        """Whether each row has a single label, and not one for each pixel, token or question."""
        class_axes = 0 if self.class_axis is None else 1
        return self.classifies and len(self.row_shape or ()) == class_axes

    @property
    def segments(self) -> bool:
        """Whether each row has a label for each pixel of a picture, or for each voxel of a volume."""
        class_axes = 0 if self.class_axis is None else 1
        return self.classifies and len(self.row_shape or ()) - class_axes >= 2

    @property
    def position_axis(self) -> int | None:
        """The axis within `row_shape` of a sequence that has a label for each position, any of which may be ignored."""
        if self.class_axis is None or self.soft_labels or self.reading.layout or len(self.row_shape or ()) != 2:
            return None
        return 1 - self.class_axis

    @property
    def tags_entities(self) -> bool:
        """Whether each token has a label, and the classes are tags such as `B-PER`."""
        names = map(str, self.spec.classes or ())
        return self.position_axis is not None and any(_ENTITY_TAG.match(name) for name in names)

    @property
    def is_one_number(self) -> bool:
        """Whether a graph has already reduced the loss over the batch, by a sum, a mean or anything else."""
        return self.row_shape is None or (self.graph is not None and not self.graph.is_per_row)

    @property
    def is_per_row(self) -> bool:
        """Whether each row has a loss of its own, whichever rows share its batch."""
        return not self.is_one_number and not self.couples_rows

    @property
    def is_multi_label(self) -> bool:
        """Whether a classifier answers several yes-or-no questions for each row."""
        return self.class_axis is None and len(self.row_shape or ()) == 1 and not self.on_frames

    @property
    def classes_to_keep(self) -> int:
        """How many classes could be absent from the data. Several yes-or-no outputs count as a class each."""
        if self.detector:
            return len(self.spec.classes or ())
        if self.is_multi_label and self.row_shape:
            return self.row_shape[0]
        return self.class_count or 2

    def has_nothing_to_learn(self, absent: tuple[int, ...]) -> bool:
        """Whether, without the `absent` classes, no two are left that the rows could tell apart."""
        fewest = 1 if self.is_multi_label or self.detector else 2
        return bool(absent) and self.classes_to_keep - len(absent) < fewest

    def labels(self, target: Array) -> Array:
        """Return the class that each entry of a classifier's target stands for."""
        if self.skips_nan:
            return np.where(np.isnan(target), IGNORED, target >= 0.5)
        if self.class_axis is None:
            return (target >= 0.5).astype(np.int64)
        return target.argmax(self.class_axis + 1) if self.soft_labels else target

    def counts(self, target: Array) -> Array | bool:
        """Return, for each row, whether it has a label that is neither ignored nor of weight 0.

        True stands for all rows.
        """
        if self.class_axis is None or self.soft_labels:
            return True
        kept = target != IGNORED
        if isinstance(self.spec.class_weights, list):
            kept &= np.array(self.spec.class_weights)[target.clip(0)] > 0
        return np.asarray(kept.reshape(len(kept), -1).any(axis=1))

    def shows_an_object(self, target: Array) -> bool:
        """Whether one image's target has a box, or is a mask of more than one class."""
        if self.detector:
            return bool((target[..., boxes.LABEL] != boxes.NO_OBJECT).any())
        labels = target[target != IGNORED]
        return self.segments and bool((labels != labels[:1]).any())

    def with_views_of(self, inputs: Collection[str]) -> "LossTerm":
        """Return a copy whose views feed only these inputs."""
        views = tuple({name: feed for name, feed in view.items() if name in inputs} for view in self.views)
        return replace(self, views=views)

    def choosing(self, warning: Notice | None = None, **fields: Any) -> "LossTerm":
        """Return a copy with these fields of its spec filled in, and with the warning added if there is one."""
        warnings = (*self.warnings, warning) if warning else self.warnings
        return replace(self, spec=self.spec.model_copy(update=fields), warnings=warnings)
