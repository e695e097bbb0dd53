"""Chats, words and completions come through each reader, and the Python client, exactly as they were."""

import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from onnxfit.client.data_sources import stage_data
from onnxfit.errors import InvalidDataset
from tests.data.files import parquet


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(**arguments):
    return said("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": arguments}}])


TOOL = {"type": "function", "function": {"name": "f"}}
CHATS = [
    {"messages": [said("user", ' "é"\n'), calling(city="Rome"), said("tool", "12")], "tools": [TOOL]},
    {"messages": [said("user", "it's 1"), calling(days=3)], "tools": [TOOL, TOOL]},
]
CONVERSATIONS = [{"prompt": [said("user", text)], "completion": [said("assistant", " 4")]} for text in ("2+2", "3+1")]
SENTENCES = [{"words": ["1", "2"], "tags": ["O", "B-n"]}, {"words": ["007", "nan"], "tags": ["B-n", "O"]}]


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_columns(records):
    return {name: [record[name] for record in records] for name in records[0]}


def workbook_of(records):
    pd.DataFrame(records).astype(str).to_excel(content := io.BytesIO(), index=False)
    return content.getvalue()


FILES = {
    "json lines": json_lines,
    "json array": json.dumps,
    "wrapped json": lambda records: json.dumps({"data": records}),
    "parquet": lambda records: parquet(as_columns(records)),
    "csv": lambda records: pd.DataFrame(records).to_csv(index=False),
    "workbook": workbook_of,
}
IN_PYTHON = {"records": list, "frame": pd.DataFrame, "columns": as_columns}


def content_of(form, records, scratch):
    if form in FILES:
        return FILES[form](records)
    return stage_data(IN_PYTHON[form](records), scratch).path.read_bytes()


def lists_in(dataset):
    assert all("lists" in column.facts for column in dataset.columns.values())
    return {name: [json.loads(cell) for cell in column[:]] for name, column in dataset.columns.items()}


@pytest.mark.parametrize("form", [*FILES, *IN_PYTHON])
@pytest.mark.parametrize("records", [CHATS, CONVERSATIONS, SENTENCES], ids=["chats", "conversations", "sentences"])
@pytest.mark.parametrize("rows", [1, 2])
def test_lists_are_kept_as_json(read, tmp_path, form, records, rows):
    read(content_of(form, records[:rows], tmp_path))

    assert lists_in(read.dataset) == as_columns(records[:rows])


@pytest.mark.parametrize("form", [*FILES, "records", "frame"])
@pytest.mark.parametrize(
    "answers",
    [[" yes", " no"], ["42", " 7"], ["1,234", "5"], [" N/A", "None"], ["1.50", "12%"], ["$5", "$6"], [" a b\n", "c "]],
    ids=repr,
)
def test_a_completion_keeps_its_exact_text(read, tmp_path, form, answers):
    records = [
        {"prompt": prompt, "completion": each} for prompt, each in zip(['Say "a": ', " b"], answers, strict=True)
    ]

    read(content_of(form, records, tmp_path))

    texts = read.dataset.columns | read.dataset.as_typed
    assert {name: column[:].tolist() for name, column in texts.items()} == as_columns(records)


def test_a_frame_may_mix_the_forms_of_messages_and_lack_some_cells(read, tmp_path):
    records = [{"messages": [said("user", [{"type": "text", "text": "a"}])], "weight": np.float32(2)}, CHATS[0]]

    columns = read(stage_data(pd.DataFrame(records), tmp_path).path.read_bytes())

    assert [json.loads(cell) for cell in columns["messages"]] == [record["messages"] for record in records]
    assert columns["tools"].tolist() == ["", json.dumps([TOOL])]
    np.testing.assert_array_equal(columns["weight"], [2, np.nan])


def test_records_that_json_cannot_hold_are_refused_by_their_number(tmp_path):
    with pytest.raises(InvalidDataset, match="Record 2 cannot be written as JSON: it holds a set"):
        stage_data([{"a": 1}, {"a": {2}}], tmp_path)


def test_other_objects_and_lists_are_read_as_before(read):
    assert read('{"messages": [{"text": "a", "y": 1}, {"text": "b", "y": 0}]}')["y"].tolist() == [1, 0]
    assert read('{"data": [{"role": "a"}, {"role": "b"}]}')["role"].tolist() == ["a", "b"]
    assert read('{"x": ["1", "2"]}\n{"x": ["1.5", "2"]}')["x"].tolist() == [[1, 2], [1.5, 2]]
    for cells in (["[0, 10]", "[10, 20]"], ["['a' 'b']", "['c']"], ["['a']", "[citation needed]"]):
        assert read(pd.DataFrame({"x": cells, "y": [1, 2]}).to_csv(index=False))["x"].tolist() == cells
        assert "lists" not in read.dataset.columns["x"].facts


def test_numbered_tags_join_although_one_file_has_them_equally_long(read):
    records = [{"words": ["a"] * count, "tags": [1] * count} for count in (1, 2, 3)]

    read({"a": json_lines(records[:2]), "b": json_lines(records[2:])})

    assert lists_in(read.dataset) == as_columns(records)


def test_json_within_parquet_is_decoded(read):
    messages = pa.array([json.dumps(each) for each in CHATS[0]["messages"]], pa.json_())

    read(parquet({"messages": pa.ListArray.from_arrays([0, 3], messages)}))

    assert lists_in(read.dataset) == {"messages": [CHATS[0]["messages"]]}


def test_class_labels_of_hugging_face_become_their_names(read, tmp_path):
    datasets = pytest.importorskip("datasets")
    labels = datasets.List(datasets.ClassLabel(names=["O", "B-x"]))
    features = datasets.Features({"tokens": datasets.List(datasets.Value("string")), "ner_tags": labels})
    dataset = datasets.Dataset.from_dict({"tokens": [["a", "b"], ["c", "d"]], "ner_tags": [[0, 1], [1, 1]]}, features)
    dataset.to_parquet(tmp_path / "all.parquet")
    dataset.remove_columns("tokens").to_parquet(tmp_path / "array.parquet")

    read((tmp_path / "all.parquet").read_bytes())
    assert lists_in(read.dataset)["ner_tags"] == [["O", "B-x"], ["B-x", "B-x"]]
    read(stage_data(dataset.select([1]), tmp_path).path.read_bytes())
    assert lists_in(read.dataset) == {"tokens": [["c", "d"]], "ner_tags": [["B-x", "B-x"]]}
    assert read((tmp_path / "array.parquet").read_bytes())["ner_tags"].tolist() == [[0, 1], [1, 1]]


def test_names_above_prose_are_a_header_without_a_warning(read):
    assert list(read("anchor,positive\n" + "".join(f"a {word},the {word}\n" for word in "vwxyz"))) == [
        "anchor",
        "positive",
    ]
    assert not read.warnings
