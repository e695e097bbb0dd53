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
from onnxfit.data.lazy import FileColumn, is_annotation
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import INPUTS_KEY, inputs_of, outputs_of, recorded
from onnxfit.planning.state_pairs import zeros_for_the_state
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
        ignored |= _of_other_tasks(dataset, reserved, spec, model)

        lacks_target = any(
            not own and loss.target_type not in ("none", "tokens", "texts")
            for loss, own in zip(spec.losses, loss_targets, strict=True)
        )
        may_lack = lacks_target and not spec.inputs and not is_decoder(model.program.graph.inputs)
        given = zeros_for_the_state(spec, model, dataset) | spec.inputs
        return cls(target, loss_targets, sample_weight, frozenset(reserved), ignored, dates, given, model, may_lack)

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


def _annotations(dataset: ColumnDataset) -> dict[str, FileColumn]:
    files = {name: column for name, column in dataset.columns.items() if isinstance(column, FileColumn)}
    return {name: column for name, column in files.items() if is_annotation(column)}


def _of_other_tasks(dataset: ColumnDataset, reserved: set[str], spec: JobSpec, model: OnnxFile) -> set[str]:
    """The columns that a job leaves out unless it names them.

    A job on boxes or masks needs only their images, and any other job needs no boxes or masks.
    """
    annotations = _annotations(dataset)
    sources = [*spec.inputs.values(), *recorded(model, INPUTS_KEY).values(), *spec.preprocess]
    named = [str(name) for source in sources for name in columns_of(source)]
    if learnt := [annotations[name] for name in sorted(reserved & annotations.keys())]:
        named += [learnt[0].facts.get("images", "image"), *model.program.graph.inputs]
        others = dataset.columns.keys() - annotations.keys()
    else:
        others = set(annotations)
    return others - reserved - {column_like(dataset, name) for name in named}


def _usual_target(dataset: ColumnDataset, ignored: frozenset[str], spec: JobSpec, model: OnnxFile) -> str | None:
    """The column that is the target unless the spec names one."""
    usable = {name: column for name, column in dataset.columns.items() if name not in ignored}
    by_kind = {column.kind: name for name, column in _annotations(dataset).items() if name in usable}
    has_others = len(usable) > len(by_kind) + 1
    if by_kind and not (has_others and _is_for_classes(spec, model, "mask" in by_kind)):
        takes_masks = "mask" in by_kind and ("boxes" not in by_kind or _is_for_masks(spec, model))
        return by_kind["mask" if takes_masks else "boxes"]
    for name in TARGET_NAMES:
        if (column := column_like(dataset, name)) and column not in ignored:
            return column
    # An array called `mask` is often an input, or marks a text's padding.
    is_a_picture = "mask" in usable and usable["mask"].ndim > 2
    if is_a_picture and len(usable) > 1 and len(model.program.graph.inputs) == 1 and not spec.inputs:
        return "mask"
    return None


def _is_for_classes(spec: JobSpec, model: OnnxFile, has_masks: bool) -> bool:
    """Whether a job on annotated images is to learn something of each whole image, as a classifier does."""
    kinds = {loss.kind for loss in spec.losses if loss.kind}
    if kinds & {"detection", "dice"}:
        return False
    if kinds and not has_masks:
        return True
    # A detector's lists are flat too, once it has chosen its boxes.
    outputs = outputs_of(model)
    has_corners = len(outputs) > 1 and any((output.shape or [])[-1:] == [4] for output in outputs)
    has_nms = any(node.op_type == "NonMaxSuppression" for node in model.program.graph.nodes)
    if has_corners or has_nms or any(_BOXES.search(output.name) for output in outputs):
        return False
    return any(sum(size != 1 for size in (output.shape or [])[1:]) <= 1 for output in outputs)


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
