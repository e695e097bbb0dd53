"""Notices a target that stands for a whole sequence, as a keyword does. It is compared with the row's last step."""

from collections.abc import Iterable

import numpy as np

from onnxfit.data.audio.decoded import source_of
from onnxfit.data.binding import columns_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array, FileColumn
from onnxfit.planning.inputs.roles import ColumnRoles
from onnxfit.runtime.rounding import differ_by_rounding
from onnxfit.spec import JobSpec
from onnxfit.targets.output_and_target import squeezed

_ROUNDING = 2e-3


def target_shapes(spec: JobSpec, roles: ColumnRoles, dataset: ColumnDataset) -> list[tuple[int, ...]]:
    """The shape of a row of each loss's target. Empty if any has times of its own, as spans and transcripts do."""
    shapes = []
    for loss, target in zip(spec.losses, roles.loss_targets, strict=True):
        names = columns_of(target)
        are_files = any(isinstance(source_of(dataset.columns[name]).column, FileColumn) for name in names)
        if not names or are_files or loss.target_type not in (None, "classes", "numbers"):
            return []
        shapes.append(squeezed(dataset.row_shape(names)))
    return shapes


def are_for_whole_rows(targets: list[tuple[int, ...]], last_results: Iterable[Array], steps: int) -> bool:
    """Whether each target is a single value, or has the shape of one step's result, and not an entry for each step."""
    of_one_step = {(), *(squeezed(result.shape) for result in last_results)} - {(steps,)}
    return bool(targets) and steps > 1 and of_one_step.issuperset(targets)


def ends_with(whole: Array, last: Array, steps: int) -> bool:
    """Whether the result for a whole row has an axis of `steps`, at whose end lies the result of the last step."""
    axes = [axis for axis, size in enumerate(whole.shape) if size == steps]
    return any(differ_by_rounding(np.take(whole, -1, axis).ravel(), last.ravel(), _ROUNDING) for axis in axes)
