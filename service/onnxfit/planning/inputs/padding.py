"""Cuts needless padding off batches.

Rows of tokens are stored at one length, but short ones can be computed shorter.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding, NextTokenFeed, TokenMask
from onnxfit.data.lazy import Array
from onnxfit.graph.ir import Program
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.runtime.batches import Runner, run_reference
from onnxfit.runtime.packing.tokens import real_lengths
from onnxfit.runtime.rounding import differ_by_rounding
from onnxfit.targets.labels import IGNORED
from onnxfit.targets.terms import LossTerm
from onnxfit.transformer_names import is_mask

_MULTIPLE = 8  # few different lengths let the matrix library reuse its plans
_POSITIONS_AT_ONCE = 2**18
_PADDING_TRIED = 128
_ROUNDING = 1e-4  # of an output's scale
# What a call of the model costs beside its tokens: it reads each weight once, and does some work that no size changes.
_TOKENS_FOR_THE_WEIGHTS, _MULTIPLICATIONS_FOR_A_CALL = 24, 2**27


@dataclass(frozen=True)
class Padding:
    """Cuts a flat batch (see `examples.py`) to its longest row. Places are positions in that list."""

    mask: TokenMask
    mask_place: int
    by_token: tuple[int, ...]  # the places of all inputs and labels that have an entry for each token
    # What a further call costs, in tokens, if rows are scored in groups and cut to their `tight_lengths`. None if that
    # would change their results.
    cost_of_a_call: float | None = None
    masks_of_views: tuple[int, ...] = ()  # their places

    def lengths(self, flat: list[Array]) -> Array:
        """For each row of a flat batch, a length that holds all its tokens, in each view."""
        by_mask = [lengths_of(self.mask.is_real(flat[place])) for place in (self.mask_place, *self.masks_of_views)]
        return np.asarray(np.max(by_mask, axis=0))

    def cut(self, flat: Any, length: int) -> list[Any]:
        """Cut a flat batch to `length` tokens."""
        return [values[:, :length] if at in self.by_token else values for at, values in enumerate(flat)]


def lengths_of(is_real: Array, multiple: int = _MULTIPLE) -> Array:
    """For each row, a round length that holds all its real tokens."""
    return np.minimum(-(-real_lengths(is_real) // multiple) * multiple, is_real.shape[1])


def tight_lengths(is_real: Array) -> Array:
    """For each row, the length of its real tokens. A very short row keeps some padding, as a convolution may need."""
    return np.minimum(real_lengths(is_real).clip(_MULTIPLE), is_real.shape[1])


def needless_padding(
    program: Program, runner: Runner, terms: Sequence[LossTerm], binding: Binding, dataset: ColumnDataset
) -> Padding | None:
    """Find out whether batches may be cut, by running the model on two short rows with and without their padding.

    `runner` computes what the losses read. Returns how to cut, or None if that differs, or nothing would be saved.
    """
    names, mask = list(binding.rows), binding.mask
    if mask is None or not masks_all_tokens(binding):
        return None
    rows = rows_with_padding(mask, dataset)
    if rows is None:
        return None
    flat = [feed.take(dataset, rows) for feed in binding.rows.values()]
    inputs = [at for at, values in enumerate(flat) if values.shape[1:] == mask.feed.row_shape]
    is_real = mask.real_tokens(dataset, rows)
    (width,) = mask.feed.row_shape

    # The shorter row alone shows the most. Its length is odd, so that a model that needs round ones does not pass.
    odd_length, round_length = int(tight_lengths(is_real)[0]) | 1, int(lengths_of(is_real).max())
    # A token may see the first of the padding, as under a convolution. That shows only in a row that ends at the cut.
    positions = _lengthened(is_real, [min(odd_length, width - 1), round_length])
    by_row = np.arange(len(rows))[:, None]
    is_real = is_real[by_row, positions]
    flat = [values[by_row, positions] if at in inputs else values for at, values in enumerate(flat)]

    def outputs(picked: slice, length: int) -> list[Array]:
        fed = [values[picked, :length] if at in inputs else values[picked] for at, values in enumerate(flat)]
        results = run_reference(runner, binding, dict(zip(names, fed, strict=True)), len(fed[0]))
        return [results[term.reading.name] for term in terms]

    def is_the_same(picked: slice, length: int) -> bool:
        """Whether these of the rows, cut to this length, give what they gave in the whole batch."""
        try:
            found = outputs(picked, length)
        except ReferenceRunFailed:
            return False
        for term, cut, expected in zip(terms, found, whole, strict=True):
            if expected.shape[:1] == rows.shape:
                expected = expected[picked]
            real = is_real[picked]
            if not agree(on_real_tokens(cut, term, real[:, :length]), on_real_tokens(expected, term, real[:, :padded])):
                return False
        return True

    padded = min(width, round_length + _PADDING_TRIED)  # one very long row must not make these two as costly
    try:
        whole = outputs(slice(2), padded)
    except ReferenceRunFailed:
        return None
    has_rows = all(output.shape[:1] == rows.shape for output in whole)
    cost_of_a_call = None
    if has_rows and odd_length < width and is_the_same(slice(1), odd_length):
        weights = sum(math.prod(stored.shape) for stored in program.stored.values())
        cost_of_a_call = _TOKENS_FOR_THE_WEIGHTS + _MULTIPLICATIONS_FOR_A_CALL / (1 + weights)
    elif not is_the_same(slice(1, 2) if has_rows else slice(2), round_length):
        return None
    if has_labels_on_padding(terms, mask, dataset):
        return None

    with_targets = [term for term in terms if term.target]
    labels = [len(names) + at for at, term in enumerate(with_targets) if token_axis(term, width) is not None]
    return Padding(mask, names.index(mask.name), (*inputs, *labels), cost_of_a_call)


def masks_all_tokens(binding: Binding) -> bool:
    """Whether an input of a batch of any size masks the padding, and no other sequence has a mask of its own."""
    mask = binding.mask
    if mask is None or binding.fixed_rows or binding.rows.get(mask.name) != mask.feed:
        return False
    return sum(map(is_mask, binding.rows)) <= 1


def _lengthened(is_real: Array, lengths: list[int]) -> Array:
    """Positions that bring each row to one of these lengths, by repeating its real tokens. The rest stays padding."""
    positions = np.tile(np.arange(is_real.shape[1]), (len(is_real), 1))
    for row, real, length in zip(positions, real_lengths(is_real), lengths, strict=True):
        row[:length] = (row[:length] - length) % real  # it ends as it did
    return positions


def rows_with_padding(mask: TokenMask, dataset: ColumnDataset, multiple: int = _MULTIPLE) -> Array | None:
    """Pick a very short row and a typical one, whose lengths fall short of the width when rounded up to `multiple`.

    It looks at rows from all over the dataset, which may be sorted. Returns None if none of them is so short.
    """
    (width,) = mask.feed.row_shape
    rows = np.linspace(0, dataset.rows - 1, min(dataset.rows, 2 + _POSITIONS_AT_ONCE // width)).astype(np.int64)
    is_real = mask.real_tokens(dataset, rows)
    short = np.flatnonzero(lengths_of(is_real, multiple) < width)
    if not len(short):
        return None
    by_length = short[np.argsort(real_lengths(is_real[short]), kind="stable")]
    return np.asarray(rows[by_length[[0, len(short) // 2]]])


def token_axis(term: LossTerm, width: int) -> int | None:
    """The axis of a loss's output that holds the positions, if it has a label for each of `width` of them."""
    axis = term.position_axis
    if axis is None or term.row_shape is None or term.row_shape[axis] != width:
        return None
    return axis + 1


