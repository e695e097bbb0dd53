"""The stored form of a clip's spans of time: a list in JSON, in which each has a start, an end and a label."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from onnxfit.data.columns import RaggedSource
from onnxfit.data.lazy import FileColumn

KIND = "spans"
LEEWAY = 0.1  # seconds by which a time may lie after its clip's end, since times are rounded
UNITS_OF_TIMES = "Times are in seconds, unless they have names such as `start_ms` or `start_sample`."
_MOST_SHOWN = 5


class Span(NamedTuple):
    """A stretch of a clip, in seconds from its start."""

    start: float
    end: float
    label: str  # empty if it has none


def spans_column(name: str, by_row: Iterable[list[Span]]) -> RaggedSource:
    """Make a column of each row's spans. A row with none is not a missing value."""
    cells = [json.dumps(sorted(own)).encode() for own in by_row]
    return RaggedSource(name, KIND, np.cumsum([0, *map(len, cells)]), cells, {"shape": [None, 3]})


def unpack(stored: bytes) -> list[Span]:
    return [Span(*fields) for fields in json.loads(stored or b"[]")]


def census(column: FileColumn) -> tuple[list[str], list[int], list[int]]:
    """List the labels in sorted order, with how many rows and how many spans have each."""
    rows: Counter[str] = Counter()
    spans: Counter[str] = Counter()
    for row in range(len(column)):
        labels = [span.label for span in unpack(column[row]) if span.label]
        rows.update(set(labels))
        spans.update(labels)
    names = sorted(spans)
    return names, [rows[name] for name in names], [spans[name] for name in names]


def in_words(spans: list[Span]) -> str:
    """Describe a clip's spans for a preview."""
    shown = [f"{span.start:g} to {span.end:g} s {span.label}".strip() for span in spans[:_MOST_SHOWN]]
    if len(spans) > _MOST_SHOWN:
        shown.append(f"and {len(spans) - _MOST_SHOWN:,} more")
    return ", ".join(shown) or "no spans"
