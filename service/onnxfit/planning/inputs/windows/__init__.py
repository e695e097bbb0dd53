"""Prepares a long table for a forecaster: its windows become the job's rows.

The dataset that results has a column for each of the model's inputs, and one for each target under the target's own
name. An input's column never has a target's steps of the horizon.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfit.data.binding import Source, bind, columns_of, expand_patterns, find_column
from onnxfit.data.casts import check_cast, numpy_dtype
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import Array, Column, RowSubset
from onnxfit.data.windows.columns import WindowColumn, Windows
from onnxfit.data.windows.runs import Runs, without_rows
from onnxfit.errors import InvalidSpec, listed
from onnxfit.graph.files import OnnxFile
from onnxfit.graph.interface import imputed_inputs, inputs_of, sequence_first_inputs
from onnxfit.planning.inputs.kinds.base import Preparation, Prepared
from onnxfit.planning.inputs.missing import rows_to_drop
from onnxfit.planning.inputs.roles import NO_TARGET, ColumnRoles
from onnxfit.planning.inputs.spelling import settle_spelling
from onnxfit.planning.inputs.windows.features import Features
from onnxfit.planning.inputs.windows.horizon import declared_shape, forecast_output, horizon_of, observed_horizon
from onnxfit.planning.inputs.windows.layouts import Layout, LayoutChooser
from onnxfit.planning.inputs.windows.leaks import refuse_shifted_targets, refuse_targets_ahead
from onnxfit.planning.inputs.windows.notices import no_windows, on_gaps, on_guesses
from onnxfit.planning.inputs.windows.ordering import sort_table, with_ordering
from onnxfit.planning.state_pairs import ZEROS, is_named_like_a_state, state_pairs
from onnxfit.schemas.descriptions import Notice, TensorInfo
from onnxfit.spec import Constant, JobSpec, Window

_INPUT = "window::"  # before an input's name, for its column
_OBSERVED = re.compile(r"observed_(mask|indicator)")  # of Hugging Face's forecasters. A window lacks no value.


def prepare_windows(job: Preparation, table: ColumnDataset) -> Prepared:
    """Cut a table into the windows of the job's `window`, and fill in what that leaves open."""
    spec, model = job.spec, job.model
    assert spec.window
    _refuse_what_has_no_steps(spec, table)
    window, runs = sort_table(with_ordering(spec.window, table, [*spec.ignore, *columns_of(spec.target)]), table, job)
    spec, roles = _with_target(spec.model_copy(update={"window": window}), model, table)
    table, warnings = settle_spelling(table, roles, spec, [])
    targets = list(dict.fromkeys(name for each in roles.loss_targets for name in columns_of(each)))
    features = Features(
        table, runs, _usable(window, roles, table), targets, roles.ignored, columns_of(window.order_by)[1:]
    )

    output = forecast_output(spec, model)
    predicted = [table.columns[name] for name in columns_of(roles.loss_targets[0])]
    state = _state_inputs(spec, model)
    given = _given_inputs(spec, roles, table, state)
    constants = {name: source for name, source in given.items() if isinstance(source, Constant)}
    fed = [info for info in inputs_of(model) if info.name not in constants]
    if not fed:
        raise InvalidSpec("No column feeds the model. Bind at least one of its inputs to a column with `inputs`.")
    needed = model.program.graph.pruned([output.name]).inputs
    shape = declared_shape(output, model) if predicted else None
    if shape is not None and len(fed) > 1:  # the horizon shows which of them are known ahead
        window = window.model_copy(update={"horizon": horizon_of(shape, output, predicted, spec, model)})
    layouts = LayoutChooser(model, features, given, window, bool(state)).choose(fed, needed)
    refuse_targets_ahead(layouts, targets)
    sources = {name: _INPUT + name for name in layouts} | constants

    runs, dropped = _without_missing(job, table, runs, layouts, roles, window)
    horizon = window.horizon
    if (shape is None and not horizon) or (predicted and _may_have_an_output_for_each_step(layouts, shape)):
        ahead = max([1, *(layout.steps for layout in layouts.values() if layout.is_future)])
        trial = _input_columns(_windows(table, runs, layouts, window, ahead), layouts, fed, window)
        binding = bind(inputs_of(model), sources, trial, (), sequence_first_inputs(model.program))
        horizon = observed_horizon(output, predicted, spec, model, binding, trial)
    elif shape is not None:
        horizon = horizon_of(shape, output, predicted, spec, model)
    window = window.model_copy(update={"horizon": horizon})
    windows = _windows(table, runs, layouts, window, window.horizon or 1)
    refuse_shifted_targets({name: each for name, each in layouts.items() if name not in given}, targets, windows)
    for_inputs = _input_columns(windows, layouts, fed, window)
    dataset = ColumnDataset(for_inputs.columns | _other_columns(windows, roles, targets))

    future = [name for name, layout in layouts.items() if layout.is_future]
    window = window.model_copy(update={"length": windows.length, "future": future})
    inputs: dict[str, Source] = {name: _as_a_source(layout.columns) for name, layout in layouts.items()}
    warnings = (*warnings, *dropped, *on_gaps(windows, window), *on_guesses(layouts, given, features))
    roles = replace(roles, given_inputs=sources)
    return Prepared(
        spec.model_copy(update={"window": window, "inputs": inputs | constants}), dataset, roles, {}, warnings
    )


