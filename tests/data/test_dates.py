"""Dates as people write them are put in the order of the moments that they were written from."""

import random
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest

from onnxfit.data import dates
from tests.data.files import parquet, workbook

DAYS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%-m.%-d", "%Y%m%d", "%d%m%Y", "%Y-%j", "%G-W%V-%u", "%Y年%-m月%-d日", "%y-%m-%d"),
    *("%d/%m/%Y", "%-m/%-d/%Y", "%-m/%-d/%y", "%d.%m.%y", "%-d. %-m. %Y", "%d-%m-%y", "%m-%d-%Y", "%d%^b%Y"),
    *("%-d %B %Y", "%B %-d, %Y", "%b. %-d %y", "%d-%b-%y", "%Y-%b-%d", "%A, %B {nth}, %Y", "%a {nth} of %b %Y"),
    *("%a %d/%m/%Y", "%Y-%m-%d (%a)"),
]
CLOCKS = [
    *(" %H:%M", " %-H:%M:%S", " %H:%M:%S.%f", " %H:%M:%S,%f", ", %-I:%M %p", " at %I:%M:%S%P", " %H.%M.%S"),
    *(" %Hh%M", " %H:%M%z", " %H:%M:%S %Z", " %H:%M GMT%z (Local Time)"),
]
WHOLE = [
    *("%Y-%m-%dT%H:%M:%S.%f%z", "%Y%m%dT%H%M%S", "%Y%m%d%H%M%S", "%a %b %e %H:%M:%S %Y", "%a %b %d %H:%M:%S %z %Y"),
    *("%a, %d %b %Y %H:%M:%S %z", "%d/%b/%Y:%H:%M:%S %z", "%H:%M %d %^b %Y", "%d%^b%Y:%H:%M:%S"),
]
ZONES = [timezone(timedelta(hours=hours), name) for name, hours in {"UTC": 0, "CEST": 2, "EST": -5, "JST": 9}.items()]


def written(moment, form):
    ending = {1: "st", 2: "nd", 3: "rd"}.get(moment.day if moment.day < 20 else moment.day % 10, "th")
    return moment.strftime(form).format(nth=f"{moment.day}{ending}")


def order_of(column):
    return np.argsort(dates.moments(np.array(column) if isinstance(column, list) else column), kind="stable").tolist()


