"""Finds the tables of boxes and scores among a decoder's values."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxfit.data.binding import columns_of
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.detectors.tables import Table
from onnxfit.spec import Loss
from onnxfit.spec.detectors import DetectorLayout
from onnxfit.targets.detectors.box_formats import with_format
from onnxfit.targets.detectors.probe import DecoderProbe

ScoreActivation = Literal["sigmoid", "softmax", "none"]
_BOXES, _OBJECTNESS = re.compile(r"box|loc|reg", re.IGNORECASE), re.compile(r"obj", re.IGNORECASE)
SCORES = re.compile(r"score|logit|cls|class|conf|prob", re.IGNORECASE)
_LEAST_OF_A_BOX = 0.2  # for the largest of its four numbers


@dataclass(frozen=True)
class Level:
    """Boxes, and the scores of the same candidates. Most files join all their feature maps into one level."""

    boxes: Table
    scores: Table
    activation: ScoreActivation
    objectness: Table | None = None  # if it is a value of its own


class LevelFinder:
    """Looks for a loss's `boxes` and `scores` among the values that it names, or else among all."""

    def __init__(self, probe: DecoderProbe, loss: Loss, layout: DetectorLayout, size: tuple[int, int]) -> None:
        self._probe, self._layout, self._size = probe, layout, size
        self._outputs = probe.program.graph.outputs
        self._named_boxes, self._named_scores = columns_of(loss.boxes), columns_of(loss.scores)
        if unknown := [name for name in (*self._named_boxes, *self._named_scores) if name not in probe.real]:
            raise InvalidSpec(
                f"The model has no float tensor {listed(unknown)} between its last layers and any NMS. Leave `boxes` "
                "and `scores` out to have them found.",
                "unknown_output",
            )

    def decoded(self) -> list[Level]:
        """The levels whose boxes the file decodes itself."""
        tables = [table for table in self._box_tables(list(self._probe.real)) if self._is_decoded(table)]
        if tables and all(map(self._probe.is_of_queries, tables)):
            # Each layer of a decoder may refine the boxes, so the latest are taken.
            tables.sort(key=self._rank_in_a_set)
            return self._levels(tables[::-1])[:1]
        # The earliest are taken among inner values, since later ones may be clipped, which stops a gradient.
        tables.sort(key=lambda table: (table.value not in self._outputs, not self._has_a_boxes_name(table)))
        tables.sort(key=lambda table: -table.candidates)
        return self._levels(tables)

    def offsets(self) -> list[Level]:
        """The levels whose boxes the file leaves to its callers to decode."""
        tables = [self._by_anchor(table) for table in self._box_tables(self._outputs) if self._are_offsets(table)]
        tables.sort(key=lambda table: (table.width != 4, not self._has_a_boxes_name(table)))
        levels = self._levels([self._probe.raw(table) for table in tables])
        return sorted(levels, key=lambda level: -level.boxes.candidates)

    def _box_tables(self, usual: list[str]) -> list[Table]:
        """The first four columns of each table that could hold boxes."""
        tables = self._probe.tables(self._named_boxes or usual)
        wide = [table for table in tables if table.width >= 4 and table.candidates >= self._cells_behind(table) > 1]
        return [table.only(0, 4) for table in wide if self._activated(table)[1] != "softmax"]

    def _cells_behind(self, table: Table) -> int:
        """How many cells or queries a table's layers have. Each has at least one candidate."""
        return sum({self._probe.cells(layer) for layer in self._probe.layers_behind(table.value)})

    def _has_a_boxes_name(self, table: Table) -> bool:
        return table.value in self._outputs and bool(_BOXES.search(table.value))

    def _rank_in_a_set(self, table: Table) -> tuple[bool, ...]:
        """The sigmoids of four classes look like boxes, except that most are near 0 on a real image."""
        is_spread = bool(np.median(table.take(self._probe.real[table.value]).max(axis=1)) > _LEAST_OF_A_BOX)
        is_one_set = table.candidates == self._cells_behind(table)
        return self._has_a_boxes_name(table), is_one_set, is_spread, table.value in self._outputs

    def _is_decoded(self, table: Table) -> bool:
        if self._named_boxes and self._layout.box_format and self._layout.units:
            return True
        anchors = table.take(self._probe.at_zero[table.value])
        # A set's queries all have one anchor, but so would any scores.
        are_alike = 2 * len(np.unique(anchors, axis=0)) < self._cells_behind(table)
        if are_alike and not (self._probe.is_of_queries(table) and table.width == 4):
            return False
        return with_format(self._layout, table, self._probe, self._size) is not None

    def _are_offsets(self, table: Table) -> bool:
        layers = self._probe.layers_behind(table.value)
        if not all(layer.has_cells for layer in layers) or table.take(self._probe.raw_at_zero[table.value]).any():
            return False
        if (sources := self._probe.sources(table)) is None:  # they are scaled
            return table.width == 4
        cells = np.array([self._probe.cells(layer) for layer in self._probe.decoder.layers])
        places = sources[1] % cells[sources[0]]
        return bool((places == places[:, :1]).all())  # a box's four numbers come from one cell

    def _by_anchor(self, table: Table) -> Table:
        """Split the columns of a feature map that has several anchors' boxes and scores side by side."""
        anchors = len(self._layout.anchor_sizes[0]) if self._layout.anchor_sizes else 1
        if table.candidates != self._cells_behind(table) or table.width % anchors:
            return table
        return replace(table, outer=table.outer * anchors, width=table.width // anchors)

    def _levels(self, boxes: list[Table]) -> list[Level]:
        """Give these boxes their scores, in order. Boxes from layers that an earlier level has are passed over."""
        levels: list[Level] = []
        taken: set[str] = set()
        for table in boxes:
            layers = {layer.result for layer in self._probe.layers_behind(table.value)}
            is_repeated = any(level.boxes.candidates == table.candidates for level in levels)
            if taken.isdisjoint(layers) and not is_repeated and (level := self._with_scores(table)):
                levels.append(level)
                taken |= layers
                taken.update(layer.result for layer in self._probe.layers_behind(level.scores.value))
        return levels

    def _with_scores(self, boxes: Table) -> Level | None:
        """Choose the best scores for these boxes: activated rather than raw ones, and then the most."""
        levels = []
        for table in self._score_tables(boxes):
            scores, activation = self._activated(table)
            if activation != "none" or self._could_be_logits(scores, boxes):
                levels.append(Level(boxes, self._probe.raw(scores), activation))
        own = [level for level in levels if self._is_objectness(level.scores)]
        levels = [level for level in levels if level not in own]
        if not levels:
            return None
        if self._probe.is_of_queries(boxes):
            # Columns that lie apart would be the stacked layers of its decoder.
            levels = [level for level in levels[::-1] if level.scores.inner == 1] or levels

        def rank(level: Level) -> tuple[int, ...]:
            name = level.scores.value
            is_named = name in self._outputs and bool(SCORES.search(name))
            return is_named, level.activation != "none", level.scores.count

        return replace(max(levels, key=rank), objectness=own[0].scores if own else None)

    def _score_tables(self, boxes: Table) -> list[Table]:
        """The tables with the boxes' candidates, without any columns that hold boxes."""
        tables = []
        for table in self._probe.tables(self._named_scores or self._probe.real):
            if table.value == boxes.value:
                table = replace(boxes, skipped=())
            if table.candidates != boxes.candidates:
                continue
            has_boxes = table.width >= 4 and self._hold_the_same(table.only(0, 4), boxes)
            tables.append(table.only(4 * has_boxes, table.width))
        return [table for table in tables if table.count]

    def _hold_the_same(self, table: Table, boxes: Table) -> bool:
        """Whether two tables have the same boxes, in any format. If not, a table that has boxes has decoded ones."""
        anchors = table.take(self._probe.at_zero[table.value])
        random = self._probe.at_random
        is_equal = np.array_equal(table.take(random[table.value]), boxes.take(random[boxes.value]))
        return is_equal or not (anchors == anchors[0]).all()

    def _activated(self, table: Table) -> tuple[Table, ScoreActivation]:
        """Narrow a table to its first run of probabilities, if it has any. Others may follow, such as key points."""
        given, raw = (table.take(run[table.value]) for run in (self._probe.at_random, self._probe.raw_at_random))
        powers = np.exp(raw.clip(-30, 30))
        if table.count > 1 and np.allclose(given, powers / powers.sum(axis=1, keepdims=True), atol=1e-4):
            return table, "softmax"
        is_sigmoid = (np.abs(given - powers / (1 + powers)) < 1e-4).all(axis=0) & (given != raw).any(axis=0)
        if not is_sigmoid.any():
            return table, "none"
        first = int(is_sigmoid.argmax())
        count = int(np.append(is_sigmoid[first:], False).argmin())
        return table.only(table.columns[0] + first, table.columns[0] + first + count), "sigmoid"

    def _could_be_logits(self, table: Table, boxes: Table) -> bool:
        """Whether raw numbers are the last layers' own, and no part of the boxes."""
        if self._named_scores:
            return True
        box_layers = self._probe.layers_behind(boxes.value)
        is_apart = not any(layer in box_layers for layer in self._probe.layers_behind(table.value))
        is_raw = np.array_equal(self._probe.at_random[table.value], self._probe.raw_at_random[table.value])
        if table.value in self._outputs:
            return self._probe.sources(table) is not None and (is_raw or table.value == boxes.value)
        return is_apart and is_raw and self._probe.sources(table) is not None

    def _is_objectness(self, table: Table) -> bool:
        return table.width == 1 and table.value in self._outputs and bool(_OBJECTNESS.search(table.value))
