"""How many of an output's frames belong to each clip or line of text, and not to its padding."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np

from onnxfit.data.audio.decoded import source_of
from onnxfit.data.clips import Clips
from onnxfit.data.images.lines import DecodedLines
from onnxfit.data.lazy import Array
from onnxfit.errors import InvalidSpec
from onnxfit.graph.reference_runner import ReferenceRunFailed
from onnxfit.runtime.batches import run_reference
from onnxfit.targets.frame_counts import Growth, counts_by_search, next_growth
from onnxfit.targets.frames import real_frames as frames_of_clips
from onnxfit.targets.output_and_target import OutputAndTarget
from onnxfit.targets.probing import ProbedOutput

_WIDTHS_CHECKED = 4


def real_frames(pair: OutputAndTarget, frame_axis: int) -> Array:
    """Count each row's frames. `frame_axis` is of `pair.shape`."""
    if lines := LineProbe.of(pair.output):
        return lines.frames(classes=pair.shape[1 - frame_axis])
    of_clips = frames_of_clips(pair.output)
    return np.full(pair.dataset.rows, pair.shape[frame_axis]) if of_clips is None else of_clips


class LineProbe:
    """Runs a model on a line of text at any width, to see how large one of its outputs is then."""

    def __init__(self, output: ProbedOutput, clips: Clips, widths: Array, padded_width: int) -> None:
        self.clips, self._output, self.padded_width = clips, output, padded_width
        self._sizes: dict[int, int] = {}
        # A line that is too narrow for the model keeps some of its padding.
        least = int(widths.min())
        if not self._size(least):
            least = bisect_left(range(padded_width), True, least, key=lambda width: self._size(width) > 0)
        self.widths = widths.clip(least)

    @classmethod
    def of(cls, output: ProbedOutput) -> "LineProbe | None":
        """Returns None unless the model takes each line at a width of its own."""
        probe = output.probe
        if (probe.binding.fixed_rows or 1) > 1:
            return None
        for name, columns in probe.binding.columns().items():
            lines, rows = source_of(probe.dataset.columns[columns[0]])
            if isinstance(lines, DecodedLines):
                axis = lines.transform.layout.index("w") - 1
                if lines.transform.layout == "nchw":  # the input may have no axis for a single channel
                    axis = probe.binding.rows[name].take(probe.dataset, np.arange(1)).ndim - 2
                return cls(output, Clips({name: axis}), lines.lengths[rows], lines.transform.crop[1])
        return None

    def frames(self, classes: int) -> Array:
        """Count each row's frames, by the rule of strided layers if that holds."""

        def count(width: int) -> int:
            if not self._size(width):
                raise InvalidSpec(
                    f"The model does not run on a line that is {width:,} pixels wide. In `preprocess`, give a `resize` "
                    "of [height, width] that it takes, and the same width as `min_width`.",
                    "model_fails",
                )
            return self._size(width) // classes

        distinct = np.unique(self.widths)
        first = next_growth(count, int(distinct[0]), int(distinct[-1]))
        if first and (second := next_growth(count, first, int(distinct[-1]))):
            growth = Growth(first, count(first), second - first, count(second) - count(first))
            checked = distinct[np.linspace(0, len(distinct) - 1, _WIDTHS_CHECKED).astype(int)].tolist()
            if all(growth.at(width) == count(width) for width in checked):
                return np.asarray(growth.at(self.widths))
        return counts_by_search(count, self.widths)

    def _size(self, width: int) -> int:
        """The numbers in the output for one line of this width, or 0 if the model fails on it."""
        if width not in self._sizes:
            probe = self._output.probe
            inputs = {name: feed.take(probe.dataset, np.arange(1)) for name, feed in probe.binding.rows.items()}
            binding = replace(probe.binding, fixed_rows=1)
            try:
                results = run_reference(probe.runner, binding, self.clips.cut(inputs, width), 1)
                self._sizes[width] = np.size(results[self._output.reading.name])
            except ReferenceRunFailed:
                self._sizes[width] = 0
        return self._sizes[width]
