import csv
import datetime
import gzip
import io
import json
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from onnxfit.data.preview import preview
from onnxfit.data.tables import fast_csv
from onnxfit.errors import InvalidDataset, InvalidInput, TooLarge
from tests.data.files import assert_same, parquet, workbook
from tests.service import as_bytes

NAN = float("nan")


@pytest.mark.parametrize("seed", range(100))
def test_a_table_gives_the_same_values_in_every_spelling(read, seed):
    chance = random.Random(seed)
    pick, rows = chance.choice, range(chance.randint(3, 40))
    words = ["größe", "a, b", "c; d", 'say "hi"', "two\nlines", "plain", "€ 5"]
    table = {
        "größe": [round(chance.uniform(-1e4, 1e4), 2) for _ in rows],
        "count": [chance.randint(-99, 10 ** chance.randint(1, 7)) for _ in rows],
        "late gap": [float(row) for row in rows[:-1]] + [NAN],
        "flag": [row % 2 == 0 for row in rows],
        "note": [pick(words) for _ in rows],
    }
    delimiter, end, marks = pick(",;\t|"), pick(["\n", "\r\n", "\r"]), pick([",.", ".,", " ,", "'."])
    grouping, gap, pad = pick(["", ","]), pick(["", "NA", "null", "#N/A", "?", "-"]), pick(["", "", " "])
    truth = pick([("false", "true"), ("FALSE", "TRUE"), ("No", "Yes"), ("n", "y")])

    def spell(name, value):
        if name in ("flag", "note"):
            return truth[value] if name == "flag" else value
        text = format(value, grouping + (".2f" if name == "größe" else ".0f"))
        return gap if np.isnan(value) else text.translate(str.maketrans(",.", marks))

    lines = [list(table), *([spell(name, values[row]) for name, values in table.items()] for row in rows)]
    if pick([0, 0, 1]):
        lines = [[str(number - 1) if number else "", *line] for number, line in enumerate(lines)]
    trailing = [""] * pick([0, 0, 2])
    lines = [[pad + cell + pad for cell in line] + trailing for line in lines]
    width = len(lines[0])
    lines.insert(chance.randint(1, len(lines)), pick([[], [""] * width]))
    titles = pick([[], [], [["Survey 2026"], []], [["Survey"] + [""] * (width - 1)], [["Site", "north"], ["By Ann"]]])
    text = io.StringIO(newline="")
    writer = csv.writer(
        text, delimiter=delimiter, quoting=pick([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), lineterminator="\n"
    )
    writer.writerows(titles + lines)
    whole = (pick(["", "", f"sep={delimiter}\n"]) + text.getvalue()).replace("\n", end)
    content = whole.encode(pick(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]))

    assert_same(read(gzip.compress(content) if pick([0, 0, 1]) else content), table)


@pytest.mark.parametrize(
    ("text", "wanted", "warning"),
    [
        ("1,2.5\n3,4\n", {"column_1": [1, 3], "column_2": [2.5, 4]}, "no_header"),
        ("x\n1,5\n2,25\n", {"x": [1.5, 2.25]}, None),
        ("x  y\n 1 2.5\n10 3\n", {"x": [1, 10], "y": [2.5, 3]}, None),
        ("x,y\n1.234,F\n2.345,F\n", {"x": [1.234, 2.345], "y": ["F", "F"]}, None),
        ("x,y\nNone,1\nNA,\nred,None\n", {"x": ["None", "", "red"], "y": [1, NAN, NAN]}, None),
        ("x;y\n1 234,567;1\n", {"x": [1234.567], "y": [1]}, None),
        ("x;y\n1.234e2;1\n", {"x": [123.4], "y": [1]}, None),
        ("x,y\ntrue,1\n,2\n", {"x": [1, NAN], "y": [1, 2]}, None),
        ("x,y\n$5,1\n$6,2\n", {"x": [5, 6], "y": [1, 2]}, "amounts_read"),
        (",x\n7,1\n3,2\n", {"x": [1, 2]}, "index_dropped"),
        ("0,1\n0.5,2.5\n1.5,3.5\n", {"0": [0.5, 1.5], "1": [2.5, 3.5]}, "header_assumed"),
        ("x,y\na,1\nTotal,1\n", {"x": ["a", "Total"], "y": [1, 1]}, "total_row"),
        ('a\t"Hi\nb\tthere"\na\tyou\n', {"column_1": [*"aba"], "column_2": ['"Hi', 'there"', "you"]}, "quotes_kept"),
        ('x\ty\n1\t"No" he said\n2\t"ok"\n', {"x": [1, 2], "y": ['"No" he said', '"ok"']}, "quotes_kept"),
        ('x,y\n1,a 5" nail\n2, "b, c" \n', {"x": [1, 2], "y": ['a 5" nail', "b, c"]}, None),
    ],
)
def test_unusual_tables_are_read_with_a_warning_where_that_took_a_guess(read, text, wanted, warning):
    assert_same(read(text), wanted)
    assert warning in read.warnings if warning else not read.warnings


