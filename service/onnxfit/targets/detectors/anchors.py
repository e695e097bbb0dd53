"""Makes the anchors of a detector whose file leaves the decoding of its boxes to the caller."""

import numpy as np

from onnxfit.errors import InvalidSpec
from onnxfit.graph.stored import Array
from onnxfit.spec.detectors import DetectorLayout
from onnxfit.targets.detectors.levels import Level
from onnxfit.targets.detectors.probe import DecoderProbe

CENTRE, SIZE, STRIDE = slice(0, 2), slice(2, 4), slice(4, 6)


def anchors_from(layout: DetectorLayout, levels: list[Level], probe: DecoderProbe, size: tuple[int, int]) -> Array:
    """Each candidate's centre, size and stride, across and down, in fractions of an input of this height and width.

    Files order their candidates in many ways, so each is traced back to its cell and channel of a last layer.
    """
    candidates = sum(level.boxes.candidates for level in levels)
    if layout.anchors:
        if len(layout.anchors) != candidates:
            raise _does_not_fit(f"`anchors` has {len(layout.anchors):,}, but the model has {candidates:,} candidates")
        return np.array(layout.anchors)[:, [0, 1, 2, 3, 2, 3]]

    layers, positions = _sources(levels, probe)
    maps = sorted(np.unique(layers).tolist(), key=lambda layer: -probe.cells(probe.decoder.layers[layer]))
    for field, given in (("strides", layout.strides), ("anchor_sizes", layout.anchor_sizes)):
        if given and len(given) != len(maps):
            raise _does_not_fit(f"`{field}` has {len(given)} entries, but the model has {len(maps)} feature maps")
    anchors = np.empty((candidates, 6))
    for place, layer in enumerate(maps):
        shape = probe.shapes[probe.decoder.layers[layer].result][1:]
        channels, rows, columns = np.unravel_index(positions[layers == layer], shape)
        in_the_cell = np.unique(channels, return_inverse=True)[1]
        stride = layout.strides[place] if layout.strides else 2.0 ** round(np.log2(size[1] / shape[2]))
        sizes = np.full((in_the_cell.max() + 1, 2), stride)
        if layout.anchor_sizes:
            of_the_map = layout.anchor_sizes[place]
            if len(of_the_map) != len(sizes):
                fault = f"has {len(of_the_map)} for feature map {place + 1}, whose cells have {len(sizes)} anchors"
                raise _does_not_fit(f"`anchor_sizes` {fault}")
            sizes = np.array([np.broadcast_to(each, 2) for each in of_the_map])
        centres = (np.stack([columns, rows], axis=1) + 0.5) * stride
        anchors[layers == layer] = np.hstack([centres, sizes[in_the_cell], np.full_like(centres, stride)])
    return anchors / np.tile(size[::-1], 3)


def _sources(levels: list[Level], probe: DecoderProbe) -> tuple[Array, Array]:
    """The last layer of each candidate, and a position in its result. Boxes may be scaled, where scores are not."""
    by_level = []
    for level in levels:
        sources = probe.sources(level.boxes) or probe.sources(level.scores)
        if sources is None:
            raise _does_not_fit(f"the candidates of {level.boxes.value!r} cannot be traced to cells. Give `anchors`")
        by_level.append(np.stack(sources)[:, :, 0])
    layers, positions = np.hstack(by_level)
    return layers, positions


def _does_not_fit(fault: str) -> InvalidSpec:
    return InvalidSpec(f"The detection loss's `layout` does not fit the model: {fault}.", "shape_mismatch")
