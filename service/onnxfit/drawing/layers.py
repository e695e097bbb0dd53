"""The first half of a layered layout: the layer of each thing, and the order within each layer.

Boxes take the even layers, and the edges' labels the odd ones, so nothing can cover a label. Edges that share their
source and label run as one line until they part: a mask that feeds every block of a transformer costs one line.
"""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from onnxfit.drawing.picture import Box, Edge
from onnxfit.errors import InvalidInput

MOST_SLOTS = 150_000
_SWEEPS = 8


class TooLargeToDraw(InvalidInput):
    """A graph passes the limits of the SVG layout."""

    code = "too_large_to_draw"

    def __init__(self, why: str) -> None:
        super().__init__(f"The graph is too large for SVG: {why}. Ask for it as DOT, and draw that with Graphviz.")


@dataclass(eq=False, slots=True)
class Slot:
    """A place in a layer: for a box, for a label, or for a line that only passes through."""

    layer: int
    box: Box | None = None
    label: str = ""
    above: list["Slot"] = field(default_factory=list)
    below: list["Slot"] = field(default_factory=list)
    position: int = 0  # within its layer
    width: float = 0
    height: float = 0
    x: float = 0  # of its middle
    y: float = 0


Layers = list[list[Slot]]
Neighbours = Callable[[Slot], list[Slot]]


def above(slot: Slot) -> list[Slot]:
    return slot.above


def below(slot: Slot) -> list[Slot]:
    return slot.below


def layered(edges: Sequence[Edge]) -> Layers:
    """Arrange the edges' boxes in layers from top to bottom, each in an order with few crossings."""
    slots = {box: Slot(2 * rank, box) for box, rank in _ranks(edges).items()}
    _join(slots, edges)
    return _untangled(_depth_first([slot for slot in slots.values() if not slot.below]))


def _ranks(edges: Sequence[Edge]) -> dict[Box, int]:
    """Give each box a rank below all of its sources."""
    sources: dict[Box, list[Box]] = defaultdict(list)
    targets: dict[Box, list[Box]] = defaultdict(list)
    for edge in edges:
        sources[edge.target].append(edge.source)
        targets[edge.source].append(edge.target)
    ranks: dict[Box, int] = {}
    for box in TopologicalSorter(sources).static_order():
        ranks[box] = max((ranks[source] + 1 for source in sources[box]), default=0)
    for box in reversed(ranks):  # a side branch sinks to where it is used, unless that makes more lines longer
        if targets[box] and len(set(sources[box])) <= 1:
            ranks[box] = min(ranks[target] for target in targets[box]) - 1
    return ranks


def _join(slots: dict[Box, Slot], edges: Sequence[Edge]) -> None:
    """Link the boxes' slots, with a new slot in each layer that an edge passes through."""
    lines: dict[tuple[Box, str], list[Slot]] = {}
    count = len(slots)
    for edge in edges:
        source, target = slots[edge.source], slots[edge.target]
        line = lines.setdefault((edge.source, edge.label), [source])
        for layer in range(line[-1].layer + 1, target.layer):
            line.append(Slot(layer, label=edge.label if len(line) == 1 else ""))
            _link(line[-2], line[-1])
            count += 1
        if count > MOST_SLOTS:
            raise TooLargeToDraw(f"its edges cross the layers of the drawing more than {MOST_SLOTS:,} times")
        _link(line[target.layer - source.layer - 1], target)


def _link(upper: Slot, lower: Slot) -> None:
    upper.below.append(lower)
    lower.above.append(upper)


def _depth_first(ends: list[Slot]) -> Layers:
    """Make a first order, in which a tree has no crossings and a box's sources stand in the order of its edges."""
    layers: Layers = [[] for _ in range(max((slot.layer + 1 for slot in ends), default=0))]
    pending = sorted(ends, key=lambda slot: slot.layer)
    seen = set()
    while pending:
        if (slot := pending.pop()) not in seen:
            seen.add(slot)
            slot.position = len(layers[slot.layer])
            layers[slot.layer].append(slot)
            pending += reversed(slot.above)
    return layers


def _untangled(layers: Layers) -> Layers:
    """Reduce crossings by the barycentre method: sweep down and up, and keep the order that crosses least."""
    best, fewest = [*map(list, layers)], _crossings(layers)
    for sweep in range(_SWEEPS):
        if not fewest:
            break
        if sweep % 2:
            for layer in reversed(layers):
                _sort(layer, below)
        else:
            for layer in layers:
                _sort(layer, above)
        if (crossings := _crossings(layers)) < fewest:
            best, fewest = [*map(list, layers)], crossings
    for layer in best:
        _number(layer)
    return best


def _sort(layer: list[Slot], neighbours: Neighbours) -> None:
    """Sort a layer by the mean position of each slot's neighbours. Slots with none on that side stay where they are."""
    means = {}
    for slot in layer:
        if near := neighbours(slot):
            means[slot] = sum(neighbour.position for neighbour in near) / len(near)
    moved = iter(sorted(means, key=means.__getitem__))
    layer[:] = [next(moved) if slot in means else slot for slot in layer]
    _number(layer)


def _number(layer: list[Slot]) -> None:
    for position, slot in enumerate(layer):
        slot.position = position


def _crossings(layers: Layers) -> int:
    """Count the pairs of lines that cross between neighbouring layers."""
    count = 0
    for layer in layers:
        ends: list[int] = []
        for slot in layer:
            for end in sorted(each.position for each in slot.below):
                count += len(ends) - bisect_right(ends, end)
                insort(ends, end)
    return count