def test_the_last_row_can_decide_how_the_first_is_read(read):
    columns = read("x;y;z\n" + "1.234;007;1\n" * 200 + "0,5;b;1\n")

    assert (columns["x"][0], columns["y"][0]) == (1234, "007")
    assert read.dataset.columns["y"].facts == {"odd_cell": 200}
    assert "row 201 holds 'b'" in read.warnings["odd_cell"]


@pytest.mark.parametrize(
    ("content", "cause", "options", "wanted"),
    [
        ("x;y\n\n1;2\n1.234;3\n", r"Line 4, column 'x': '1.234'.*decimal=", {"decimal": "comma"}, [1, 1234]),
        ('x,y\n"1,234",3\n', r"Line 2.*'1,234'.*decimal=", {"decimal": "point"}, [1234]),
        ("x,y\n1,2\n3,4\nSource: us\n", "Line 4 has 1 cell,.*max_rows", {"max_rows": 2}, [1, 3]),
        ('x,y\n1,"a\n2,b\n', "Line 2 has a quote.*quotes=false", {"quotes": False}, [1, 2]),
        ("x,9,3\n1,2,3\n4,5,6\n", "Line 1 may be a header", {"header": True}, [1, 4]),
        ("A, B\nx,y,z\n1,2,3\n4,5,6\n", "Line 2 has 3 cells.*skip_rows", {"skip_rows": 1}, [1, 4]),
        ("x,y\n1,2\nŤ,3\n".encode("cp1250"), "Line 3.*encoding", {"encoding": "cp1250"}, ["1", "Ť"]),
        (workbook(a=[["y"], [1]], b=[["x"], [2]]), "several sheets: 'a', 'b'", {"sheet": "b"}, [2]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_option_that_settles_it(read, content, cause, options, wanted):
    with pytest.raises(InvalidDataset, match=cause):
        read(content)
    assert read(content, **options)["x"].tolist() == wanted


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("x,y\n" + "1,2\n" * 300 + "1,2,3\n", "Line 302 has 3 cells"),
        ("x,y,z\r\n" + "1,2,3\r\n" * 300 + "1,2\r\n", "Line 302 has 2 cells"),
        ("x,y\n" + "1,a\n" * 300 + '1,"b\n2,c\n3,"d" e\n', "Line 302 has a quote"),
        ("x,x\n1,2\n", "more than one column called 'x'"),
        ("x,y\n", "no rows"),
        ("\n \n", "no rows"),
        (gzip.compress(b"x,y\n1,2\n" * 99)[:-12], "damaged or cut short"),
        (parquet({"x": [1]})[:-9], "damaged or cut short"),
        (workbook(a=[["x"], [1]])[:900], "cut short"),
        ('{"x": 1}\n' * 30 + '{"x": }\n{"x": 2}\n', "Line 31 is not valid JSON"),
        ('[{"x": 1}, {"x": 2}', "cut short"),
        ('// exported\n{"x": 1, "y": 2}\n', "Line 1 is not valid JSON"),
        ('{"x": 1, "x": 2}', "key 'x' appears twice"),
        ('{"x": {"0": 1, "1": 2}}', "orient='records'"),
        ("<!DOCTYPE html><p>Sign in</p>", "no format"),
        (bytes(range(256)), "no format"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_table_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(InvalidDataset, match=cause):
        read(content)


def test_the_spellings_of_missing_values_can_be_replaced(read):
    assert_same(read("x,y\nNA,-999\nDE,2\n", missing_values="-999"), {"x": ["NA", "DE"], "y": [NAN, 2]})


def test_a_sheet_is_found_below_its_title_and_keeps_its_values(read):
    rows = [
        [],
        [None, "Sales"],
        [],
        [None, "price", "count", "paid", "day", "typed"],
        [None, 1.234, 3, True, datetime.date(2026, 1, 2), "1,5"],
        [None, 2.345, 4, False, datetime.datetime(2026, 1, 3, 4, 5), None],
    ]
    days = ["2026-01-02", "2026-01-03T04:05:00"]
    wanted = {"price": [1.234, 2.345], "count": [3, 4], "paid": [True, False], "day": days, "typed": [1.5, NAN]}

    assert_same(read(workbook(sales=rows)), wanted)
    assert_same(read(workbook(sales=rows), skip_rows=3), wanted)


@pytest.mark.parametrize(
    "save",
    [
        lambda records: "\n".join(map(json.dumps, records)),
        lambda records: json.dumps(records, indent=1).encode("utf-16"),
        lambda records: json.dumps({"data": records}),
    ],
)
def test_json_gives_lists_a_shape_and_objects_dotted_names(read, save):
    records = [
        {"n": 1, "v": [[1, 2]], "tags": [1], "at": {"x": 1.234}, "ok": True},
        {"v": [[3, "4.5"]], "n": 2, "tags": [1, 2], "at": None, "ok": False, "late": "é"},
    ]
    wanted = {"n": [1, 2], "v": [[[1, 2]], [[3, 4.5]]], "tags": ["[1]", "[1, 2]"], "at.x": [1.234, NAN]}

    assert_same(read(save(records)), wanted | {"ok": [True, False], "late": ["", "é"]})


def test_parquet_keeps_its_types(read):
    columns = {
        "small": (pa.array([1, 2, 3], pa.uint8()), np.uint8([1, 2, 3])),
        "gaps": ([1, 2, None], [1, 2, NAN]),
        "flag": ([True, None, False], [1, NAN, 0]),
        "lists": ([[1, 2], None, [3, 4]], [[1, 2], [NAN, NAN], [3, 4]]),
        "uneven": ([[1], [2], [3, 4]], ["[1]", "[2]", "[3, 4]"]),
        "class": (pa.array(["01", None, "02"]).dictionary_encode(), ["01", "", "02"]),
        "money": ([Decimal("1.10")] * 3, [1.1] * 3),
        "time": ([datetime.datetime(2026, 1, 2, 3)] * 3, ["2026-01-02T03:00:00"] * 3),
    }
    saved = {name: given for name, (given, _) in columns.items()} | {"__index_level_0__": [7, 8, 9], "raw": [b"a"] * 3}

    assert_same(read(parquet(saved, row_group_size=2)), {name: wanted for name, (_, wanted) in columns.items()})
    assert read.dataset.columns["small"].dtype == np.uint8
    assert "'raw'" in read.warnings["columns_left_out"]


STRINGS = {"code": ["    return 1\n", "N/A", " "], "version": ["1.10", "1.1", "007"], "answer": ["yes", "no", "null"]}


def json_lines(columns):
    return "\n".join(map(json.dumps, pa.table(columns).to_pylist())).encode()


@pytest.mark.parametrize("save", [json_lines, parquet])
def test_strings_in_a_typed_format_stay_as_written(read, save):
    read(save(STRINGS))
    shown = preview(read.dataset, 3)

    assert shown.rows == pa.table(STRINGS).to_pylist()
    assert [(each.dtype, each.missing) for each in shown.columns] == [("str", 0)] * 3


def test_json_takes_only_the_missing_values_that_are_given(read):
    assert_same(read(json_lines({"x": ["N/A", "?", None]}), missing_values="?"), {"x": ["N/A", "", ""]})


def test_measurements_and_prose_are_not_stored_twice(read, monkeypatch):
    monkeypatch.setattr(fast_csv, "CHUNK_BYTES", 2**20)
    gaps = [f"{row / 4},{'word ' * 50}" if row % 2 else "NA,NA" for row in range(60)]
    read("\n".join(["fixed,shortest,gaps,prose", *(f"{row / 70:.4f},{row / 8},{gaps[row]}" for row in range(60))]))

    assert read.dataset.as_typed == {}


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(b"x\n" + b"1\n" * 9000),
        gzip.compress(b"x\n" + b"1\n" * 9000) + gzip.compress(b"1\n"),
        workbook(a=[["x"], [1]]),
        parquet({"x": np.zeros(9000)}),
        parquet({"x": ["long text" * 20] * 900}),
        as_bytes({"x": np.zeros(9000)}),
    ],
    ids=["gzip", "gzip in parts", "workbook", "numbers in Parquet", "text in Parquet", "npz"],
)
def test_what_unpacks_past_the_limit_is_refused_by_the_settings_name(read, content):
    with pytest.raises(TooLarge, match="ONNXFIT_MAX_UNPACKED_SIZE"):
        read(content, most_bytes=5000)


@pytest.mark.parametrize(
    ("content", "option"),
    [
        ("x\n1\n", {"sheet": "a"}),
        ('{"x": 1}', {"header": True}),
        (workbook(a=[["x"], [1]]), {"delimiter": "tab"}),
        (parquet({"x": [1]}), {"decimal": ","}),
        (as_bytes({"x": np.ones(1)}), {"skip_rows": 0}),
    ],
    ids=["CSV", "JSON", "workbook", "Parquet", "npz"],
)
def test_an_option_is_refused_where_it_does_not_apply(read, content, option):
    with pytest.raises(InvalidInput, match=f"'{next(iter(option))}', which does not apply"):
        read(content, **option)


def test_blanks_that_may_part_cells_or_thousands_are_refused(bench):
    with pytest.raises(InvalidDataset, match=r"'1 234' may be one number or several.*delimiter=space"):
        bench.read(b"x y\n1 234\n2 567\n3 890\n")
