"""How clips of different lengths go through a model: each at its own length, whatever its batch was padded to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array

# Among a batch's inputs, it has each row's length. No graph gets it.
LENGTHS = "clips::lengths"


@dataclass(frozen=True, eq=False)
class LengthFeed:
    """Feeds each row's length, in samples or in frames."""

    lengths: Array

    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        return self.lengths[rows]


@dataclass(frozen=True)
class Clips:
    """Where a model's inputs and outputs have their axis of time."""

    input_axes: Mapping[str, int]  # by input, within a row
    # By reading: its axis of frames, counted from the end, and the frames of the longest row.
    frames: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    ignores_padding: bool = False  # what follows a frame cannot change it, so rows of all lengths may share a call
    trains_together: bool = False  # in training they share one all the same, as lines of text do
    training_lengths: tuple[int, ...] = ()  # if there are any, training pads each row to the next of these

    def cut(self, inputs: Mapping[str, Any], length: int) -> dict[str, Any]:
        """Cut a batch's inputs, which are arrays or tensors, to this length. `LENGTHS` is left out."""
        cut = {name: values for name, values in inputs.items() if name != LENGTHS}
        for name, axis in self.input_axes.items():
            if name in cut:
                cut[name] = cut[name][(*[slice(None)] * (1 + axis), slice(length))]
        return cut
