"""A loss graph's inputs, and the way from the dataset's own columns to what the losses take."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.data.feeds import ColumnFeed, LabelFeed, NextTokenFeed, ProbabilityFeed, RowFeed
from onnxfit.export.refusal import NotExportable
from onnxfit.planning.examples import Examples
from onnxfit.runtime.values import from_numpy, untraced


def input_feeds(examples: Examples) -> dict[str, RowFeed]:
    """By name: the model's inputs, then the columns of targets and sample weights, as they are stored."""
    feeds = dict(examples.binding.rows)
    for name in (name for feed in _loss_feeds(examples) for name in _columns_of(feed)):
        column = examples.dataset.columns[name]
        dtype = np.dtype(object) if column.dtype.kind == "U" else column.dtype.newbyteorder("=")
        feed = feeds.setdefault(name, ColumnFeed((name,), dtype, column.shape[1:]))
        if not isinstance(feed, ColumnFeed) or feed.columns != (name,):
            raise NotExportable(f"{name!r} names both a column that the loss reads and another input of the model")
    return feeds


def _loss_feeds(examples: Examples) -> list[RowFeed]:
    return [feed for feed in (*(term.target for term in examples.terms), examples.weights) if feed]


def fed(feed: RowFeed, columns: Mapping[str, Tensor]) -> Tensor:
    """What `feed.take` gives, in torch."""
    if isinstance(feed, NextTokenFeed):
        following = fed(feed.tokens, columns)[:, 1:]
        if feed.mask:
            padding = ~feed.mask.is_real(fed(feed.mask.feed, columns))
            following = following.masked_fill(padding[:, :-1] | padding[:, 1:], feed.ignored)
        return F.pad(following, (0, 1), value=feed.ignored)
    assert isinstance(feed, LabelFeed | ColumnFeed)
    with untraced():
        dtype = from_numpy(np.empty(0, feed.dtype)).dtype
    if isinstance(feed, LabelFeed):
        parts = [_positions(columns[feed.column], feed)]
    else:
        parts = [columns[name] for name in feed.columns]
    rows = parts[0].shape[0]
    joined = parts[0] if len(parts) == 1 else torch.cat([part.to(dtype).reshape(rows, -1) for part in parts], 1)
    found = joined.to(dtype).reshape(rows, *feed.row_shape)
    if not isinstance(feed, ProbabilityFeed):
        return found
    found = found / feed.scale
    return found if feed.class_axis is None else torch.stack([1 - found, found], feed.class_axis + 1)


def _positions(labels: Tensor, feed: LabelFeed) -> Tensor:
    wide = labels.double() if labels.is_floating_point() else labels.long()
    matches = wide.unsqueeze(-1) == torch.tensor(feed.classes, dtype=wide.dtype)
    return torch.where(matches.any(-1), matches.int().argmax(-1), labels.long())


def _columns_of(feed: RowFeed) -> Iterator[str]:
    if isinstance(feed, NextTokenFeed):
        yield from _columns_of(feed.tokens)
        yield from feed.mask.feed.columns if feed.mask else ()
    elif isinstance(feed, LabelFeed):
        yield feed.column
    else:
        assert isinstance(feed, ColumnFeed)
        yield from feed.columns
