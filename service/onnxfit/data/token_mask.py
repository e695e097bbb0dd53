"""Finds the input that tells a row's real tokens from its padding, and which of its values marks the padding.

Names cannot settle the second question. torch's `padding_mask` is true on the padding, and Keras's on the real tokens.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import ColumnFeed, TokenMask
from onnxfit.data.lazy import Array
from onnxfit.transformer_names import POSITION_IDS, attention_mask, is_mask

_MOST_ROWS, _MOST_NUMBERS = 256, 2**20  # that are looked at


def find_token_mask(feeds: Mapping[str, ColumnFeed], dataset: ColumnDataset) -> TokenMask | None:
    """The attention mask among a model's inputs, or else its likeliest mask with an entry for each token."""
    masks = {}
    for name, feed in feeds.items():
        width = math.prod(feed.row_shape)
        if is_mask(name) and width in feed.row_shape:  # it may have further axes of size 1, to broadcast over heads
            masks[name] = replace(feed, row_shape=(width,))
    if name_given := attention_mask(masks):
        return token_mask(name_given, masks[name_given], _sequences(masks[name_given], feeds), dataset)
    candidates = [
        token_mask(name, feed, sequences, dataset)
        for name, feed in masks.items()
        if (sequences := _sequences(feed, feeds))
    ]
    return min(candidates, key=lambda mask: mask.is_guessed, default=None)


def token_mask(name: str, feed: ColumnFeed, sequences: list[ColumnFeed], dataset: ColumnDataset) -> TokenMask:
    """Work out which way round a mask is, from its own values and those of the `sequences` that it covers."""
    numbers_in_a_row = max(math.prod(each.row_shape) for each in (feed, *sequences))
    count = min(dataset.rows, _MOST_ROWS, 1 + _MOST_NUMBERS // max(1, numbers_in_a_row))
    rows = np.linspace(0, dataset.rows - 1, count).astype(np.int64)
    is_set = feed.take(dataset, rows) != 0
    says_padding = "pad" in name.lower()
    is_named = says_padding or attention_mask([name]) is not None

    if is_set.all() or not is_set.any():  # these rows have no padding
        return TokenMask(name, feed, marks_padding=not is_set.any(), is_guessed=not is_named)
    for sequence in sequences:  # padding is the same everywhere, and real tokens are not
        values = sequence.take(dataset, rows)
        alike_where_set, alike_elsewhere = _are_alike(values[is_set]), _are_alike(values[~is_set])
        if alike_where_set != alike_elsewhere:
            return TokenMask(name, feed, marks_padding=alike_where_set)
    if says_padding:
        return TokenMask(name, feed, marks_padding=_is_set_on_padding_by_position(is_set))
    return TokenMask(name, feed, marks_padding=False, is_guessed=not is_named)


def _is_set_on_padding_by_position(is_set: Array) -> bool:
    """A row that is all on one side has no padding. Failing that, rows start with real tokens, as is usual."""
    rows_all_set, rows_all_unset = is_set.all(axis=1).sum(), (~is_set).all(axis=1).sum()
    if rows_all_set != rows_all_unset:
        return bool(rows_all_unset > rows_all_set)
    return bool(is_set[:, 0].mean() < 0.5)


def _sequences(mask: ColumnFeed, feeds: Mapping[str, ColumnFeed]) -> list[ColumnFeed]:
    """The other inputs that have an entry for each of the mask's, the token ids first."""
    others = [feed for name, feed in feeds.items() if not is_mask(name) and name != POSITION_IDS]
    covered = [feed for feed in others if feed.row_shape[:1] == mask.row_shape]
    return sorted(covered, key=lambda feed: feed.dtype.kind not in "iu")


def _are_alike(entries: Array) -> bool:
    return bool((entries == entries[0]).all())