def _refuse_what_has_no_steps(spec: JobSpec, table: ColumnDataset) -> None:
    if spec.preprocess or table.parts is not None:
        raise InvalidSpec("`window` takes a table of numbers, so it cannot go with `preprocess`, images or audio.")
    if spec.preserve and spec.preserve.dataset_id:
        raise InvalidSpec("`window` cannot go with `preserve.dataset_id`. Put the old rows into the same table.")
    ignored = {find_column(table, name, "ignore") for name in spec.ignore}
    for name, column in table.columns.items():
        if name not in ignored and (column.size != len(column) or column.dtype.kind == "O"):
            raise InvalidSpec(
                f"`window` needs one value in each cell, but the column {name!r} holds arrays or files. If the rows "
                "are windows already, leave `window` out. Otherwise `ignore` the column.",
                "shape_mismatch",
            )


def _with_target(spec: JobSpec, model: OnnxFile, table: ColumnDataset) -> tuple[JobSpec, ColumnRoles]:
    """Settle the columns' roles. With no target named, a model may plainly forecast every column of numbers."""
    assert spec.window
    roles = ColumnRoles.of(spec, model, table)
    if all(roles.loss_targets):
        return spec, roles
    numbers = [name for name in _usable(spec.window, roles, table) if table.columns[name].dtype.kind != "U"]
    numbers = [name for name in numbers if name not in columns_of(spec.window.order_by)]
    shape = declared_shape(forecast_output(spec, model), model) or ()
    if len(numbers) != 1 and not (len(shape) == 2 and len(numbers) in shape):
        raise InvalidSpec(f"{NO_TARGET} The dataset has {listed(table.columns, 30)}.", "unknown_column")
    spec = spec.model_copy(update={"target": _as_a_source(numbers)})
    return spec, ColumnRoles.of(spec, model, table)


def _usable(window: Window, roles: ColumnRoles, table: ColumnDataset) -> list[str]:
    """The columns that may feed the model unasked. Those of the target are among them."""
    targets = {name for each in roles.loss_targets for name in columns_of(each)}
    placing = {*columns_of(window.order_by)[:1], *columns_of(window.series)}
    others = ((placing | roles.reserved | roles.dates) - targets) | roles.ignored
    return [name for name in table.columns if name not in others]


def _state_inputs(spec: JobSpec, model: OnnxFile) -> list[str]:
    """The inputs that start from zeros. A column of a long table is no state, even if it is called `h` or `c`."""
    pairs = state_pairs(spec, model, ColumnDataset({}))
    return [name for name in pairs if spec.state or is_named_like_a_state(name)]


