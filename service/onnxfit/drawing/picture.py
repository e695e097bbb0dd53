"""A graph to draw, as boxes and edges without coordinates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum

INK, FAINT_INK, LINE, PAPER = "#1c2430", "#556070", "#8590a0", "#ffffff"


class Tone(Enum):
    """A box's colours."""

    GREY = "#f3f5f7", "#a9b2bf"
    BLUE = "#e3eefc", "#6c9bd9"
    GREEN = "#e2f4e8", "#62ad7d"
    AMBER = "#fdf1dc", "#d9a548"
    VIOLET = "#efe9fb", "#9d85d6"

    def __init__(self, fill: str, border: str) -> None:
        self.fill, self.border = fill, border


@dataclass(eq=False)
class Box:
    """A node of the drawing. Boxes are compared by identity."""

    title: str
    lines: Sequence[str] = ()
    tone: Tone = Tone.GREY
    terminal: bool = False  # where the flow begins or ends
    tooltip: str = ""
    insets: Sequence["Picture"] = ()  # drawn inside it


@dataclass(frozen=True)
class Edge:
    """An arrow from one box to another."""

    source: Box
    target: Box
    label: str = ""


@dataclass(eq=False)
class Picture:
    """A graph of boxes. Any text in it is safe, as the writers escape it.

    Its edges join its own boxes, never those of an inset, and form no cycle.
    """

    title: str
    boxes: list[Box] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)

    def walk(self) -> Iterator[Box]:
        """Every box, those of insets included."""
        for box in self.boxes:
            yield box
            for inset in box.insets:
                yield from inset.walk()
