"""The second half of a layered layout: coordinates. The x axis follows Brandes and Köpf, for straight lines."""

import math
from collections import defaultdict
from collections.abc import Iterator
from graphlib import TopologicalSorter
from itertools import pairwise

from onnxfit.drawing.layers import Layers, Neighbours, Slot, above, below

_BOX_GAP, _LINE_GAP = 24, 14
_LEAST_DROP, _MOST_DROP = 10, 70
_BAND_LAYERS = 120


def place(layers: Layers) -> tuple[float, float]:
    """Give `x` and `y` to slots that have their sizes. Returns the width and height of the whole."""
    widths = [(band, _place_across(band)) for band in _bands(layers)]
    widest = max((width for _, width in widths), default=0)
    for band, width in widths:
        for slot in (slot for layer in band for slot in layer):
            slot.x += (widest - width) / 2
    return widest, _place_down(layers)


def _bands(layers: Layers) -> Iterator[Layers]:
    """Cut a tall picture into bands, where it is thin. Placed as one, lopsided blocks would drift ever further
    sideways.
    """
    start = 0
    while len(layers) - start > _BAND_LAYERS:
        cuts = range(start + _BAND_LAYERS // 2, start + _BAND_LAYERS, 2)
        cut = min(cuts, key=lambda at: len(layers[at - 1]) + len(layers[at]))
        yield layers[start:cut]
        start = cut
    if layers:
        yield layers[start:]


def _place_across(layers: Layers) -> float:
    """Give each slot its `x`, and return the width.

    Each of four layouts leans towards one corner. The mean of the middle two leans nowhere.
    """
    layouts = []
    for ordered, neighbours in ((layers, above), (layers[::-1], below)):
        for sign in (1, -1):
            mirrored = [layer[::sign] for layer in ordered]
            packed = _packed(mirrored, _columns(mirrored, neighbours, sign))
            middle = (min(packed.values()) + max(packed.values())) / 2
            layouts.append({slot: sign * (x - middle) for slot, x in packed.items()})
    slots = list(layouts[0])
    for slot in slots:
        slot.x = sum(sorted(layout[slot] for layout in layouts)[1:3]) / 2
    left = min(slot.x - slot.width / 2 for slot in slots)
    for slot in slots:
        slot.x -= left
    return max(slot.x + slot.width / 2 for slot in slots)


def _columns(layers: Layers, neighbours: Neighbours, sign: int) -> dict[Slot, Slot]:
    """Align each slot with a median neighbour, unless that crosses a column. Maps each slot to its column's first."""
    heads = {slot: slot for slot in layers[0]}
    for layer in layers[1:]:
        limits, limit = {}, math.inf
        for slot in reversed(layer):  # long lines have the right of way
            if _passes(slot) and len(near := neighbours(slot)) == 1 and _passes(near[0]):
                limits[slot] = math.inf
                limit = sign * near[0].position
            else:
                limits[slot] = limit
        taken = -math.inf
        for slot in layer:
            heads[slot] = slot
            near = sorted(neighbours(slot), key=lambda neighbour: sign * neighbour.position)
            for median in near[(len(near) - 1) // 2 : len(near) // 2 + 1]:
                if taken < sign * median.position < limits[slot]:
                    heads[slot] = heads[median]
                    taken = sign * median.position
                    break
    return heads


def _passes(slot: Slot) -> bool:
    """Whether a slot is the inner part of a long line: neither it nor the slot above it is a box."""
    return not slot.box and not slot.above[0].box


def _packed(layers: Layers, heads: dict[Slot, Slot]) -> dict[Slot, float]:
    """Push all columns to one side, then draw each back to its neighbours on the other."""
    before: dict[Slot, list[Slot]] = {head: [] for head in heads.values()}
    after: dict[Slot, dict[Slot, float]] = defaultdict(dict)
    for layer in layers:
        for first, second in pairwise(layer):
            distance = (first.width + second.width) / 2 + (_BOX_GAP if first.box or second.box else _LINE_GAP)
            left, right = heads[first], heads[second]
            before[right].append(left)
            after[left][right] = max(distance, after[left].get(right, 0))
    xs: dict[Slot, float] = {}
    for head in TopologicalSorter(before).static_order():
        xs[head] = max((xs[left] + after[left][head] for left in before[head]), default=0)
    for head in reversed(xs):
        xs[head] = min((xs[right] - distance for right, distance in after[head].items()), default=xs[head])
    return {slot: xs[head] for slot, head in heads.items()}


def _place_down(layers: Layers) -> float:
    """Give each slot its `y`, and return the height.

    Lines bend only between layers, so those gaps grow with the widest bend.
    """
    top = 0.0
    for layer in layers:
        if shifts := [abs(slot.x - upper.x) for slot in layer for upper in slot.above]:
            top += min(_LEAST_DROP + 1.6 * math.sqrt(max(shifts)), _MOST_DROP)
        height = max((slot.height for slot in layer), default=0)
        for slot in layer:
            slot.y = top + height / 2
        top += height
    return top
