"""Cuts needless padding off batches.

Rows of tokens are stored at one length, but short ones can be computed shorter.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding, TokenMask
from onnxfit.data.lazy import Array
from onnxfit.graph.outputs.readings import Reading
from onnxfit.graph.reference_runner import ReferenceRunFailed, ReferenceRunner
from onnxfit.runtime.batches import run_reference
from onnxfit.transformer_names import is_mask

_MULTIPLE = 8  # few different lengths let the matrix library reuse its plans
_ROWS_TRIED = 256


@dataclass(frozen=True)
class Padding:
    """Cuts a flat batch (see `examples.py`) to its longest row. Places are positions in that list."""

    mask: TokenMask
    mask_place: int
    inputs: tuple[int, ...]  # the places of all inputs that have an entry for each token

    def lengths(self, flat: list[Array]) -> Array:
        """For each row of a flat batch, a length that holds all its tokens."""
        return lengths_of(self.mask.is_real(flat[self.mask_place]))

    def cut(self, flat: Any, length: int) -> list[Any]:
        """Cut the inputs of a flat batch to `length` tokens."""
        return [values[:, :length] if at in self.inputs else values for at, values in enumerate(flat)]


def lengths_of(is_real: Array) -> Array:
    """For each row, a round length that holds all its real tokens."""
    width = is_real.shape[1]
    last = width - is_real[:, ::-1].argmax(axis=1)
    return np.minimum(-(-last // _MULTIPLE) * _MULTIPLE, width)


def needless_padding(
    runner: ReferenceRunner, outputs: list[str], binding: Binding, dataset: ColumnDataset
) -> Padding | None:
    """Find out whether batches may be cut, by running the model on two short rows with and without their padding.

    Returns how to cut them, or None if the outputs differ or nothing would be saved.
    """
    names, mask = list(binding.rows), binding.mask
    if mask is None or binding.fixed_rows or binding.rows[mask.name] != mask.feed:
        return None
    if sum(map(is_mask, names)) > 1:  # the other may belong to a second sequence, whose rows are longer
        return None
    rows = np.arange(min(dataset.rows, _ROWS_TRIED))
    shortest = rows[np.argsort(lengths_of(mask.real_tokens(dataset, rows)))[:2]]
    flat = [feed.take(dataset, shortest) for feed in binding.rows.values()]
    by_token = tuple(at for at, values in enumerate(flat) if values.shape[1:] == mask.feed.row_shape)
    padding = Padding(mask, names.index(mask.name), by_token)
    length = int(padding.lengths(flat).max())
    if length == mask.feed.row_shape[0]:
        return None
    try:
        whole = run_reference(runner, binding, dict(zip(names, flat, strict=True)), len(shortest))
        cut = run_reference(runner, binding, dict(zip(names, padding.cut(flat, length), strict=True)), len(shortest))
    except ReferenceRunFailed:
        return None
    pairs = [(whole[Reading(name).name], cut[Reading(name).name]) for name in outputs]
    same = all(a.shape == b.shape and np.abs(a - b).max() <= 1e-4 * np.abs(a).max() for a, b in pairs)
    return padding if same else None
