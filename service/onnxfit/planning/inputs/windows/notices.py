"""Tells the user what cutting a table into windows has left out, and what it has guessed."""

from collections.abc import Iterator, Mapping

from onnxfit.data.binding import Source, columns_of
from onnxfit.data.windows.columns import Windows
from onnxfit.data.windows.runs import cells_of
from onnxfit.errors import InvalidSpec, listed
from onnxfit.planning.inputs.windows.features import Features
from onnxfit.planning.inputs.windows.layouts import Layout
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec import Window

_MAX_GAP = "If the series goes on across them, as over holidays or nights, raise `window.max_gap`."


def no_windows(windows: Windows, window: Window) -> InvalidSpec:
    """Explain why a table has room for no window."""
    detail = (
        f"A window takes {windows.length + windows.horizon:,} steps in a row ({windows.length:,} of the past and "
        f"{windows.horizon:,} to predict), but the longest unbroken series has {windows.runs.lengths.max(initial=0):,}."
    )
    if len(windows.runs.gaps):
        detail += f" {_gaps(windows, window)} {_MAX_GAP}"
    return InvalidSpec(detail, "too_few_steps")


def on_gaps(windows: Windows, window: Window) -> Iterator[Notice]:
    """Warn of times that are absent or uneven, and of series that are too short to be used."""
    runs = windows.runs
    if not runs.are_regular:
        detail = (
            f"The times in {listed(columns_of(window.order_by))} come at uneven steps. Each row counts as one step, "
            "and only a pause of 20 usual steps counts as a gap."
        )
        yield Notice(code="steps_uneven", detail=detail)
    if len(runs.gaps):
        detail = f"{_gaps(windows, window)} No window crosses one, which leaves {len(windows):,}. {_MAX_GAP}"
        yield Notice(code="gaps_in_time", detail=detail)
    series = len(set(runs.series.tolist()))
    if unused := series - (len(windows.series_bounds) - 1):
        steps = windows.length + windows.horizon
        detail = f"{unused:,} of {series:,} series are left out, since they do not have {steps:,} steps in a row."
        yield Notice(code="series_too_short", detail=detail)


def on_guesses(layouts: Mapping[str, Layout], given: Mapping[str, Source], features: Features) -> Iterator[Notice]:
    """Warn of the columns that were left out unasked, and of those that were taken to be known ahead."""
    chosen = {name: layout for name, layout in layouts.items() if name not in given}
    used = {
        *features.targets,
        *features.parts_of_the_time,
        *(name for each in layouts.values() for name in each.columns),
    }
    if chosen and (unused := [name for name in features.usable if name not in used]):
        detail = f"The model's shapes leave no room for the columns {listed(unused)}. To choose others, give `inputs`."
        yield Notice(code="columns_unused", detail=detail)
    for name, layout in chosen.items():
        if layout.is_future:
            detail = (
                f"The input {name!r} takes {listed(layout.columns)} over the steps that are predicted. If those are "
                "not known ahead, the scores are too good. Choose its columns with `inputs`."
            )
            yield Notice(code="known_ahead", detail=detail)


def _gaps(windows: Windows, window: Window) -> str:
    runs = windows.runs
    before, after = cells_of(windows.table, columns_of(window.order_by), runs.order[runs.gaps[0] : runs.gaps[0] + 2])
    count = f"{len(runs.gaps):,} gaps" if len(runs.gaps) > 1 else "a gap"
    return f"The table has {count} in time, as between {before!r} and {after!r}."
