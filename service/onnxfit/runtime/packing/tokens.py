"""Values that hold only the real tokens of a padded batch, with all rows laid end to end."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.stored import Array
from onnxfit.runtime.fusion.rules import require

_MULTIPLE = 12  # of tokens in all. That fills the product kernel's tiles, and lets oneDNN reuse its plans.
_LEAST_SHARE_SAVED = 0.04


def real_lengths(is_real: Array) -> Array:
    """For each row, the length up to its last real token. A row with none counts whole."""
    return np.asarray(is_real.shape[1] - is_real[:, ::-1].argmax(axis=1))


class Tokens:
    """The positions of a batch that are computed: the first `lengths[row]` of each row's `width`."""

    def __init__(self, lengths: Array, width: int) -> None:
        self.rows, self.width, self.count = len(lengths), width, int(lengths.sum())
        self.lengths = torch.from_numpy(lengths.astype(np.int64))
        is_kept = np.arange(width) < lengths[:, None]
        self.places = torch.from_numpy(np.flatnonzero(is_kept))  # of each token, among all positions
        # The padding gets copies of a real token. With zeros, a layer that divides by a norm would give NaN.
        self.sources = torch.from_numpy(is_kept.cumsum() - 1)

    @classmethod
    def of(cls, is_real: Array) -> Self | None:
        """Choose the positions to compute for a batch's mask. Returns None if too few could be left out."""
        rows, width = is_real.shape
        lengths = real_lengths(is_real)
        if rows < 2 or lengths.sum() > (1 - _LEAST_SHARE_SAVED) * is_real.size:
            return None
        room, lacking = width - lengths, -lengths.sum() % _MULTIPLE
        added = (lacking - (room.cumsum() - room)).clip(0, room)  # to the first rows that have room
        return cls(lengths + added, width)


@dataclass(frozen=True)
class Packed:
    """Stands for a value that has the rows on axis 0, and each row's positions on `axis`.

    `tensor` has the same axes, as a batch of one long row. If `axis` is 0, the value has both on that axis, row by row.
    """

    tensor: Tensor
    axis: int
    tokens: Tokens

    @classmethod
    def of(cls, value: Tensor, axis: int, tokens: Tokens) -> Self:
        """Pack a value, which may also broadcast over the rows or over the positions."""
        shape = list(value.shape)
        require(axis < len(shape))
        if axis == 0:
            require(shape[0] == tokens.rows * tokens.width)
            return cls(value.index_select(0, tokens.places), axis, tokens)
        require(shape[0] in (1, tokens.rows) and shape[axis] in (1, tokens.width))
        shape[0], shape[axis] = tokens.rows, tokens.width
        by_position = value.expand(shape).movedim(axis, 1).flatten(end_dim=1)
        return cls(by_position.index_select(0, tokens.places)[None].movedim(1, axis), axis, tokens)

    @property
    def shape(self) -> list[int]:
        """The shape of the padded value."""
        shape, tokens = list(self.tensor.shape), self.tokens
        if self.axis == 0:
            shape[0] = tokens.rows * tokens.width
        else:
            shape[0], shape[self.axis] = tokens.rows, tokens.width
        return shape

    def outline(self) -> Tensor:
        """A tensor with the padded value's shape and type, which takes no memory."""
        return self.tensor.new_empty(()).expand(self.shape)

    def by_token(self) -> Tensor:
        """The tensor with the tokens first, and no axis for rows."""
        if self.axis == 0:
            return self.tensor
        return self.tensor.movedim(self.axis, 1).squeeze(0)

    def with_tensor(self, tensor: Any) -> "Packed":
        """The result of a layer that has kept each token in its place."""
        require(isinstance(tensor, Tensor) and tensor.ndim == self.tensor.ndim)
        require(len(tensor) == len(self.tensor) and tensor.shape[self.axis] == self.tokens.count)
        return replace(self, tensor=tensor)

    def padded(self) -> Tensor:
        """The value in its own shape. Its padding holds other numbers than the graph would have put there."""
        tokens = self.tokens
        by_position: Tensor = _Padded.apply(self.by_token(), tokens)
        if self.axis == 0:
            return by_position
        return by_position.unflatten(0, (tokens.rows, tokens.width)).movedim(1, self.axis)


class _Padded(torch.autograd.Function):
    """Fills in the padding. No loss depends on that, so it has no gradient to add up."""

    @staticmethod
    def forward(ctx: Any, by_token: Tensor, tokens: Tokens) -> Tensor:
        ctx.places = tokens.places
        return by_token.index_select(0, tokens.sources)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.index_select(0, ctx.places), None
