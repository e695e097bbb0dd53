"""Several files make the dataset that one file with all of their rows would."""

import io
import json
import random
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from onnxfit.data.preview import preview
from onnxfit.errors import InvalidDataset, InvalidInput, InvalidSpec, TooLarge
from onnxfit.schemas.tasks import CheckSpec, ReadDataset
from onnxfit.spec import JobSpec
from tests import models
from tests.data.files import assert_same, parquet, workbook
from tests.data.images import pictures
from tests.service import as_bytes

NAN = float("nan")


def cells_of(frame):
    return frame.astype(object).where(frame.notna(), None)


SAVES = [
    lambda frame: frame.to_csv(index=False),
    lambda frame: frame.to_csv(index=False, sep=";", decimal=",", na_rep="NA"),
    lambda frame: workbook(a=[list(frame), *cells_of(frame).values.tolist()]),
    lambda frame: parquet(cells_of(frame).to_dict("list")),
    lambda frame: json.dumps(cells_of(frame).to_dict("records")),
    lambda frame: as_bytes({name: np.array(each.tolist()) for name, each in frame.fillna({"note": ""}).items()}),
]


@pytest.mark.parametrize("seed", range(40))
def test_a_table_cut_into_files_of_any_format_is_that_table(read, seed):
    chance, rows = random.Random(seed), range(24)
    frame = pd.DataFrame(
        {
            "id": rows,
            "price": [chance.randint(1, 99) + (0.25 if row > 15 else 0) for row in rows],
            "late": [NAN if row < 9 else row / 4 for row in rows],
            "ward": [chance.choice(["1", "2", "07"] if row < 12 else ["2", "3A", "B"]) for row in rows[:-1]] + ["B"],
            "note": [chance.choice(["größe", "a, b"]) if 5 < row < 18 else None for row in rows],
            "paid": [chance.random() < 0.5 for _ in rows],
        }
    )
    cuts = [0, *sorted(chance.sample(range(2, 23, 2), chance.randint(1, 4))), 24]
    files = {}
    for start, end in pairwise(cuts):
        names = chance.sample(list(frame), 6) if start else list(frame)
        files[f"from {start}"] = chance.choice(SAVES)(frame[start:end][names])

    assert_same(read(files), {name: each.tolist() for name, each in frame.fillna({"note": ""}).items()})
    assert [(each.name, each.rows) for each in read.description.files] == list(zip(files, np.diff(cuts), strict=True))


def odd_columns():
    """A file for each way in which a column `x` can be held."""
    cells = [["1", "2"], ["1.5", ""], ["", "NA"], ["yes", "no"], ["N", "N"], ["a", "7"], ["007", "-"], ["$5", "$6"]]
    cells += [["5%", "0"], ["$5", "€5"], ["1/2/2026", "3/4/2026"], ["inf", "1e400"], ["[1]", "[1, 2]"]]
    values = [[[1, 2], [3, 4]], [[1], [2]], [["a"], ["b", "c"]], [None, None], [True, None], *cells]
    kinds = [np.float16, np.uint64, np.int8, bool, "U3", "S3"]
    arrays = [np.arange(2 * np.prod(shape, dtype=int)).reshape(2, *shape) for shape in ((), (1,), (2,), (1, 2))]
    return [
        *("\n".join(["x,y", *(f'"{cell}",1' for cell in each)]) for each in cells),
        *(parquet({"x": each, "y": [2, 2]}) for each in values),
        *(json.dumps([{"x": value, "y": 3} for value in each]) for each in values),
        *(as_bytes({"x": each.astype(kind), "y": np.full(2, 4)}) for each in arrays for kind in kinds),
        as_bytes({"x": np.array(["\ud800", ""]), "y": np.full(2, 5)}),
        as_bytes({"x": np.array(["", ""]), "y": np.full(2, 5)}),
    ]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("error")
def test_any_mix_of_columns_is_joined_or_refused_by_its_file(read, seed):
    chance, contents, outcomes = random.Random(seed), odd_columns(), set()
    for _ in range(150):
        files = {f"file {at}": each for at, each in enumerate(chance.sample(contents, chance.randint(2, 3)))}
        try:
            read(files, header=True if any(str(each).startswith("x,") for each in files.values()) else None)
        except InvalidDataset as refusal:
            outcomes.add("refused" if "'file " in refusal.detail else refusal.detail)
            continue
        outcomes.add("joined")
        columns = [*read.dataset.columns.values(), *read.dataset.as_typed.values()]
        assert {len(each[:]) for each in columns} == {2 * len(files)}
        assert len(preview(read.dataset, 9).rows) == 2 * len(files)
    assert outcomes == {"joined", "refused"}


def test_names_match_whatever_their_case_and_a_gap_keeps_its_spelling(read):
    found = read({"a.csv": "Region,ok\nEU,Y\nNA,N\n", "b.csv": "OK,region\nN,NA\nN,NA\n"})

    assert_same(found, {"Region": ["EU", "", "", ""], "ok": [True, False, False, False]})
    assert read.dataset.as_typed["Region"][:].tolist() == ["EU", "NA", "NA", "NA"]
    assert read.dataset.as_typed["ok"][:].tolist() == [*"YNNN"]


