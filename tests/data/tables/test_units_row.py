"""A row of units below the header is left out, and a row of data never."""

import random

import pytest

from tests.data.files import assert_same, workbook

HEADER, ROWS = (
    ["day", "site", "a", "b", "c"],
    [["2026-01-01", "north", 1.5, 2, 3], ["2026-01-02", "south", 4.5, 5, 6], ["2026-01-03", "north", 7.5, 8, 9]],
)


def text(*rows):
    return "\n".join(",".join(map(str, row)) for row in rows)


@pytest.mark.parametrize(
    "units",
    [
        ",,kg,m/s,[°C]",
        ",,(%),,",
        "-,-,%,-,EUR",
        "yyyy-mm-dd,,µg/m³,kWh,deg C",
        "[UTC],[-],[widgets],[visits/day],[1]",
        ",,W m-2,kg/(m^2 s),1/min",
        ",,years,mmol/L,bushels",
        ",,$,℃,km per hour",
        ",,kg",
        ",,-,,-",
        "Units:,,kg,m,s",
    ],
)
@pytest.mark.parametrize("save", [text, lambda *rows: workbook(a=rows)], ids=["CSV", "workbook"])
def test_a_row_of_units_is_left_out_and_shown(read, units, save):
    clean = read(save(HEADER, *ROWS))

    assert_same(read(save(["Readings"], [], HEADER, units.split(","), *ROWS)), clean)
    assert "Line 4" in read.warnings["units_skipped"]
    assert repr(units.strip(",").split(",")[-1]) in read.warnings["units_skipped"]


@pytest.mark.parametrize(
    "first",
    [
        "2025-12-31,east,n/a,n/a,n/a",
        "2025-12-31,,m,m,m",
        ",north,kg,m,s",
        ",east,kg,m,s",
        ",,kg,m,7",
        ",,$5,kg,m",
        ",,unknown,ND,pending",
        ",,(pending),(pending),",
        ",,T,M,",
        "NA,NA,NA,-,?",
        ",m,,,",
        ",,(5),(6),",
    ],
)
def test_a_row_that_may_be_data_is_kept(read, first):
    assert len(read(text(HEADER, [first], *ROWS), header=True)["a"]) == 4
    assert "units_skipped" not in read.warnings


@pytest.mark.parametrize("seed", range(30))
def test_the_first_row_is_kept_whatever_the_words_and_gaps_of_a_table(read, seed):
    chance = random.Random(seed)
    kinds = [["m", "f"], ["S", "M", "L"], ["kg", "g", "lb"], ["Y", "N"], ["1.5", "2", "", "NA"], ["$1", "$2", "-"]]
    columns = chance.choices(kinds, k=3)
    for _ in range(10):
        rows = [[chance.choice(column) for column in columns] for _ in range(chance.randint(1, 6))]
        rows = [row for row in rows if any(row)] + [[column[0] for column in columns]]

        assert len(read(text("abc", *rows), header=True)["a"]) == len(rows)


def test_a_table_without_a_header_or_with_dashes_for_gaps_keeps_all_rows(read):
    assert read(text(ROWS[0], "-----", *ROWS[1:]))["column_4"][0] == 2
    assert len(read("a,b\n-,-\n1,-\n2,3\n")["a"]) == 3


def test_a_single_column_may_have_commas_in_its_numbers(read):
    assert_same(read("x\nkg\n1,5\n2,5\n"), {"x": [1.5, 2.5]})
    assert_same(read("x\n$1,200\n$2,300\n"), {"x": [1200, 2300]})


def test_the_option_decides_either_way(read):
    assert read("a,b\nkg,m\n1,2\n3,4\n", units_row=False)["a"].tolist() == ["kg", "1", "3"]
    assert read("a,b\nsacks,1\n1,2\n3,4\n", units_row=True)["a"].tolist() == [1, 3]
    assert read("a,b\nkg,m\n1,2\n3,4\n", max_rows=1)["a"].tolist() == [1]
