"""Which of a dataset's columns a spec means as inputs, and which as targets."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np

from onnxfit.data.binding import Source, choose_sources, column_like, columns_of, find_column
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.dates import date_columns
from onnxfit.data.lazy import is_annotation
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import INPUTS_KEY, inputs_of, outputs_of, recorded
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.spec import Columns, JobSpec, Loss
from onnxfit.transformer_names import is_decoder

TARGET_NAMES = ("target", "label", "class", "y", "labels", "targets")  # beside a class, `y` is a coordinate
_BOXES = re.compile(r"box|det", re.IGNORECASE)
NO_TARGET = f"No column is called {listed(TARGET_NAMES[:4])}. Say which to predict with `target`."


@dataclass(frozen=True)
class ColumnRoles:
    """What each of a dataset's columns is for in one job. Names are spelt as in the dataset."""

    target: Columns | None  # the job's
    loss_targets: list[Columns | None]  # for each loss
    sample_weight: str | None
    reserved: frozenset[str]  # the targets, and the columns that weight or split the rows
    ignored: frozenset[str]
    dates: frozenset[str]
    given_inputs: Mapping[str, Source]  # the spec's `inputs`, and those that a column kind has bound
    model: OnnxFile
    may_lack_a_target: bool  # whether a loss needs one, and nothing names it

    @classmethod
    def of(cls, spec: JobSpec, model: OnnxFile, dataset: ColumnDataset, to_be_made: Iterable[str] = ()) -> Self:
        """Resolve a spec's names. It may name columns that are yet `to_be_made`, as a language model's target is."""
        dates = frozenset(date_columns(dataset))
        placeholders = {name: np.empty(0) for name in to_be_made if not column_like(dataset, name)}
        dataset = ColumnDataset(dataset.columns | placeholders)

        ignored = frozenset(find_column(dataset, name, "ignore") for name in spec.ignore) | dataset.part_columns
        target = _find_columns(dataset, spec.target, "target") or _usual_target(dataset, ignored, spec, model)
        loss_targets = [_own_target(loss, spec, dataset) or target for loss in spec.losses]
        reserved = {column for columns in (target, *loss_targets) for column in columns_of(columns)}
        sample_weight = None
        if spec.sample_weight is not None:
            sample_weight = find_column(dataset, spec.sample_weight, "sample_weight")
            reserved.add(sample_weight)
        for field in ("group_by", "order_by"):
            if spec.split and (name := getattr(spec.split, field)) is not None:
                reserved.add(find_column(dataset, name, f"validation.{field}"))

        lacks_target = any(
            not own and loss.target_type not in ("none", "tokens")
            for loss, own in zip(spec.losses, loss_targets, strict=True)
        )
        may_lack = lacks_target and not spec.inputs and not is_decoder(model.program.graph.inputs)
        return cls(
            target, loss_targets, sample_weight, frozenset(reserved), ignored, dates, spec.inputs, model, may_lack
        )

    def sources(self, dataset: ColumnDataset, needed: list[str] | None = None) -> dict[str, Source]:
        """What feeds each of the `needed` inputs, by default all. The columns that are left over feed the last one."""
        inputs, earlier = inputs_of(self.model), recorded(self.model, INPUTS_KEY)
        if needed is None:
            needed = self.model.program.graph.inputs
        no_features = self.reserved | self.dates
        dataset = _without_annotations(dataset, unless_in=[*self.given_inputs.values(), *earlier.values()])
        return choose_sources(inputs, needed, self.given_inputs, earlier, dataset, no_features, self.ignored)

    @contextmanager
    def suspecting_the_target(self) -> Iterator[None]:
        """Add a hint to a refusal inside the block, if no target was found.

        A target that nothing names is taken for one more feature, so the refusal itself speaks of the features.
        """
        try:
            yield
        except InvalidSpec as refusal:
            if not self.may_lack_a_target:
                raise
            raise InvalidSpec(f"{NO_TARGET} {refusal.detail}", refusal.code) from None


def _without_annotations(dataset: ColumnDataset, unless_in: list[Source]) -> ColumnDataset:
    """Hide boxes and masks, which feed an input only on request, even if the input has their name."""
    annotations = {name for name, column in dataset.columns.items() if is_annotation(column)}
    if not annotations:
        return dataset
    asked = {column_like(dataset, str(name)) for source in unless_in for name in columns_of(source)}
    hidden = annotations - asked
    return ColumnDataset({name: column for name, column in dataset.columns.items() if name not in hidden})


def _usual_target(dataset: ColumnDataset, ignored: frozenset[str], spec: JobSpec, model: OnnxFile) -> str | None:
    """The column that is the target unless the spec names one."""
    for name in TARGET_NAMES:
        if (column := column_like(dataset, name)) and column not in ignored:
            return column
    usable = {name: column for name, column in dataset.columns.items() if name not in ignored}
    has_boxes, has_masks = (name in usable and is_annotation(usable[name]) for name in ("boxes", "mask"))
    if has_boxes and not (has_masks and _is_for_masks(spec, model)):
        return "boxes"
    if has_masks:
        return "mask"
    # An array called `mask` is often an input, or marks a text's padding.
    is_a_picture = "mask" in usable and usable["mask"].ndim > 2
    if is_a_picture and len(usable) > 1 and len(model.program.graph.inputs) == 1 and not spec.inputs:
        return "mask"
    return None


def _is_for_masks(spec: JobSpec, model: OnnxFile) -> bool:
    """Whether a job on images that have both boxes and masks is to learn the masks."""
    if kinds := {loss.kind for loss in spec.losses if loss.kind}:
        return "detection" not in kinds
    sides = [size for info in inputs_of(model) for size in (info.shape or [])[1:] if isinstance(size, int) and size > 4]
    return all(_could_be_a_map(output, sides) for output in outputs_of(model))


def _could_be_a_map(output: TensorInfo, sides: list[int]) -> bool:
    """Whether an output's declared shape is a picture's, and not a list's. `sides` are the input's, if it has any."""
    if output.shape is None or _BOXES.search(output.name):
        return False
    if len(output.shape) != 3:
        return len(output.shape) == 4
    # It may hold a label for each pixel, or scores with all pixels along one axis.
    fixed = [size for size in output.shape[1:] if isinstance(size, int)]
    return fixed == sides or (bool(sides) and math.prod(sides) in fixed)


def _own_target(loss: Loss, spec: JobSpec, dataset: ColumnDataset) -> Columns | None:
    """The target that a loss names, or among several losses, the column that is named like its output."""
    own = _find_columns(dataset, loss.target, "losses.target")
    if own is None and len(spec.losses) > 1 and loss.output is not None and not spec.target:
        return column_like(dataset, loss.output)
    return own


def _find_columns(dataset: ColumnDataset, columns: Columns | None, field: str) -> Columns | None:
    """Spell these columns as the dataset does. A single one is given as its name, and not as a list."""
    names = [find_column(dataset, name, field) for name in columns_of(columns)]
    if len(names) == 1:
        return names[0]
    return names or None