@pytest.mark.parametrize("form", [*WHOLE, *(day + CLOCKS[at % len(CLOCKS)] for at, day in enumerate(DAYS[5:])), *DAYS])
def test_a_date_is_the_moment_that_it_was_written_from(form):
    chance = random.Random(form)
    step = 60 if ":" in form or "%H" in form else 86_400
    start = datetime(1999, 1, 1, tzinfo=UTC)
    moments = [start + timedelta(seconds=step * chance.randrange(10**8 // step)) for _ in range(200)]
    if "%f" in form:
        moments = [each + timedelta(seconds=chance.randrange(60_000) / 1000) for each in moments]
    if "%z" in form.lower():
        moments = [each.astimezone(chance.choice(ZONES)) for each in moments]

    found = dates.moments(np.array([written(each, form) for each in moments]))

    np.testing.assert_allclose(found, [each.timestamp() for each in moments], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "rising",
    [
        ["2025-Q4", "2026Q1", "Q2 2026", "3Q26", "4th quarter 2026", "Q1'27", "FY27 Q2"],
        ["H2 2025", "2026-H1", "2026 H2"],
        ["2025-W52", "2025-W53", "2026-W01", "2026W5", "Week 10, 2026", "KW 11/2026"],
        ["December 2025", "2026-01", "2/2026", "2026M03", "Apr '26", "2026 May", "202606", "Sept. 2026"],
        ["Nov-25", "Dec-25", "Jan-26"],
        ["31. März 2026", "1er avril 2026", "2 de mayo de 2026", "Mi, 3. Juni 2026", "4 août 2026"],
        ["1/13/2026 12am", "1/13/2026 12:30 a.m.", "1/13/2026 9 AM", "1/13/2026 12 PM", "1/13/2026 1pm"],
        ["31.12.25", "2.1.26", "1.2.26", "31.12.9999"],
        ["2026_01_31", "2026-01-31_09-59-00", "2026-01-31T10-15"],
        ["1/13/55", "1/13/75", "1/13/05"],
        ["2026-01-01 09:00 IST", "2026-01-01 10:00 IST"],
        ["2026-01-01T10:00+01:00[Europe/Berlin]", "2026-01-01 09:30Z", "2026-01-01 05:00 UTC-5"],
        [20251231, 20260101],
        [31122025, 1012026, 13012026, 1022026],
        [11.2025, 12.2025, 1.2026, 1.203],
        [1012026.5, 2012025.5],
    ],
)
def test_periods_languages_and_numbers_are_in_order(rising):
    assert order_of(rising[::-1]) == list(range(len(rising)))[::-1]


@pytest.mark.parametrize(
    ("cells", "why"),
    [
        (["13/01/2026", "01/13/2026"], "both '13/01/2026' and '01/13/2026'"),
        (["30 Jan 2026", "30 Feb 2026"], "'30 Feb 2026'"),
        (["2026-01-01 25:00"], "'2026-01-01 25:00'"),
        (["1/2/2026 13:00 PM"], "'1/2/2026 13:00 PM'"),
        (["Jan 5", "Jan 6"], "'Jan 5'"),
        (["10:30"], "'10:30'"),
        (["2026-Q5"], "'2026-Q5'"),
        (["Q0 2026"], "'Q0 2026'"),
        (["Marina 2026"], "'Marina 2026'"),
        (["2026-01-01 09:00 IST", "2026-01-01 09:00 UTC"], "offset of IST"),
    ],
)
def test_a_refusal_names_the_cell(cells, why):
    with pytest.raises(dates.NoDates, match=why):
        dates.moments(np.array(cells))


def table(cells):
    return "\n".join(["day,x", *(f'"{cell}",{row}' for row, cell in enumerate(cells))])


def test_a_guess_that_decides_the_order_is_shown_and_can_be_overruled(read):
    cells = ["03/01/2026", "01/02/2026", "02/01/2026", "04/01/2026"]

    read(table(cells))
    assert "'03/01/2026' was taken for 3 January 2026" in read.warnings["date_order_assumed"]
    for content in (table(cells), parquet({"day": cells})):
        read(content, date_order="mdy")
        assert (order_of(read.dataset.columns["day"]), read.warnings) == ([1, 2, 0, 3], {})


@pytest.mark.parametrize("cells", [["01/02/2026", "02/01/2026", "13/01/2026"], ["01/01/2026", "01/02/2026"]])
def test_no_warning_where_a_cell_tells_the_order_or_it_does_not_matter(read, cells):
    read(table(cells))

    assert not read.warnings


def test_each_file_may_have_its_own_spelling(read):
    def month(number, days=28):
        return [date(2026, number, day) for day in random.Random(number).sample(range(1, days + 1), days)]

    def spelt(days, form):
        return table(day.strftime(form) for day in days)

    months = [month(1), month(2), month(3), month(4, days=12), month(5), month(6)]
    stamps = pa.array([datetime(2026, 6, day.day, 9, tzinfo=UTC) for day in months[5]], pa.timestamp("ns", "UTC"))
    read(
        {
            "us.csv": spelt(months[0], "%m/%d/%Y"),
            "uk.csv": spelt(months[1], "%d/%m/%Y"),
            "digits.csv": spelt(months[2], "%Y%m%d"),
            "short.csv": spelt(months[3], "%d/%m/%Y"),
            "may.xlsx": workbook(a=[["day", "x"], *([day, 1] for day in months[4])]),
            "june.parquet": parquet({"day": stamps, "x": [1] * 28}),
        }
    )

    assert order_of(read.dataset.columns["day"]) == np.argsort([day for days in months for day in days]).tolist()
    assert dates.date_columns(read.dataset) == ["day"]


def test_daily_files_share_the_order_that_one_of_them_shows(read):
    read({f"{at}.csv": table([day] * (at + 1)) for at, day in enumerate(["01/12/2026", "13/01/2026", "02/03/2026"])})

    assert (order_of(read.dataset.columns["day"]), read.warnings) == ([1, 2, 3, 4, 5, 0], {})


@pytest.mark.parametrize("seed", range(5))
def test_any_mix_of_a_dates_parts_is_read_or_refused(seed):
    chance = random.Random(seed)
    parts = [*"0123/-.:, TQWH+Z'²٣\ud800", "00", "12", "31", "53", "99", "366", "2026", "1000", "Jan", "Mon", "pm"]
    read = 0
    for _ in range(1500):
        start = chance.choice(["", "2026-", "1/2/26 ", "Q1 "])
        cell = start + "".join(chance.choices(parts, k=chance.randint(1, 5)))
        with suppress(dates.NoDates):
            assert np.isfinite(dates.moments(np.array([cell, "3/4/26"]))[1])
            read += 1
    assert read > 20
