"""Transcripts in lists and in text files, as the usual datasets keep them."""

import io
import zipfile
from contextlib import suppress

import numpy as np
import pytest

from onnxfit.data.columns import open_dataset
from onnxfit.errors import InvalidDataset
from tests.transcripts import tiny

TEXTS = ["007", 'a "b", c', "null", "x y"]


def members_of(content, suffix):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return [archive.read(name) for name in archive.namelist() if name.endswith(suffix)]


LINES = ["a", "b", "c", "ab"]
FILES = {"png": members_of(tiny.pictures(LINES), "png"), "wav": members_of(tiny.recordings(LINES), "wav")}


def archive_of(pattern, others):
    """`pattern` names each image or clip by its row."""
    files = {pattern.format(row): content for row, content in enumerate(FILES[pattern[-3:]])}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in (files | others).items():
            archive.writestr(name, content)
    return buffer.getvalue()


def lines(form, rows=range(4), end="\n"):
    return "".join(form.format(row, TEXTS[row]) + end for row in rows)


@pytest.mark.parametrize(
    ("pattern", "others"),
    [
        ("data/rec/word {}.png", {"data/labels.txt": lines("train_data/rec/word {}.png\t{}")}),
        ("w{}.png", {"gt.txt": "\ufeff" + lines('w{}.png, "{}"', end="\r\n"), "README.txt": "Some words here"}),
        ("w{}.png", {f"w{row}.gt.txt": text + "\n" for row, text in enumerate(TEXTS)}),
        ("lines/w{}.png", {f"lines/w{row}.txt": text for row, text in enumerate(TEXTS)}),
        ("19/198/19-198-{}.wav", {"19/198/19-198.trans.txt": lines("19-198-{} {}")}),
        ("wavs/c{}.wav", {"metadata.txt": lines("c{}|as written|{}")}),
        ("c{}.wav", {f"c{row}.txt": text for row, text in enumerate(TEXTS)}),
    ],
)
def test_each_file_gets_its_text(bench, pattern, others):
    dataset = open_dataset(bench.read(archive_of(pattern, others)).path)

    files, texts = dataset.columns.values()
    assert texts[:].tolist() == TEXTS
    assert all(map(bytes.endswith, files[:], FILES[pattern[-3:]]))
    assert dataset.parts is None


@pytest.mark.parametrize(
    ("form", "column"),
    [("{0}/{1}.png\tword {1}", "text"), ("{0}/{1}.png\t{0}", "label"), ("{0}/{1}.png\t{1}\t2\t3\t4", "label")],
)
def test_folders_stay_classes_unless_the_texts_say_more(bench, form, column):
    names = [("page" + "ab"[row % 2], row) for row in range(8)]
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("labels.txt", "\n".join(form.format(*name) for name in names))
        for folder, row in names:
            archive.writestr(f"{folder}/{row}.png", FILES["png"][row % 4])

    assert list(open_dataset(bench.read(buffer.getvalue()).path).columns) == ["image", column]


def test_the_names_of_the_lists_give_the_parts(bench):
    lists = {"rec_gt_train.txt": lines("w{}.png\t{}", range(3)), "rec_gt_test.txt": lines("w{}.png\t{}", [3])}

    dataset = open_dataset(bench.read(archive_of("w{}.png", lists)).path)

    parts = {dataset.file_name_of(row): dataset.part_of(row) for row in range(4)}
    assert parts == {"w0.png": "train", "w1.png": "train", "w2.png": "train", "w3.png": "test"}


@pytest.mark.parametrize(
    ("more", "words"), [("w9.png\tgone", "line 5: 'w9.png' is no image"), ("w0.png\tother", "two different texts")]
)
def test_a_bad_line_is_named(bench, more, words):
    with pytest.raises(InvalidDataset, match=words):
        bench.read(archive_of("w{}.png", {"labels.txt": lines("w{}.png\t{}") + more}))


def test_a_damaged_list_is_read_or_refused(bench):
    generator, read = np.random.default_rng(0), 0
    for _ in range(60):
        content = bytearray(lines("w{}.png\t{}").encode())
        for place in generator.integers(len(content), size=2):
            content[place] = generator.choice(list(b"\0\t\n\r|, \xff/."))
        with suppress(InvalidDataset):
            read += bool(open_dataset(bench.read(archive_of("w{}.png", {"labels.txt": bytes(content)})).path).rows)
    assert 0 < read < 60
