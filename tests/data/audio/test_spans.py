"""Spans of time, in each way that people save them."""

import json

import numpy as np
import pytest

from onnxfit.data.audio.spans import unpack
from onnxfit.data.preview import preview
from onnxfit.errors import InvalidDataset
from tests.audio.sounds import saved, tone

CLIPS = {f"wav/{name}.wav": saved(tone(hertz, 8000)) for name, hertz in {"a": 300, "b": 500, "c": 700}.items()}
WANTED = [[(0.25, 0.5, "dog"), (0.75, 1.0, "cat")], [(0.0, 0.125, "dog")], []]
OBJECTS = [[{"start": start, "end": end, "label": label} for start, end, label in own] for own in WANTED]
PAIRS = [[[start, end] for start, end, _ in own] for own in WANTED]


def jsonl(key, lists):
    return "\n".join(json.dumps({"path": f"{name}.wav", key: own}) for name, own in zip("abc", lists, strict=True))


def in_cells(lists):
    return "file,segments\n" + "".join(f'{name}.wav,"{own}"\n' for name, own in zip("abc", lists, strict=True))


LABELLED = {
    "a row for each": {"s.csv": "file,start,end,label\na.wav,0.75,1,cat\nb.wav,0,0.125,dog\na.wav,0.25,0.5,dog"},
    "DCASE": {
        "s.tsv": "filename\tonset\toffset\tevent_label\n"
        "a.wav\t.25\t.5\tdog\na.wav\t.75\t1\tcat\nb.wav\t0\t.125\tdog\nc.wav\t\t\t"
    },
    "milliseconds": {"s.csv": "file;Start (ms);Duration (ms);class\na;250;250;dog\na;750;250;cat\nb;0;125;dog"},
    "samples": {"s.csv": "file,start_sample,end_sample,label\na,2000,4000,dog\na,6000,8000,cat\nb,0,1000,dog"},
    "objects": {"s.jsonl": jsonl("events", OBJECTS)},
    "pandas' objects": {"s.csv": in_cells(OBJECTS)},
    "Audacity": {
        "wav/a.txt": "0.250000\t0.500000\tdog\r\n\\\t100.0\t900.0\r\n0.750000\t1.000000\tcat\r\n",
        "labels/b.txt": "0,000000\t0,125000\tdog\n".encode("utf-16"),
        "wav/c.txt": "",
    },
    "RTTM": {
        "all.rttm": "".join(
            f"SPEAKER {name} 1 {start} {end - start} <NA> <NA> {label} <NA> <NA>\n"
            for name, own in zip("abc", WANTED, strict=True)
            for start, end, label in own
        )
    },
}
UNLABELLED = {
    "a row for each": {"s.csv": "file,start,end\na.wav,0.25,0.5\na.wav,0.75,1\nb.wav,0:00,0:00.125"},
    "pairs": {"s.jsonl": jsonl("speech", PAIRS)},
    "pandas' tuples": {"s.csv": in_cells([list(map(tuple, own)) for own in PAIRS])},
}


def spans_of(dataset):
    return [unpack(cell) for cell in dataset.columns["spans"][:]]


@pytest.mark.parametrize("files", LABELLED.values(), ids=LABELLED)
def test_each_form_gives_a_row_for_each_clip_with_its_spans(upload, files):
    assert spans_of(upload(CLIPS | files)) == WANTED
    counts = [(each.name, each.rows, each.count) for each in upload.description.classes["spans"]]
    assert counts == [("cat", 1, 1), ("dog", 2, 2)]
    assert "files_skipped" not in upload.warnings


@pytest.mark.parametrize("files", UNLABELLED.values(), ids=UNLABELLED)
def test_spans_need_no_labels(upload, files):
    assert spans_of(upload(CLIPS | files)) == [[(*pair, "") for pair in own] for own in PAIRS]


