"""How many of an output's frames belong to each row, and not to its padding."""

import numpy as np

from onnxfit.data.images.lines import DecodedLines
from onnxfit.data.lazy import Array, RowSubset
from onnxfit.targets.output_and_target import OutputAndTarget


def real_frames(pair: OutputAndTarget, frame_axis: int) -> Array:
    """Count each row's frames. `frame_axis` is of `pair.shape`."""
    frames = pair.shape[frame_axis]
    fed = (name for names in pair.output.probe.binding.columns().values() for name in names)
    for column in (pair.dataset.columns[name] for name in fed):
        lines, rows = (column.source, column.rows) if isinstance(column, RowSubset) else (column, slice(None))
        if isinstance(lines, DecodedLines):
            return np.ceil(frames * lines.lengths[rows] / lines.transform.crop[1]).astype(np.int64)
    return np.full(pair.dataset.rows, frames)
