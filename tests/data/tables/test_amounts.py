"""Sums of money and percentages are numbers."""

import json
import random
from decimal import Decimal

import numpy as np
import pytest

from onnxfit.data.preview import preview
from onnxfit.errors import InvalidDataset, InvalidSpec
from tests import models
from tests.data.files import assert_same, parquet, workbook


def table(cells, delimiter=","):
    return "\n".join([f"x{delimiter}y", *(f'"{cell}"{delimiter}{row}' for row, cell in enumerate(cells))])


@pytest.mark.parametrize(
    ("cells", "wanted"),
    [
        (["$5", "-$5", "$-5", "($5)", "$(5)", "+$5", "$ 5", "$ -", "7"], [5, -5, -5, -5, -5, 5, 5, 0, 7]),
        (["5 €", "5€", "€5", "-5\u00a0€", "(5 €)", "5 EUR", "EUR 5"], [5, 5, 5, -5, -5, 5, 5]),
        (["£1,200.50", "£.5", "N/A"], [1200.5, 0.5, np.nan]),
        (["1.200,50 €", "1 200 €"], [1200.5, 1200]),
        (["$1,200", "$45,000"], [1200, 45000]),
        (["R$ 1.200,50"], [1200.5]),
        (["CHF 1'200.50"], [1200.5]),
        (["12%", "12 %", "-0.7%", "(3%)", "0", ""], [0.12, 0.12, -0.007, -0.03, 0, np.nan]),
        (["12,3 %", "100 %"], [0.123, 1]),
    ],
)
def test_amounts_are_numbers_and_keep_their_text(read, cells, wanted):
    assert_same(read(table(cells)), {"x": wanted, "y": range(len(cells))})
    assert f"{cells[0]!r} in 'x' is {wanted[0]:g}" in read.warnings["amounts_read"]
    assert read.dataset.as_typed["x"][:].tolist() == cells


@pytest.mark.parametrize("seed", range(40))
def test_every_spelling_of_amounts_gives_the_decimal_value(read, seed):
    chance = random.Random(seed)
    numbers = [Decimal(chance.randint(-(10**7), 10**7)) / 100 for _ in range(chance.randint(1, 90))]
    form, marks = chance.choice(["${}", "{} €", "£ {}", "{} USD", "{}%", "{} %"]), chance.choice([",.", ".,", " ,"])
    loss = chance.choice(["-{}", "({})", "\u2212{}"])
    cells = [form.format(f"{abs(each):,.2f}".translate(str.maketrans(",.", marks))) for each in numbers]
    cells = [loss.format(cell) if each < 0 else cell for cell, each in zip(cells, numbers, strict=True)]

    found = read(table(cells, chance.choice(",;\t")))["x"]

    assert found.tolist() == [float(each / 100 if "%" in form else each) for each in numbers]


def test_a_percentage_is_the_same_number_in_every_format(read):
    shares = [tenths / 1000 for tenths in range(1, 1000)]
    cells = [f"{share:.1%}" for share in shares]
    records = "\n".join(json.dumps({"x": cell}) for cell in cells)

    for content in (workbook(a=[["x"], *zip(shares)]), table(cells), records, parquet({"x": cells})):
        assert read(content)["x"].tolist() == shares
        assert preview(read.dataset, 1).rows[0]["x"] == 0.001


@pytest.mark.parametrize("repeats", [1, 200])
@pytest.mark.parametrize(("first", "last"), [("$5", "€5"), ("5%", "$5"), ("5%", "5"), ("5", "5%"), ("$5", "C$5")])
def test_a_column_of_mixed_units_stays_text(read, first, last, repeats):
    cells = [first] * repeats + [last]

    assert read(table(cells))["x"].tolist() == cells
    assert f"row {repeats + 1} holds {last!r}, but row 1 {first!r}" in read.warnings["mixed_units"]


def test_a_job_names_the_cell_of_another_currency(bench):
    with pytest.raises(InvalidSpec, match=r"row 3: '€7' is in another unit than '\$5'"):
        bench.check(models.mlp((1, 1)), table(["$5", "$6", "€7"]).encode())


@pytest.mark.parametrize("cells", [["$5", "$6", "ask"], ["$5%"] * 2, ["CAD12", "CAD13"], ["$", "$$"], ["($5", "$6"]])
def test_what_is_no_amount_stays_text(read, cells):
    assert read(table(cells), header=True)["x"].tolist() == cells
    assert "amounts_read" not in read.warnings


def test_an_amount_whose_mark_nothing_tells_stays_text_until_the_option_does(read):
    assert read(table(["1.200 €", "950 €"]))["x"].tolist() == ["1.200 €", "950 €"]
    assert "decimal=comma" in read.warnings["odd_cell"]
    assert read(table(["1.200 €", "950 €"]), decimal="comma")["x"].tolist() == [1200, 950]
    assert read("x;y\n1.200 €;0,5\n")["x"].tolist() == [1200]


def test_the_last_amount_can_decide_how_the_first_is_read(read):
    assert read(table(["1.200 €"] * 200 + ["0,5 €"], ";"))["x"].tolist() == [1200] * 200 + [0.5]


@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_signs_and_digits_is_read_or_refused(read, seed):
    chance = random.Random(seed)
    pieces = [*"0015.,-+() $€%\u2212\u00a0'e", "000", " EUR", "inf", "9" * 20]
    for _ in range(40):
        cells = ["".join(chance.choices(pieces, k=chance.randint(1, 4))) for _ in range(2)]
        try:
            found = read(table([chance.choice(["$1", "1%"]), *cells]), header=True, units_row=False)["x"]
        except InvalidDataset:
            continue
        assert len(found) == 3
        assert ("amounts_read" in read.warnings) == (found.dtype.kind != "U")