def on_real_tokens(output: Array, term: LossTerm, is_real: Array) -> Array:
    """Drop the padding from the output of a loss that has a label for each token. Any other output stays whole."""
    axis = term.position_axis
    if axis is None or output.ndim != 3 or (len(output), output.shape[axis + 1]) != is_real.shape:
        return output
    return np.asarray(np.moveaxis(output, axis + 1, 1)[is_real])


def has_labels_on_padding(terms: Sequence[LossTerm], mask: TokenMask, dataset: ColumnDataset) -> bool:
    """Whether any row has a label for a padded position that is not ignored."""
    (width,) = mask.feed.row_shape
    step = 1 + _POSITIONS_AT_ONCE // width
    for term in terms:
        if token_axis(term, width) is None:
            continue
        assert term.target
        if isinstance(term.target, NextTokenFeed) and term.target.mask == mask:
            continue
        for start in range(0, dataset.rows, step):
            rows = np.arange(start, min(start + step, dataset.rows))
            labels, is_real = term.target.take(dataset, rows), mask.real_tokens(dataset, rows)
            if labels.shape != is_real.shape or (labels[~is_real] != IGNORED).any():
                return True
    return False


def agree(found: Array, expected: Array) -> bool:
    """Whether two outputs differ only by rounding. Outputs of nothing but zeros show nothing, and do not agree."""
    return bool(expected.any()) and differ_by_rounding(found, expected, _ROUNDING)
