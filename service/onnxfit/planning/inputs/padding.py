"""Rows of tokens are stored at one length. A batch of short ones need not be computed at that length."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding
from onnxfit.data.lazy import Array
from onnxfit.graph.outputs.readings import Reading
from onnxfit.graph.reference_runner import ReferenceRunFailed, ReferenceRunner
from onnxfit.runtime.batches import run_reference

_MULTIPLE = 8  # few different lengths let the matrix library reuse its plans
_ROWS_TRIED = 256


@dataclass(frozen=True)
class Padding:
    """By place in a flat batch: the attention mask, and all inputs that have an entry for each token."""

    mask: int
    inputs: tuple[int, ...]

    def lengths(self, flat: list[Array]) -> Array:
        """For each row, a length that holds all its tokens."""
        kept = flat[self.mask] != 0
        last = kept.shape[1] - kept[:, ::-1].argmax(axis=1)
        return np.minimum(-(-last // _MULTIPLE) * _MULTIPLE, kept.shape[1])

    def cut(self, flat: Any, length: int) -> list[Any]:
        return [each[:, :length] if at in self.inputs else each for at, each in enumerate(flat)]


def needless_padding(
    judge: ReferenceRunner, outputs: list[str], binding: Binding, dataset: ColumnDataset
) -> Padding | None:
    """None unless the model is seen to give the same outputs for a row without its padding."""
    names = list(binding.rows)
    masks = [at for at, name in enumerate(names) if "mask" in name.lower()]
    if len(masks) != 1 or binding.fixed_rows or len(getattr(binding.rows[names[masks[0]]], "row_shape", ())) != 1:
        return None
    rows = np.arange(min(dataset.rows, _ROWS_TRIED))
    mask = binding.rows[names[masks[0]]].take(dataset, rows)
    shortest = rows[np.argsort(Padding(0, ()).lengths([mask]))[:2]]
    flat = [feed.take(dataset, shortest) for feed in binding.rows.values()]
    padding = Padding(masks[0], ())
    padding = replace(padding, inputs=tuple(at for at, each in enumerate(flat) if each.shape[1:] == mask.shape[1:]))
    if (length := int(padding.lengths(flat).max())) == mask.shape[1]:
        return None
    try:
        whole, cut = (
            run_reference(judge, binding, dict(zip(names, each, strict=True)), len(shortest))
            for each in (flat, padding.cut(flat, length))
        )
    except ReferenceRunFailed:
        return None
    pairs = [(whole[Reading(name).name], cut[Reading(name).name]) for name in outputs]
    same = all(a.shape == b.shape and np.abs(a - b).max() <= 1e-4 * np.abs(a).max() for a, b in pairs)
    return padding if same else None