def _given_inputs(spec: JobSpec, roles: ColumnRoles, table: ColumnDataset, state: list[str]) -> dict[str, Source]:
    """The spec's `inputs` by each input's own name, with the columns spelt as in the table, and the plain constants."""
    names = roles.model.program.graph.inputs
    given: dict[str, Source] = {name: Constant(value=1) for name in names if _OBSERVED.search(name)}
    given |= dict.fromkeys(state, ZEROS)
    for name, source in expand_patterns(names, spec.inputs).items():
        columns = [find_column(table, column, "inputs") for column in columns_of(source)]
        if both := roles.ignored.intersection(columns):
            raise InvalidSpec(f"The column {listed(both)} is in both `inputs` and `ignore`.")
        given[name] = columns or source
    return given


def _may_have_an_output_for_each_step(layouts: Mapping[str, Layout], declared: tuple[int, ...] | None) -> bool:
    main = next(iter(layouts.values()))
    if main.is_stepped or any(layout.is_future for layout in layouts.values()):
        return False
    return declared is None or main.steps in declared


def _without_missing(
    job: Preparation,
    table: ColumnDataset,
    runs: Runs,
    layouts: Mapping[str, Layout],
    roles: ColumnRoles,
    window: Window,
) -> tuple[Runs, tuple[Notice, ...]]:
    """Refuse the rows that lack a value in use, or make a gap of each. Then check the values that are left."""
    imputed = imputed_inputs(job.model.program)
    in_use = {column for name, layout in layouts.items() if name not in imputed for column in layout.columns}
    in_use.update(roles.reserved, columns_of(window.order_by), columns_of(window.series))
    lacking, warnings = rows_to_drop({name: each for name, each in table.columns.items() if name in in_use}, job)
    for info in inputs_of(job.model):
        for name in layouts[info.name].columns if info.name in layouts else ():
            _check_values(name, table.columns[name], lacking, numpy_dtype(info.dtype), f"the input {info.name!r}")
    for name in sorted(roles.reserved):
        if table.columns[name].dtype.kind == "f":
            _check_values(name, table.columns[name], lacking, np.dtype(np.float32), "the loss")
    return without_rows(runs, lacking), warnings


def _check_values(name: str, column: Column, lacking: Array, dtype: np.dtype[Any], taker: str) -> None:
    if dtype.kind != "f" and lacking.any():  # NaN fits only a float
        column = RowSubset(column, np.flatnonzero(~lacking))
    check_cast(name, column, dtype, taker, allow_missing=True)


def _windows(table: ColumnDataset, runs: Runs, layouts: Mapping[str, Layout], window: Window, horizon: int) -> Windows:
    """Make the windows, with as long a past as any input takes. Refuses a table that has room for none."""
    length = max(1, *(each.steps - horizon * each.is_future for each in layouts.values()))
    if window.length not in (None, length):
        detail = f"`window.length` is {window.length:,}, but the model's input {next(iter(layouts))!r} takes"
        raise InvalidSpec(f"{detail} {length:,} steps.", "shape_mismatch")
    windows = Windows(table, runs, length, horizon, window.stride)
    if not len(windows):
        raise no_windows(windows, window)
    return windows


def _input_columns(
    windows: Windows, layouts: Mapping[str, Layout], inputs: list[TensorInfo], window: Window
) -> ColumnDataset:
    columns: dict[str, Column] = {}
    for info in inputs:
        if layout := layouts.get(info.name):
            offsets, dtype = layout.offsets(windows.horizon), numpy_dtype(info.dtype)
            column = WindowColumn(windows, layout.columns, offsets, layout.row_shape, dtype, layout.axes.features_first)
            if layout.axes.is_flat and not layout.is_future:
                column = column.in_order(bool(window.newest_first), bool(window.by_column))
            columns[_INPUT + info.name] = column
    return ColumnDataset(columns)


def _other_columns(windows: Windows, roles: ColumnRoles, targets: list[str]) -> dict[str, Column]:
    """Each target over the horizon, and a window's weight or group as they are at the horizon's first step."""
    columns: dict[str, Column] = {}
    for name in sorted(roles.reserved):
        steps = windows.horizon if name in targets else 1
        shape = (steps,) if steps > 1 else ()
        columns[name] = WindowColumn(windows, [name], np.arange(steps), shape, windows.table.columns[name].dtype)
    return columns


def _as_a_source(columns: list[str]) -> str | list[str]:
    return columns[0] if len(columns) == 1 else columns
