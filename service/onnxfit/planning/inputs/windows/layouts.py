"""Settles which columns and which steps each of a forecaster's inputs takes."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxfit.data.binding import Source, columns_of
from onnxfit.data.lazy import Array
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.planning.inputs.windows.axes import Axes, possible_axes
from onnxfit.planning.inputs.windows.features import Features
from onnxfit.schemas.descriptions import TensorInfo
from onnxfit.spec import Window

_PAST = re.compile(r"past|hist|context|enc|lag", re.IGNORECASE)
_KNOWN_AHEAD = re.compile(r"futu?r|(?<!un)known|ahead", re.IGNORECASE)
_FUTURE = re.compile(rf"{_KNOWN_AHEAD.pattern}|horizon|(^|_)dec(oder)?($|_)", re.IGNORECASE)
_STATIC = re.compile(r"static|(^|_)stat($|_)|meta", re.IGNORECASE)
_STATE = re.compile(r"(^|_)([hc]_?(0|in)?|hidden|cell|state)($|_|\d)", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """What one input takes of each window."""

    columns: list[str]
    axes: Axes
    steps: int
    is_future: bool = False  # whether its steps end with the horizon, and not with the past
    is_stepped: bool = False  # whether the model is called for each step in turn

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.axes.row_shape(self.steps, len(self.columns))

    def offsets(self, horizon: int) -> Array:
        """Its steps, counted from a window's first target."""
        end = horizon if self.is_future else 0
        return np.arange(end - self.steps, end)