def test_strings_that_spell_numbers_join_numbers(read):
    assert read({"a.csv": "x\n1\n2\n", "b.parquet": parquet({"x": ["03", "4"]})})["x"].tolist() == [1, 2, 3, 4]
    assert read.dataset.as_typed["x"][:].tolist() == ["1", "2", "03", "4"]


def test_arrays_keep_their_shape_and_type(read):
    x, words = np.arange(24, dtype=np.float32).reshape(4, 2, 3), np.array([["a", "b"]] * 2 + [["long", "c"]] * 2)
    halves = {"a.npz": {"x": x[:2], "w": words[:2].astype("U1")}, "b.npz": {"w": words[2:], "x": x[2:]}}
    np.save(first := io.BytesIO(), x[:1])
    np.save(second := io.BytesIO(), x[1:])

    found = read({name: as_bytes(each) for name, each in halves.items()})

    assert_same(found, {"x": x, "w": words})
    assert found["x"].dtype == np.float32
    assert_same(read({"jan.npy": first.getvalue(), "feb.npy": second.getvalue()}), {"jan": x})


def test_archives_of_images_join_with_their_classes(read):
    images = [pictures.saved(pictures.noise(seed, height=8 + seed)) for seed in range(4)]
    jan = pictures.zipped({"cat/0.png": images[0], "dog/1.png": images[1]})
    feb = pictures.zipped({"dog/0.png": images[2], "owl/1.png": images[3]})

    found = read({"jan.zip": jan, "feb.zip": feb})

    assert (found["image"].tolist(), found["label"].tolist()) == (images, ["cat", "dog", "dog", "owl"])
    assert read.description.columns[0].shape == [None, 12, 3]


@pytest.mark.parametrize(
    ("second", "why"),
    [
        ("x\n1\n", "'feb' lacks the column 'y', which 'jan' has"),
        ("x,z\n1,2\n", "'feb' lacks the column 'y', which 'jan' has. It has 'z' instead"),
        ("x,y,z\n1,$2,3\n", "'jan' lacks the column 'z', which 'feb' has"),
        ("x,y\n1.5,$1\n3.5,$1\nhigh,$2\n", "'x' holds text, such as 'high' in row 3, in 'feb', but numbers in 'jan'"),
        ("x,y\nyes,$1\nno,$2\n", "'x' holds numbers in 'jan', but truth values in 'feb'"),
        (as_bytes({"x": np.ones((1, 3)), "y": np.ones(1)}), r"'x' holds numbers in rows of shape \[3\] in 'feb'"),
        ("x,y\n1,2 €\n", r"'y' is in '\$' in 'jan', but in '€' in 'feb'"),
        ("x,y\nlb,\n1,$2\n", "'x' is in 'kg' in 'jan', but in 'lb' in 'feb'"),
        ("x,y\n1,2\n3\n", "In 'feb': Line 3 has 1 cell"),
        ("", "In 'feb':.* is empty"),
        (workbook(a=[["y", "x"], [1, 0.5], [2, 1.5]]), "'feb' has the same rows as 'jan'"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_refusal_names_the_file_and_the_column(read, second, why):
    with pytest.raises(InvalidDataset, match=why):
        read({"jan": "x,y\nkg,\n0.5,$1\n1.5,$2\n", "feb": second})


def test_a_job_that_needs_numbers_names_the_file_that_has_a_word(bench, tmp_path):
    (jan := tmp_path / "jan.csv").write_text("x,y\n1,1\n2,2\n")
    (feb := tmp_path / "feb.csv").write_text("x,y\n3,1\nmany,2\n4,1\n")
    joined = ReadDataset(jan, jan.name, bench.scratch(), more=[(feb, feb.name)]).run()
    model = bench.model_id(models.mlp((1, 1)))
    files = bench.files | {"data_joined": joined.path}

    with pytest.raises(InvalidSpec, match=r"'x', row 2 of 'feb\.csv': 'many' is not a number"):
        CheckSpec(JobSpec(model_id=model, dataset_id="data_joined"), files, bench.scratch()).run()


def test_percentages_beside_plain_numbers_are_pointed_out(read):
    assert read({"a.csv": "x\n12%\n", "b.xlsx": workbook(a=[["x"], [0.13]])})["x"].tolist() == [0.12, 0.13]
    assert "plain numbers in 'b.xlsx'" in read.warnings["mixed_units"]


def test_an_option_holds_for_the_files_that_it_applies_to(read):
    files = {"a.csv": "x;y\n1.234;1\n", "b.parquet": parquet({"x": [5], "y": [2]})}

    assert read(files, decimal="comma")["x"].tolist() == [1234, 5]
    with pytest.raises(InvalidInput, match="'sheet', which does not apply to any of the files"):
        read(files, decimal="comma", sheet="a")


def test_a_warning_that_files_share_is_given_once(read):
    read({f"{month}.csv": f"x,y\nkg,m\n{month},1\n" for month in range(12)})

    [warning] = read.description.warnings
    assert warning.detail.startswith("In '0.csv' and 11 more: Line 2 was left out")


def test_the_limit_on_size_holds_for_all_files_together(read):
    files = {f"{at}.npz": as_bytes({"x": np.full(5000, at + 0.5)}) for at in range(3)}

    assert len(read(files, most_bytes=150_000)["x"]) == 15_000
    with pytest.raises(TooLarge, match=r"With '2\.npz', the dataset unpacks to more than 100,000 bytes"):
        read(files, most_bytes=100_000)
