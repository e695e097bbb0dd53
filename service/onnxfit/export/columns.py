"""A loss graph's inputs, and the way from the dataset's own columns to what the losses take."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnxfit.data.feeds import ColumnFeed, LabelFeed, NextTokenFeed, ProbabilityFeed, RowFeed
from onnxfit.data.sequences import MarkedPaddingFeed
from onnxfit.data.windows.columns import StepByStepFeed
from onnxfit.export.refusal import NotExportable
from onnxfit.planning.examples import Examples
from onnxfit.runtime.values import from_numpy, untraced


def input_feeds(examples: Examples) -> dict[str, RowFeed]:
    """The graph's inputs by name: the model's own, then the stored columns of targets and sample weights."""
    feeds = dict(examples.binding.rows)
    for loss_feed in _loss_feeds(examples):
        if isinstance(loss_feed, MarkedPaddingFeed):
            raise NotExportable("the rows of its target differ in length")
        for name in _columns_of(loss_feed):
            column = examples.dataset.columns[name]
            dtype = np.dtype(object) if column.dtype.kind == "U" else column.dtype.newbyteorder("=")
            feed = feeds.setdefault(name, ColumnFeed((name,), dtype, column.shape[1:]))
            if not isinstance(feed, ColumnFeed) or feed.columns != (name,):
                raise NotExportable(f"{name!r} names both a column that the loss reads and another input of the model")
    return feeds


def _loss_feeds(examples: Examples) -> list[RowFeed]:
    targets = [term.target for term in examples.terms]
    return [feed for feed in (*targets, examples.weights) if feed]


def take_in_torch(feed: RowFeed, columns: Mapping[str, Tensor]) -> Tensor:
    """Compute what `feed.take` gives, but in torch, so that it becomes part of the exported graph."""
    if isinstance(feed, NextTokenFeed):
        following = take_in_torch(feed.tokens, columns)[:, 1:]
        if feed.mask:
            padding = ~feed.mask.is_real(take_in_torch(feed.mask.feed, columns))
            following = following.masked_fill(padding[:, :-1] | padding[:, 1:], feed.ignored)
        return F.pad(following, (0, 1), value=feed.ignored)
    if isinstance(feed, StepByStepFeed):
        by_target = take_in_torch(feed.source, columns)
        return by_target.reshape(by_target.shape[0], feed.targets, -1).transpose(1, 2).reshape(by_target.shape)
    assert isinstance(feed, LabelFeed | ColumnFeed)
    with untraced():
        dtype = from_numpy(np.empty(0, feed.dtype)).dtype
    if isinstance(feed, LabelFeed):
        parts = [_positions(columns[feed.column], feed)]
    else:
        parts = [columns[name] for name in feed.columns]
    rows = parts[0].shape[0]
    joined = parts[0]
    if len(parts) > 1:
        joined = torch.cat([part.to(dtype).reshape(rows, -1) for part in parts], 1)
    values = joined.to(dtype).reshape(rows, *feed.row_shape)
    if not isinstance(feed, ProbabilityFeed):
        return values
    values = values / feed.scale
    if feed.class_axis is None:
        return values
    return torch.stack([1 - values, values], feed.class_axis + 1)


def _positions(labels: Tensor, feed: LabelFeed) -> Tensor:
    """Map each label to its position among the classes. One that is no class, such as the ignored label, stays."""
    wide = labels.double() if labels.is_floating_point() else labels.long()
    matches = wide.unsqueeze(-1) == torch.tensor(feed.classes, dtype=wide.dtype)
    return torch.where(matches.any(-1), matches.int().argmax(-1), labels.long())


def _columns_of(feed: RowFeed) -> Iterator[str]:
    if isinstance(feed, NextTokenFeed):
        yield from _columns_of(feed.tokens)
        if feed.mask:
            yield from feed.mask.feed.columns
    elif isinstance(feed, StepByStepFeed):
        yield from _columns_of(feed.source)
    elif isinstance(feed, LabelFeed):
        yield feed.column
    else:
        assert isinstance(feed, ColumnFeed)
        yield from feed.columns
