"""Uploads of images."""

import stat
import struct
import tarfile
import zipfile
import zlib
from functools import partial

import numpy as np
import pytest
from PIL import Image

from onnxfit.data.columns import open_dataset
from onnxfit.errors import InvalidDataset, TooLarge
from onnxfit.schemas.tasks import ReadDataset
from tests.data.images.pictures import noise, saved, tarred, zipped

A, B, C = (saved(noise(seed)) for seed in range(3))
TWO = {"cat/a.png": A, "dog/b.png": B}
packers = pytest.mark.parametrize("pack", [zipped, tarred, partial(tarred, mode="w:gz")], ids=["zip", "tar", "tgz"])


@pytest.fixture
def read(tmp_path):
    def columns_and_description(content, **options):
        (tmp_path / "upload").write_bytes(content)
        stored = ReadDataset(tmp_path / "upload", "upload", tmp_path, **options).run()
        columns = open_dataset(stored.path).columns
        return {name: column[:].tolist() for name, column in columns.items()}, stored.description

    return columns_and_description


@packers
@pytest.mark.parametrize("wrapper", ["", "./", "pets/", "data/train/"])
def test_folders_become_labels_and_files_are_kept_in_sorted_order(read, pack, wrapper):
    files = {"dog/b.png": B, "cat/z.PNG": C, "cat/no-suffix": A, "cat/Thumbs.db": b"x", "cat/._z.PNG": b"x"}
    files = {wrapper + name: content for name, content in files.items()}
    columns, description = read(pack(files | {"__MACOSX/cat/a.png": b"x", "README.txt": b"Pets"}))

    assert columns == {"image": [A, C, B], "label": ["cat", "cat", "dog"]}
    assert (description.columns[0].dtype, description.columns[0].shape) == ("image", [12, 12, 3])
    assert [(each.code, "1 of" in each.detail) for each in description.warnings] == [("files_skipped", True)]


def test_numbered_folders_give_numbers_and_sides_that_differ_are_left_open(read):
    columns, description = read(zipped({"10/a.png": A, "9/b.png": saved(noise(width=5, channels=1))}))
    assert (columns["label"], description.columns[0].shape) == ([10, 9], [12, None, None])


def test_a_train_may_be_a_class(read):
    assert read(zipped({"bus/a.png": A, "train/b.png": B}))[0]["label"] == ["bus", "train"]


@packers
@pytest.mark.parametrize("names", [("b.png", "a.png"), ("pics/b.png", ".\\pics\\a.png"), ("b", "a")])
def test_a_table_gives_each_named_image_its_targets(read, pack, names):
    table = "file,age,kind\n{},1.5,dog\n{},2.5,cat\n".format(*names).encode()
    files = {"set/pics/a.png": A, "set/pics/b.png": B, "set/pics/c.png": C, "set/labels.csv": table}
    columns, description = read(pack(files))

    assert columns == {"file": [B, A], "age": [1.5, 2.5], "kind": ["dog", "cat"]}
    assert [(each.code, "c.png" in each.detail) for each in description.warnings] == [("images_unused", True)]


def claiming_size(side):
    header = b"IHDR" + struct.pack(">II", side, side) + A[24:29]
    return A[:12] + header + struct.pack(">I", zlib.crc32(header)) + A[33:]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (TWO | {"dog/c.jpg": b"<html>"}, "'dog/c.jpg' is broken"),
        (TWO | {"dog/c.jpg": b""}, "'dog/c.jpg' is broken"),
        (TWO | {"dog/c.png": A[:200]}, "'dog/c.png' cannot be read"),
        (TWO | {"dog/c.jpg": saved(noise(0, 64, 64), "JPEG")[:-300]}, "'dog/c.jpg' cannot be read"),
        (TWO | {"dog/c.png": claiming_size(10_000)}, "'dog/c.png' has more than"),
        (TWO | {"dog/c.png": claiming_size(100_000)}, "'dog/c.png' has more than"),
        (TWO | {"dog/c.tif": saved(Image.fromarray(np.ones((2, 2), np.float32)), "TIFF")}, "range is unknown"),
        (TWO | {"c.png": C}, "'c.png' lies beside"),
        (TWO | {"dog/old/c.png": C}, "'dog/old/c.png' lies in a folder within"),
        ({"cat/a.png": A, "cat/b.png": B}, "one folder"),
        ({"train/a.png": A, "val/b.png": B}, "'train', 'val' look like parts"),
        ({"x/Train/all/a.png": A, "x/test_set/all/b.png": B}, "their images have no classes"),
        (TWO | {"t.csv": b"file,y\na.png,1\nlost.png,2\n"}, "row 2: 'lost.png' is no image"),
        (TWO | {"dog/a.png": C, "t.csv": b"file,y\na.png,1\nb.png,2\n"}, "'a.png' could be any of"),
        (TWO | {"t.csv": b"file,y\na.png,1\n", "v.csv": b"file,y\nb.png,1\n"}, "Both 't.csv' and 'v.csv'"),
    ],
)
def test_what_is_broken_or_unclear_is_refused_by_name(read, files, words):
    with pytest.raises(InvalidDataset, match=words):
        read(zipped(files))


@packers
@pytest.mark.parametrize("name", ["../c.png", "/cat/c.png", "cat/../../c.png", "..\\c.png", "C:\\c.png"])
def test_a_path_outside_the_archive_is_refused(read, pack, name):
    with pytest.raises(InvalidDataset, match="outside the archive"):
        read(pack(TWO | {name: C}))


def test_links_are_refused(read):
    soft, hard, in_zip = tarfile.TarInfo("cat/c.png"), tarfile.TarInfo("cat/c.png"), zipfile.ZipInfo("cat/c.png")
    soft.type, hard.type, soft.linkname, hard.linkname = tarfile.SYMTYPE, tarfile.LNKTYPE, "a.png", "cat/a.png"
    in_zip.external_attr = stat.S_IFLNK << 16
    for content in (tarred(TWO | {soft: b""}), tarred(TWO | {hard: b""}), zipped(TWO | {in_zip: b"a.png"})):
        with pytest.raises(InvalidDataset, match="is a link"):
            read(content)


@packers
def test_an_archive_that_unpacks_past_the_limit_is_refused(read, pack):
    with pytest.raises(TooLarge, match="100,000 bytes"):
        read(pack(TWO | {"cat/c.png": bytes(100_000)}), most_bytes=100_000)


def test_an_archive_cut_short_is_refused_even_between_two_files(read):
    whole = tarred(TWO | {"dog/c.png": C})
    between = whole[: whole.index(b"dog/c.png")]
    for content in (between, whole[:700], tarred(TWO, "w:gz")[:-20], zipped(TWO)[:-40]):
        with pytest.raises(InvalidDataset, match="archive is damaged or cut short"):
            read(content)


@pytest.mark.parametrize("ids", [("2", "1", "3"), ("002", "001", "003")])
def test_a_table_may_name_its_images_by_number(bench, ids):
    files = {f"part{at % 2}/{name}.png": saved(noise(at)) for at, name in enumerate(ids)}
    table = "\n".join(["label,id", *(f"{label},{name}" for label, name in zip((1, 1, 2), ids, strict=True))])
    columns = open_dataset(bench.read(zipped(files | {"labels.csv": table.encode()})).path).columns

    assert columns["label"].tolist() == [1, 1, 2]
    assert columns["id"][:].tolist() == list(files.values())
