"""What a forecaster's result adds to its scores: those of repeating the last value, and forecasts to plot."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice, pairwise

import numpy as np
from torch import Tensor

from onnxfit.data.binding import columns_of
from onnxfit.data.columns import ColumnDataset
from onnxfit.data.feeds import Binding, RowFeed
from onnxfit.data.lazy import Array
from onnxfit.data.windows.columns import StepByStepFeed, WindowColumn, Windows, windows_in
from onnxfit.data.windows.runs import cells_of
from onnxfit.planning.examples import Examples
from onnxfit.planning.metrics import ReportedMetric
from onnxfit.runtime.values import from_numpy
from onnxfit.schemas.descriptions import Forecast, Notice, Scores
from onnxfit.spec import JobSpec
from onnxfit.training.evaluation.scoring import Measurement, Scorer
from onnxfit.training.objective.forward import Network

_NUMBERS_AT_ONCE = 2**18
_MOST_PLOTS, _STEPS_PLOTTED = 4, 200


@dataclass(frozen=True)
class _LastValueFeed:
    """Feeds each target's last value, laid out as the `target` of a loss is."""

    target: RowFeed

    def take(self, dataset: ColumnDataset, rows: Array) -> Array:
        windowed = {name: each for name, each in dataset.columns.items() if isinstance(each, WindowColumn)}
        unchanged = ColumnDataset({name: each.repeating_the_last_value() for name, each in windowed.items()})
        return self.target.take(unchanged, rows)


def forecast_windows(examples: Examples) -> Windows | None:
    """The windows that these examples are, if each loss compares an output with their next numbers."""
    return windows_in(examples.dataset) if all(term.is_regression for term in examples.terms) else None


def last_value_scores(spec: JobSpec, reported: dict[str, ReportedMetric], examples: Examples) -> Scores | None:
    """Score the forecast that each target stays as it last was. Returns None for any other job."""
    if not (windows := forecast_windows(examples)):
        return None
    feeds = {term.reading.name: _LastValueFeed(term.target) for term in examples.terms if term.target}
    naive = replace(examples, binding=Binding(feeds, {}, {}, None))

    def repeat(inputs: Mapping[str, Array], rows: int) -> Mapping[str, Tensor]:
        return {name: from_numpy(values) for name, values in inputs.items()}

    scorer = Scorer(spec, reported, naive)
    steps_at_once = _NUMBERS_AT_ONCE // (windows.horizon * spec.batch_size * spec.accumulation)
    scorer.add_unchecked(repeat, naive, max(1, steps_at_once))
    return scorer.measured().finite_scores()


def behind_the_last_value(measured: Measurement, last_value: Scores | None) -> list[Notice]:
    """Warn of a model that forecasts no better than repeating the last value does."""
    if last_value is None or last_value.loss is None or measured.scores["loss"] < last_value.loss:
        return []
    detail = (
        f"The loss is {measured.scores['loss']:.4g}, and that of repeating the last value {last_value.loss:.4g}. "
        "Check that the columns have the order and the scaling that the model was made for, or add rows."
    )
    return [Notice(code="no_better_than_last_value", detail=detail)]


def sample_forecasts(spec: JobSpec, network: Network, examples: Examples) -> list[Forecast] | None:
    """Forecast the latest steps of the first few series, for the first loss's targets."""
    if not (windows := forecast_windows(examples)):
        return None
    bounds = np.unique(np.searchsorted(examples.rows, windows.series_bounds))
    by_series = (examples.rows[start:end] for start, end in pairwise(bounds))
    forecasts = (each for rows in by_series for each in _forecasts(spec, network, examples, windows, rows))
    return list(islice(forecasts, _MOST_PLOTS))


def _forecasts(
    spec: JobSpec, network: Network, examples: Examples, windows: Windows, rows: Array
) -> Iterator[Forecast]:
    """Yield a forecast of each target, from windows of one series whose horizons follow each other."""
    assert spec.window
    term, horizon = examples.terms[0], windows.horizon
    apart = math.ceil(horizon / windows.stride)
    rows = rows[::-apart][: max(1, _STEPS_PLOTTED // horizon)][::-1]
    scorer = Scorer(spec, {}, examples)
    batches = replace(examples, rows=rows).in_order(spec.batch_size)
    outputs = np.concatenate([scorer.outputs(network, examples, arrays)[term.name] for arrays in batches])

    targets = columns_of(term.spec.target)
    if isinstance(term.target, StepByStepFeed):
        outputs = outputs.reshape(len(rows), horizon, -1).swapaxes(1, 2)
    outputs = outputs.reshape(len(rows), len(targets), horizon)
    table, table_rows = windows.table, windows.table_rows(rows, np.arange(horizon)).reshape(-1)
    times = cells_of(table, columns_of(spec.window.order_by), table_rows) or [f"row {row + 1}" for row in table_rows]
    series = cells_of(table, columns_of(spec.window.series), table_rows[:1])
    for place, name in enumerate(targets):
        yield Forecast(
            series=series[0] if series else None,
            target=name,
            times=times,
            true=_rounded(table.columns[name][table_rows]),
            predicted=_rounded(outputs[:, place].reshape(-1)),
        )


def _rounded(values: Array) -> list[float | None]:
    return [float(f"{value:.7g}") if math.isfinite(value) else None for value in values.astype(np.float64).tolist()]
