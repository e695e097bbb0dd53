"""Long tables are sorted by their times as people write them, and split only where steps are absent."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from onnxfit.data import dates
from onnxfit.data.columns import open_dataset
from onnxfit.data.lazy import missing_rows
from onnxfit.data.windows.runs import RepeatedTime, find_runs, without_rows
from onnxfit.errors import InvalidSpec

HOURS = pd.date_range("2023-12-20", periods=2000, freq="h")
DAYS = pd.date_range("2019-11-01", periods=800)
MONTHS = pd.date_range("2015-03-01", periods=60, freq="MS")
WEEKS = pd.date_range("2019-06-03", periods=150, freq="W-MON").isocalendar().reset_index(drop=True)
JITTER = pd.to_timedelta(np.random.default_rng(0).uniform(-300, 300, len(HOURS)).round(), "s")


def local(zone, frequency, start="2024-02-01", periods=7000):
    return pd.date_range(start, periods=periods, freq=frequency, tz=zone)


CALENDARS = {
    "hours": {"t": HOURS.strftime("%d.%m.%Y %H:%M")},
    "hours with jitter": {"t": HOURS + JITTER},
    "a date and an hour": {"d": HOURS.strftime("%-m/%-d/%y"), "hr": HOURS.hour},
    "a date and a period": {"d": HOURS.strftime("%Y-%m-%d"), "period": HOURS.hour + 1},
    "a date and a time": {"d": HOURS.strftime("%d %b %Y"), "at": HOURS.strftime("%-I:%M %p")},
    "year, month, day and hour": {"y": HOURS.year, "m": HOURS.month, "d": HOURS.day, "hour": HOURS.hour},
    "days as numbers": {"d": DAYS.strftime("%Y%m%d")},
    "days of the year": {"y": DAYS.year, "d": DAYS.day_of_year},
    "business days": {"d": pd.bdate_range("2024-01-03", periods=200)},
    "Sunday to Thursday": {"d": pd.bdate_range("2024-01-03", periods=200, freq="C", weekmask="Sun Mon Tue Wed Thu")},
    "business days with offsets": {"d": local("Europe/London", "B", periods=300)},
    "hours of business days": {"t": HOURS[HOURS.day_of_week < 5]},
    "weeks": {"year": WEEKS.year, "week": WEEKS.week},
    "months": {"m": MONTHS.strftime("%b-%y")},
    "firsts of months": {"m": MONTHS.strftime("%d/%m/%Y")},
    "firsts of months in America": {"m": MONTHS.strftime("%-m/%-d/%y")},
    "ends of months": {"m": MONTHS + pd.offsets.MonthEnd()},
    "months as numbers": {"m": MONTHS.strftime("%Y%m")},
    "months as fractions": {"m": (MONTHS.year + (MONTHS.month - 1) / 12).to_numpy().round(3)},
    "a year and a month's name": {"y": MONTHS.year, "m": MONTHS.strftime("%B")},
    "a year and a quarter": {"y": MONTHS.year[::3], "q": "Q" + MONTHS.quarter[::3].astype(str)},
    "years": {"y": range(1950, 2020)},
    "seconds since 1970": {"t": 1_700_000_000 + 60 * np.arange(500)},
    "daylight saving with offsets": {"t": local("America/New_York", "h")},
}


def runs_of(bench, table, order_by, series=(), most_absent=0):
    """The runs as lists of the table's index."""
    dataset = open_dataset(bench.read(table.to_csv(index=False).encode()).path)
    runs = find_runs(dataset, list(order_by), list(series), np.zeros(len(table), bool), most_absent)
    return listed(runs, table.index)


def listed(runs, index):
    return [index[runs.order[at : at + size]].tolist() for at, size in zip(runs.starts, runs.lengths, strict=True)]


@pytest.mark.parametrize("name", CALENDARS)
def test_only_an_absent_step_is_a_gap(bench, name):
    table = pd.DataFrame(CALENDARS[name])
    absent = len(table) // 3
    shuffled = table.drop(absent).assign(value=1.5).sample(frac=1, random_state=0)

    assert runs_of(bench, shuffled, table.columns) == [list(range(absent)), list(range(absent + 1, len(table)))]


@pytest.mark.parametrize("zone", ["Europe/Paris", "Europe/Lisbon", "America/Chicago", "Australia/Melbourne"])
@pytest.mark.parametrize(("frequency", "direction"), [("h", 1), ("30min", -1)])
def test_a_local_clock_may_skip_and_repeat_an_hour(bench, zone, frequency, direction):
    times = pd.date_range("2024-03-01", "2024-11-10", freq=frequency, tz=zone).tz_localize(None)
    table = pd.DataFrame({"t": times, "value": 1.5})

    assert runs_of(bench, table[::direction], ["t"]) == [list(range(len(table)))]


