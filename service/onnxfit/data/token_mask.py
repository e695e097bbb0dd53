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
    """The attention mask among a model's inputs, or else its only mask that has an entry for each token."""
    masks = {}
    for name, feed in feeds.items():
        width = math.prod(feed.row_shape)
        if is_mask(name) and width in feed.row_shape:  # it may have further axes of size 1, to broadcast over heads
            masks[name] = replace(feed, row_shape=(width,))
    chosen = attention_mask(masks)
    if chosen is None:
        others = [each for each in masks if _sequences(masks[each], feeds)]
        if len(others) != 1:
            return None
        (chosen,) = others
    return token_mask(chosen, masks[chosen], _sequences(masks[chosen], feeds), dataset)


def token_mask(name: str, feed: ColumnFeed, sequences: list[ColumnFeed], dataset: ColumnDataset) -> TokenMask:
    """Work out which way round a mask is, from the `sequences` that it covers: padding is the same everywhere."""
    for sequence in sequences:
        count = min(dataset.rows, _MOST_ROWS, 1 + _MOST_NUMBERS // max(1, math.prod(sequence.row_shape)))
        rows = np.linspace(0, dataset.rows - 1, count).astype(np.int64)
        is_set = feed.take(dataset, rows) != 0
        values = sequence.take(dataset, rows)
        if is_set.all() or not is_set.any():  # there is no padding in these rows
            return TokenMask(name, feed, marks_padding=not is_set.any())
        alike_where_set, alike_elsewhere = _are_alike(values[is_set]), _are_alike(values[~is_set])
        if alike_where_set != alike_elsewhere:
            return TokenMask(name, feed, marks_padding=alike_where_set)
    return TokenMask(name, feed, marks_padding="pad" in name.lower())


def _sequences(mask: ColumnFeed, feeds: Mapping[str, ColumnFeed]) -> list[ColumnFeed]:
    """The other inputs that have an entry for each of the mask's, the token ids first."""
    others = [feed for name, feed in feeds.items() if not is_mask(name) and name != POSITION_IDS]
    covered = [feed for feed in others if feed.row_shape[:1] == mask.row_shape]
    return sorted(covered, key=lambda feed: feed.dtype.kind not in "iu")


def _are_alike(entries: Array) -> bool:
    return bool((entries == entries[0]).all())
