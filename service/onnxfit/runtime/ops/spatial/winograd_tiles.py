"""The matrices of Winograd's convolution, and the patches into which it cuts a batch of images.

Along one axis, `tile` outputs of three taps take `tile + 2` products in place of `3 * tile`: the filter and the data
are each turned into values at that many points, multiplied point by point, and turned back (Toom-Cook, transposed).
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from onnxfit.graph.stored import Array

TAPS = 3
_POINTS = (0, 1, -1, 1 / 2, -2)  # with infinity. These round less than the usual 0, ±1, ±2.
_ROWS_OF_A_PRODUCT = 128  # enough for the matrix library's full speed, and few enough to stay in the cache
_MAX_TILES = 4  # along one side of a patch: its matrices are dense, so their cost grows with the side


@dataclass(frozen=True)
class AxisTiles:
    """The tiles of a patch along one axis.

    Each matrix has a row for every point and tile, and a column for every position.
    """

    read: slice
    written: slice
    from_input: Tensor  # it leaves out the padding
    from_output: Tensor


@dataclass(frozen=True)
class Patch:
    """A block of tiles from some images, which is transformed in one go.

    Images come as [image, row, column, channel], and values at points as [point, tile, channel].
    """

    images: slice
    down: AxisTiles
    across: AxisTiles
    points: int  # along one axis

    def input_part(self, x: Tensor) -> Tensor:
        return x[self.images, self.down.read, self.across.read].permute(1, 2, 0, 3)

    def output_part(self, y: Tensor) -> Tensor:
        return y[self.images, self.down.written, self.across.written].permute(1, 2, 0, 3)

    def input_at_points(self, x: Tensor) -> Tensor:
        return self._spread(self.input_part(x), self.down.from_input, self.across.from_input)

    def output_at_points(self, y: Tensor) -> Tensor:
        return self._spread(self.output_part(y), self.down.from_output, self.across.from_output)

    def as_input_part(self, values: Tensor) -> Tensor:
        """The transpose of `input_at_points`."""
        return self._collect(values, self.down.from_input, self.across.from_input)

    def as_output_part(self, values: Tensor) -> Tensor:
        """The transpose of `output_at_points`."""
        return self._collect(values, self.down.from_output, self.across.from_output)

    def _spread(self, part: Tensor, down: Tensor, across: Tensor) -> Tensor:
        rows, columns, _, channels = part.shape
        half = torch.bmm(across.expand(rows, -1, -1), part.contiguous().view(rows, columns, -1))
        whole = torch.bmm(down.expand(self.points, -1, -1), half.view(rows, self.points, -1).transpose(0, 1))
        return whole.view(self.points**2, -1, channels)

    def _collect(self, values: Tensor, down: Tensor, across: Tensor) -> Tensor:
        rows, columns = down.shape[1], across.shape[1]
        by_point = values.view(self.points, len(down), -1)
        half = values.new_empty(rows, self.points, by_point.shape[2])
        torch.bmm(down.t().expand(self.points, -1, -1), by_point, out=half.transpose(0, 1))
        whole = torch.bmm(across.t().expand(rows, -1, -1), half.view(rows, len(across), -1))
        return whole.view(rows, columns, -1, values.shape[2])


@lru_cache(maxsize=256)
def patches(images: int, lengths: tuple[int, ...], padding: tuple[int, ...], tile: int) -> list[Patch]:
    """Cut a batch of images into patches that cover the output exactly once."""
    down, across = (_sides(length, margin, tile) for length, margin in zip(lengths, padding, strict=True))
    tiles = len(down[0].from_input) * len(across[0].from_input) // (tile + TAPS - 1) ** 2
    groups = _even_parts(images, max(1, _ROWS_OF_A_PRODUCT // tiles))
    return [Patch(group, rows, columns, tile + TAPS - 1) for group, rows, columns in product(groups, down, across)]


@cache
def filter_matrix(tile: int) -> Tensor:
    """Build the matrix from a filter's nine taps to its points.

    In the order of `Patch`, the point across counts first.
    """
    one_axis = _powers(tile, TAPS)
    return _tensor(np.einsum("ia,jb->jiab", one_axis, one_axis).reshape(-1, TAPS**2))


def _sides(length: int, margin: int, tile: int) -> list[AxisTiles]:
    points = tile + TAPS - 1
    outputs = length + 2 * margin - TAPS + 1
    from_input = np.linalg.inv(_powers(tile, points)).T.round(12)
    from_output = _powers(tile, tile)
    sides = []
    for tiles in _even_parts(-(-outputs // tile), _MAX_TILES):
        count, start = tiles.stop - tiles.start, tiles.start * tile
        written = slice(start, min(start + count * tile, outputs))
        read = slice(max(start - margin, 0), min(written.stop + TAPS - 1 - margin, length))
        inputs = _tiled(from_input, count, tile)[:, read.start + margin - start : read.stop + margin - start]
        results = _tiled(from_output, count, tile)[:, : written.stop - start]
        sides.append(AxisTiles(read, written, _tensor(inputs), _tensor(results)))
    return sides


def _powers(tile: int, count: int) -> Array:
    """Build the matrix that evaluates a polynomial of `count` coefficients at each point.

    At infinity, that gives the last one.
    """
    return np.vstack([np.vander(_POINTS[: tile + TAPS - 2], count, increasing=True), np.eye(count)[-1]])


def _tiled(matrix: Array, count: int, tile: int) -> Array:
    """Repeat one tile's matrix for `count` tiles, each `tile` positions further along."""
    points, width = matrix.shape
    whole = np.zeros((points, count, (count - 1) * tile + width))
    for index in range(count):
        whole[:, index, index * tile : index * tile + width] = matrix
    return whole.reshape(points * count, -1)


def _even_parts(total: int, most: int) -> list[slice]:
    """Cut `total` into as few slices of at most `most` as possible, of about equal size."""
    size = -(-total // -(-total // most))
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def _tensor(matrix: Array) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(matrix, np.float32))