def test_an_hour_absent_on_the_night_of_the_change_is_a_gap_if_the_clock_never_goes_back(bench):
    table = pd.DataFrame({"t": pd.date_range("2024-03-01", "2024-11-10", freq="h"), "value": 1.5})

    assert len(runs_of(bench, table[table.t != "2024-03-31 02:00"], ["t"])) == 2


def test_holidays_are_gaps_unless_they_are_allowed(bench):
    table = pd.DataFrame({"d": pd.bdate_range("2024-01-01", periods=100), "value": 1.5}).drop([10, 40, 41])

    assert [len(runs_of(bench, table, ["d"], most_absent=most)) for most in (0, 1, 2)] == [3, 2, 1]


def test_uneven_times_break_only_at_a_long_pause(bench):
    steps = np.random.default_rng(0).exponential(size=500)
    steps[300] = 100

    runs = runs_of(bench, pd.DataFrame({"t": steps.cumsum(), "value": 1.5}), ["t"])

    assert [len(run) for run in runs] == [300, 200]


def test_a_repeated_time_gives_its_rows(bench):
    table = pd.DataFrame({"t": [3, 1, 2, 1, 1], "shop": list("aaaba")})

    with pytest.raises(RepeatedTime) as raised:
        runs_of(bench, table, ["t"], ["shop"])

    assert (raised.value.rows, raised.value.count) == ([1, 4], 1)


def test_with_no_times_each_series_keeps_the_order_of_its_rows(bench):
    table = pd.DataFrame({"shop": list("babab"), "value": 1.5})

    assert runs_of(bench, table, [], ["shop"]) == [[1, 3], [0, 2, 4]]


@pytest.mark.parametrize("seed", range(10))
def test_runs_are_those_that_pandas_finds(bench, seed):
    random = np.random.default_rng(seed)
    full = pd.MultiIndex.from_product([["x", "y"], [7, 30, 200], range(40)], names=["town", "shop", "t"]).to_frame()
    table = full.sample(frac=0.85, random_state=seed).reset_index(drop=True)
    is_left_out = random.random(len(table)) < 0.1
    dataset = open_dataset(bench.read(table.to_csv(index=False).encode()).path)

    runs = without_rows(find_runs(dataset, ["t"], ["town", "shop"], np.zeros(len(table), bool), 0), is_left_out)

    kept = table[~is_left_out].sort_values(["town", "shop", "t"])
    numbers = (kept.groupby(["town", "shop"]).t.diff() != 1).cumsum()
    assert listed(runs, table.index) == [part.index.tolist() for _, part in kept.groupby(numbers)]


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d %H:%M:%S",
        "%d.%m.%Y %H:%M",
        "%-m/%-d/%y %-I:%M %p",
        "%a %b %d %H:%M:%S %Y",
        "%Y%m%dT%H%M",
        "%d/%m/%y",
        "%Y%m%d",
    ],
)
def test_a_long_column_of_dates_is_read_in_blocks_alike(bench, monkeypatch, form):
    cells = HOURS[:900].strftime(form)
    table = pd.DataFrame({"t": cells, "value": 1.5}).sample(frac=1, random_state=0)
    column = open_dataset(bench.read(table.to_csv(index=False).encode()).path).columns["t"]
    monkeypatch.setattr(dates.long_columns, "BLOCK_ROWS", 64)

    seconds = dates.seconds(column, np.arange(len(table)))

    wanted = HOURS[table.index] if "%M" in form else HOURS[table.index].floor("D")
    np.testing.assert_array_equal(seconds, (wanted - pd.Timestamp(0)).total_seconds())


ODD_CELLS = [
    "",
    " ",
    "0",
    "-1",
    "13",
    "53",
    "366",
    "2024",
    "202413",
    "1e300",
    "-inf",
    "nan",
    "Jan",
    "Q5",
    "24:00",
    "7:61",
]
ODD_CELLS += [
    "2024-03-31 02:30",
    "9999-12-31 23:00",
    "0001-01-01",
    "1/2/03",
    "31.12.2024 1:00 CET",
    "x" * 300,
    "\u00e9",
]


@pytest.mark.parametrize("seed", range(40))
def test_any_cells_give_runs_or_a_refusal(bench, seed):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(list(CALENDARS.values())[seed % len(CALENDARS)])[:40].astype(str)
    for _ in range(random.integers(1, 4)):
        table.iat[random.integers(len(table)), random.integers(table.shape[1])] = random.choice(ODD_CELLS)
    order_by = random.permutation(table.columns).tolist()
    dataset = open_dataset(bench.read(table.assign(value=1.5).to_csv(index=False).encode()).path)
    unplaced = np.any([missing_rows(dataset.columns[name]) for name in order_by], axis=0)

    with suppress(InvalidSpec, RepeatedTime):
        runs = find_runs(dataset, order_by, [], unplaced, 0)
        assert sorted(runs.order) == np.flatnonzero(~unplaced).tolist()
        assert runs.lengths.sum() == len(runs.order)