@dataclass(frozen=True)
class LayoutChooser:
    """Fits a table's columns to a model's inputs. The `given` ones are the spec's, by input."""

    model: OnnxFile
    features: Features
    given: Mapping[str, Source]
    window: Window  # with the horizon, if the model declares it
    has_state: bool

    def choose(self, inputs: list[TensorInfo], needed: list[str]) -> dict[str, Layout]:
        """Lay out each of these inputs that some columns fit, the main one first. Those that are `needed` must fit."""
        if unknown := set(self.window.future or ()).difference(info.name for info in inputs):
            raise InvalidSpec(
                f"`window.future` names {listed(sorted(unknown))}, which no column feeds.", "unknown_input"
            )
        main = min(inputs, key=self._unlikeness_to_the_main)
        others = [info for info in inputs if info is not main]
        taken = {column for info in others for column in self._named(info)}
        first = self._main(main, taken, is_alone=not others)
        layouts = {main.name: first}
        for info in others:
            taken = {column for layout in layouts.values() for column in layout.columns}
            if layout := self._further(info, first.steps, taken):
                layouts[info.name] = layout
            elif info.name in needed:
                raise InvalidSpec(
                    f"Nothing feeds the model's input {info.name!r}, of the shape {info.shape}. In `inputs`, give it "
                    f'some of {listed(self.features.table.columns, 30)}, or a constant such as {{"value": 0}}.',
                    "unbound_input",
                )
        return layouts

    def _unlikeness_to_the_main(self, info: TensorInfo) -> tuple[bool, ...]:
        """A sort key that puts the input first which takes the target's past."""
        has_another_role = self._is_called_future(info) or any(each.search(info.name) for each in (_STATIC, _STATE))
        takes_the_target = not set(self._named(info)).isdisjoint(self.features.targets)
        return has_another_role, not takes_the_target, len(info.shape or "any") < 3, not _PAST.search(info.name)

    def _main(self, info: TensorInfo, taken: set[str], is_alone: bool) -> Layout:
        named, length = self._named(info), self.window.length
        sets = [named] if named else []
        if info.name not in self.given:
            # A table may happen to have a column called like a single input, as one of many.
            unasked = list(self.features.of_the_past(taken))
            sets = unasked + sets if is_alone else sets + unasked
        fitting = list(self._fitting(info, sets, length))
        # Sizes that merely divide are no evidence: 24 numbers are 24 steps of the target, and not 12 of two columns.
        plain = [each for each in fitting if each.columns in (named, self.features.targets) or not _is_packed(each)]
        one_step = [each for each in fitting if each.steps == 1]
        fitting = [each for each in fitting if each.steps == length]
        if not fitting and self.has_state and length and one_step:
            return Layout(one_step[0].columns, Axes([None, None], 0, 1), length, is_stepped=True)
        fitting = fitting or plain
        if self.has_state and not length and fitting and fitting[0].steps == 1:
            raise self._misfit(info, sets[0], is_open=True)
        if not fitting:
            raise self._misfit(info, sets[0], bool(not length and any(self._fitting(info, sets, 1))))
        return replace(fitting[0], is_future=info.name in (self.window.future or ()))

    def _further(self, info: TensorInfo, length: int, taken: set[str]) -> Layout | None:
        """Lay out another input, given the main one's steps. Returns None if nothing shows what it takes."""
        horizon, is_future = self.window.horizon, self._is_called_future(info)
        sets = [named] if (named := self._named(info)) else self._unasked(info, is_future, taken)
        fitting = list(self._fitting(info, sets, horizon if is_future else self.window.length or length))
        if not named:
            usual = (1,) if _STATIC.search(info.name) else (1, length, horizon, length + (horizon or 0))
            fitting = [each for each in fitting if (each.steps in usual or is_future) and not _is_packed(each)]
        if not fitting:
            if named:
                raise self._misfit(info, named, is_future and not horizon, "horizon")
            return None
        layout = fitting[0]
        if self.window.future is None and horizon and not _PAST.search(info.name):
            has_the_horizon = layout.steps in (horizon, length + horizon) and layout.steps not in (1, length)
            is_future |= has_the_horizon and set(layout.columns).isdisjoint(self.features.targets)
        # Columns that merely fit may be measured with the target, and would then give it away.
        if is_future and not (named or self.window.future or _KNOWN_AHEAD.search(info.name)):
            raise InvalidSpec(
                f"The input {info.name!r} seems to take the steps that are predicted, and {listed(layout.columns)} "
                f'would fit it. If that is known ahead, give "inputs": {_as_json(info.name, layout.columns)}. '
                'Otherwise give it other columns, or a constant such as {"value": 0}.',
                "unbound_input",
            )
        return replace(layout, is_future=is_future)

    def _unasked(self, info: TensorInfo, is_future: bool, taken: set[str]) -> list[list[str]]:
        if _STATE.search(info.name):
            return []
        sets = list(self.features.beside_the_target(taken))
        if is_future:
            return sets
        if _STATIC.search(info.name) or len(info.shape or ()) < 3:
            return [*self.features.static(), *sets]
        return sets

    def _named(self, info: TensorInfo) -> list[str]:
        """The columns that the spec gives an input, or else the one that it is called after."""
        if info.name in self.given:
            return columns_of(self.given[info.name])
        return columns_of(self.features.named_like(info.name))

    def _is_called_future(self, info: TensorInfo) -> bool:
        if self.window.future is not None:
            return info.name in self.window.future
        names = [info.name, *(size for size in info.shape or () if isinstance(size, str))]
        return not _PAST.search(info.name) and any(map(_FUTURE.search, names))

    def _fitting(self, info: TensorInfo, sets: Iterable[list[str]], open_steps: int | None) -> Iterator[Layout]:
        for axes in possible_axes(info, self.model):
            for columns in filter(None, sets):
                if steps := axes.steps_for(len(columns), open_steps):
                    yield Layout(columns, axes, steps)

    def _misfit(self, info: TensorInfo, columns: list[str], is_open: bool, field: str = "length") -> InvalidSpec:
        if is_open:
            detail = f"The input {info.name!r} takes any number of steps. Say how many with `window.{field}`."
            return InvalidSpec(detail, "shape_mismatch")
        return InvalidSpec(
            f"The input {info.name!r} has the shape {info.shape}, batch included, which does not fit steps of the "
            f"{len(columns)} columns {listed(columns, 30)}. List its columns in the model's order, as in "
            f'"inputs": {{"{info.name}": […]}}, or leave some out with `ignore`.',
            "shape_mismatch",
        )


def _as_json(name: str, columns: list[str]) -> str:
    return json.dumps({name: columns}, ensure_ascii=False)


def _is_packed(layout: Layout) -> bool:
    """Whether one axis holds several steps of several columns."""
    return layout.axes.is_flat and layout.steps > 1 and len(layout.columns) > 1
