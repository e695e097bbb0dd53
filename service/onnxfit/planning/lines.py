"""Has a model that takes lines of text at any width run them as its callers do, and not padded to the widest of all."""

from dataclasses import replace

from onnxfit.data.clips import LENGTHS, LengthFeed
from onnxfit.planning.examples import Examples
from onnxfit.targets.probing import ProbedOutput
from onnxfit.targets.terms import LossTerm
from onnxfit.targets.transcripts.frames import LineProbe


def at_own_widths(examples: Examples, outputs: list[ProbedOutput]) -> Examples:
    """Score each line by itself. A training batch is cut to its widest line, since BatchNorm needs rows together."""
    terms, by_name = examples.terms, {output.name: output for output in outputs}
    if any(term.frame_axis is None for term in terms):
        return examples
    lines = LineProbe.of(by_name[terms[0].reading.output])
    if lines is None or lines.widths.min() == lines.padded_width:
        return examples
    frames = {term.reading.name: _frames_from_the_end(term, by_name[term.reading.output]) for term in terms}
    clips = replace(lines.clips, frames=frames, trains_together=True)
    binding = replace(examples.binding, rows={**examples.binding.rows, LENGTHS: LengthFeed(lines.widths)}, clips=clips)
    return replace(examples, binding=binding)


def _frames_from_the_end(term: LossTerm, output: ProbedOutput) -> tuple[int, int]:
    """Find the axis of frames in a term's reading, counted from the end, and its size."""
    shape = term.row_shape if term.reading.has_time_first else output.row_shape
    assert shape is not None
    assert term.frame_axis is not None
    axis = [axis for axis, size in enumerate(shape) if size != 1][term.frame_axis]
    return axis - len(shape), shape[axis]