def test_lists_of_one_length_are_spans_too(upload):
    assert spans_of(upload(CLIPS | {"s.jsonl": jsonl("spans", [[[0, 0.5]]] * 3)})) == [[(0, 0.5, "")]] * 3


def test_a_column_with_one_value_for_each_clip_stays_and_spans_are_previewed(upload):
    dataset = upload(CLIPS | {"s.csv": "file,start,end,speaker\na,0,0.5,ann\na,0.6,0.7,ann\nb,0,1,bob"})

    assert [(row["spans"], row["speaker"]) for row in preview(dataset, 3).rows] == [
        ("0 to 0.5 s, 0.6 to 0.7 s", "ann"),
        ("0 to 1 s", "bob"),
        ("no spans", None),
    ]
    assert "wav/c.wav" in upload.warnings["clips_without_spans"]


def test_the_clips_of_a_part_that_is_not_annotated_are_not_taken_for_silence(upload):
    a, b, c = CLIPS.values()
    dataset = upload({"train/a.wav": a, "train/b.wav": b, "test/c.wav": c, "s.csv": "file,start,end\na.wav,0,1"})

    assert dataset.file_names.texts(np.arange(dataset.rows)) == ["a.wav", "b.wav"]


def test_times_within_the_recordings_that_whole_clips_were_cut_from_are_plain_columns(upload):
    table = "file,start,end,fold,class\na.wav,58.5,62.5,1,dog\nb.wav,0,4,2,cat\nc.wav,3,7,1,cat"

    assert list(upload(CLIPS | {"s.csv": table}).columns) == ["audio", "start", "end", "fold", "class"]
    assert "annotations_unused" in upload.warnings


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"s.csv": "file,start,end\na,0,1\nb,0.5,0.25"}, "'s.csv', row 2: the span from 0.5 to 0.25 s ends before"),
        ({"s.csv": "file,start,end\na,0,1\nb,0.5,"}, "row 2: a span needs both"),
        ({"s.csv": "file,start,end\na,250,500"}, "'wav/a.wav' lasts 1 s, but has a span from 250 to 500 s"),
        ({"s.csv": "file,start,end\na.wav,0,1\nd.wav,0,1"}, "'d.wav' is no clip"),
        ({"s.jsonl": jsonl("spans", [[[0, 1]], [[0, 1], [2]], []])}, r"row 2: \[2\] is neither"),
        ({"wav/a.txt": "0\t1\tdog\nsoon\t1\tcat"}, "'wav/a.txt', line 2: 'soon' is not a time"),
        ({"x.rttm": "SPEAKER d 1 0 1 <NA> <NA> x"}, "line 1: 'd' names no clip"),
    ],
)
def test_a_faulty_span_is_refused_with_its_place(upload, files, cause):
    with pytest.raises(InvalidDataset, match=cause):
        upload(CLIPS | files)


@pytest.mark.parametrize("name", ["class_name", "animal"])
def test_labels_under_another_name_are_not_lost(upload, name):
    table = f"file,id,start,end,{name},room\na,s1,0.25,0.5,dog,x\na,s2,0.75,1,cat,x\nb,s3,0,0.125,dog,y"

    assert spans_of(upload(CLIPS | {"s.csv": table})) == WANTED
    assert "'id'" in upload.warnings["columns_left_out"]


@pytest.mark.parametrize("cells", ["en,de", "2024-01-05 10:00,2024-01-05 10:01"])
def test_columns_that_are_only_named_like_times_stay_as_they_are(upload, cells):
    table = "file,from,to,label\n" + "".join(f"{name}.wav,{cells},x\n" for name in "abc")

    assert list(upload(CLIPS | {"s.csv": table}).columns) == ["audio", "from", "to", "label"]


def test_spoken_numbers_are_a_transcript_and_no_span(upload):
    dataset = upload(CLIPS | {"wav/a.txt": "0 1 7", "wav/b.txt": "0 1", "wav/c.txt": "4"})

    assert dataset.columns["text"].texts(np.arange(3)) == ["0 1 7", "0 1", "4"]
