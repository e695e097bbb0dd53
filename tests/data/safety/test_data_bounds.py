"""Small uploads that ask for much, each in a real child process with little memory."""

import json
import struct
import tarfile
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pytest

from onnxfit.errors import InvalidInput, TooLarge
from onnxfit.processes import forkserver
from onnxfit.processes.child import Limits, run_task
from onnxfit.schemas.tasks import PreviewDataset, ReadDataset
from tests.data.safety import data_files as files
from tests.data.safety.data_files import gzipped, npy_claiming, tar_entry, tar_of, understated, zipped

MIB, GIB = 2**20, 2**30
TIGHT = Limits(seconds=60, memory_bytes=500 * MIB, setting_prefix="ONNXFIT_TASK")
SETTING = "ONNXFIT_MAX_UNPACKED_SIZE"
TWO = {"cat/a.png": files.picture(), "dog/b.png": files.picture()}
ROWS = [["x", "y"], [1, 2]]


@pytest.fixture(scope="module", autouse=True)
def _forkserver():
    with forkserver("onnxfit.tasks.datasets"):
        yield


@pytest.fixture
def read(tmp_path):
    def read(content, most_bytes=64 * GIB):
        (file := tmp_path / "upload").write_bytes(content)
        return run_task(ReadDataset(file, "data", tmp_path, most_bytes=most_bytes), TIGHT)

    return read


def endless(unit, mebibytes, start=b""):
    """A gzip file in parts, so its end does not tell its size."""
    return gzipped(start) + gzipped(unit * (MIB // len(unit))) * mebibytes


def overlapping():
    """All entries of the directory lead to the first one's content."""
    content = bytearray(zipped({f"cat/{number}.png": TWO["cat/a.png"] for number in range(3)}))
    at = 0
    while (at := content.find(b"PK\1\2", at + 1)) > 0:
        content[at + 42 : at + 46] = bytes(4)
    return bytes(content)


def with_directory(entries):
    content = zipped({"cat/a.png": b""})
    start, end = content.index(b"PK\1\2"), content.index(b"PK\5\6")
    ending = content[end : end + 12] + struct.pack("<I", (end - start) * entries) + content[end + 16 :]
    return content[:start] + content[start:end] * entries + ending


def repeated_text(rows, in_lists=False):
    texts = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["x" * 100_000])
    column = pa.FixedSizeListArray.from_arrays(texts, 100) if in_lists else texts
    return files.parquet({"text": column}, store_schema=False, write_statistics=False)


def records(*values):
    return "\n".join(map(json.dumps, values)).encode()


PAST_THE_LIMIT = {
    "gzip": lambda: endless(b"1\n", 4000),
    "zip": lambda: zipped(TWO | {"cat/c.png": bytes(5 * MIB)}),
    "zip of many entries": lambda: with_directory(300_000),
    "tar": lambda: endless(b"\0", 4000, tar_entry("cat/a.png", size=4000 * MIB)),
    "tar of what is skipped": lambda: endless(b"\0", 4000, tar_entry(".hidden", size=4000 * MIB)),
    "tar of many entries": lambda: endless(tar_entry("cat/", type=tarfile.DIRTYPE), 4000),
    "tar of long headers": lambda: (
        gzipped(tar_entry(".a", b"", tarfile.PAX_FORMAT, pax_headers={"a": "b" * 50_000})) * 99
    ),
    "gzip in a zip": lambda: zipped(TWO | {"t.csv.gz": endless(b"1\n", 4000)}),
    "many gzips in a zip": lambda: zipped(
        TWO | {f"{at}.csv.gz": gzipped(b"x\n" + b"long " * 200_000) for at in range(9)}
    ),
    "workbook in a gzip in a zip": lambda: zipped(
        TWO | {"t.xlsx.gz": gzipped(zipped(files.workbook_parts(ROWS) | {"more": bytes(5 * MIB)}))}
    ),
    "npz": lambda: zipped({"x.npy": files.npy(np.zeros(MIB))}),
    "bytes that widen to text": lambda: zipped({"x.npy": files.npy(np.zeros(2 * MIB, "S1"))}),
    "Parquet's dictionary": lambda: repeated_text(100_000),
    "Parquet's dictionary in lists": lambda: repeated_text(100_000, in_lists=True),
    "Parquet's lists": lambda: files.parquet({"x": pa.FixedSizeListArray.from_arrays(np.zeros(MIB), MIB)}),
    "far cell": lambda: zipped(files.workbook_parts(ROWS, XFD1048576=1)),
    "repeated cells": lambda: zipped(files.ods_parts(files.ods_row(1, 1000, 1000))),
    "JSON of rare keys": lambda: records(*({f"k{row}": 1} for row in range(50_000))),
    "JSON with one long list": lambda: records({"x": [0] * 100_000, "y": 1}, *[{"y": 1}] * 50_000),
}


@pytest.mark.parametrize("make", PAST_THE_LIMIT.values(), ids=PAST_THE_LIMIT)
def test_what_unpacks_past_the_limit_is_refused_by_the_settings_name(read, make):
    with pytest.raises(TooLarge, match=SETTING):
        read(make(), most_bytes=4 * MIB)


def claiming(kind, side):
    content = files.picture(kind)
    if kind == "PNG":
        header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
        return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    at, form = {"JPEG": (content.find(b"\xff\xc0") + 5, ">HH"), "GIF": (6, "<HH"), "BMP": (18, "<II")}[kind]
    return content[:at] + struct.pack(form, side, side) + content[at + struct.calcsize(form) :]


def sheet_with_more_than_it_says():
    parts = files.workbook_parts(ROWS)
    return understated(parts | {files.SHEET: parts[files.SHEET] + b" " * MIB}, files.SHEET, len(parts[files.SHEET]))


WHATEVER_THE_LIMIT = {
    "bzip2": (lambda: understated(TWO | {"cat/c.png": bytes(MIB)}, "cat/c.png", 9, zipfile.ZIP_BZIP2), "than Deflate"),
    "LZMA": (lambda: zipped({"x.npy": files.npy(np.ones(1))}, zipfile.ZIP_LZMA), "than Deflate"),
    "overlapping members": (overlapping, "overlaps another"),
    "understated sheet": (sheet_with_more_than_it_says, "workbook is damaged"),
    "zip in a zip": (lambda: zipped({"inner.zip": zipped(TWO)}), "'inner.zip' is not a NumPy array"),
    "tar in a tar": (lambda: tar_of({"inner.tar": tar_of(TWO)}), "holds no images"),
    "gzip in a gzip": (lambda: gzipped(endless(b"1\n", 4000)), "no format"),
    "tar's long name": (lambda: endless(b"a", 4000, tar_entry("a", type=b"L", size=4000 * MIB)), "headers take more"),
    "tar's pax header": (lambda: endless(b"1", 4000, tar_entry("a", type=b"x", size=4000 * MIB)), "headers take more"),
    "tar's chain of headers": (lambda: endless(tar_entry("a", b"a", type=b"L"), 4000), "headers take more"),
    "tar that goes backwards": (lambda: tar_entry(".a") + tar_entry(".b", size=-1024) + bytes(1024), "impossible"),
    "deep path": (lambda: zipped(TWO | {"a/" * 30_000 + "c.png": b""}), "over 1,024 characters"),
    "shape": (lambda: zipped({"x.npy": npy_claiming((10**12, 10**6))}), "as many values as its shape"),
    "shape of an npy": (lambda: npy_claiming((2**62, 4)), "as many values as its shape"),
    "empty rows": (lambda: zipped({"x.npy": npy_claiming((10**15, 0))}), "rows hold no values"),
    "empty rows of an npy": (lambda: npy_claiming((10**15, 0)), "rows hold no values"),
    "empty rows of a tensor": (
        lambda: files.safetensors({"x": {"dtype": "F32", "shape": [10**15, 0], "data_offsets": [0, 0]}}, b""),
        "rows hold no values",
    ),
    "array's header": (lambda: zipped({"x.npy": b"\x93NUMPY\2\0\xff\xff\xff\xff" + bytes(MIB)}), "not a NumPy array"),
    "far cell": (lambda: zipped(files.workbook_parts(ROWS, ZZ1000000=1)), "column 702 and row 1,000,000.*only 5"),
    "repeated cells": (lambda: zipped(files.ods_parts(files.ods_row(1, 1_000_000, 90))), "column 90 and row 1,000,000"),
    **{
        f"huge {kind}": (lambda kind=kind: zipped(TWO | {"cat/c.png": claiming(kind, 60_000)}), "80,000,000 pixels")
        for kind in ("PNG", "JPEG", "GIF", "BMP")
    },
    "endless line": (lambda: endless(b"a", 20, b"x\n"), "longer than the limit of 16,777,216"),
    "endless line below a table": (lambda: endless(b"a", 20, b"x,y\n" + b"1,2\n" * 999), "longer than the limit"),
    "endless quote": (lambda: endless(b"a" * 1023 + b"\n", 20, b'x,y\n1,"'), "Line 2 has a quote"),
    "endless JSON": (lambda: endless(b"a", 130, b'{"x": "'), "limit of 134,217,728 characters"),
    "columns": (lambda: (b"1," * 2 * MIB + b"\n") * 3, "100,000 columns"),
    "quoted columns": (lambda: b'"1",' * MIB, "100,000 columns"),
    "columns of JSON": (lambda: records([[1] * 200_000]), "100,000 columns"),
    "long key of many keys": (lambda: records({"y": 1, "k" * MIB: dict.fromkeys(range(9999), 1)}), "over 4,096"),
    "blank lines in JSON": (lambda: b"[[1]" + b"\n" * (MIB - 9) + b"x", "not valid JSON"),
}


@pytest.mark.parametrize(("make", "cause"), WHATEVER_THE_LIMIT.values(), ids=WHATEVER_THE_LIMIT)
def test_what_no_real_dataset_needs_is_refused_with_the_cause(read, make, cause):
    with pytest.raises((InvalidInput, TooLarge), match=cause):
        read(make())


def test_a_member_gives_no_more_than_its_header_says(read):
    picture = TWO["cat/a.png"]
    stored = read(understated(TWO | {"cat/c.png": picture + bytes(8 * MIB)}, "cat/c.png", len(picture)), MIB)
    assert stored.description.rows == 3
    assert stored.path.stat().st_size < MIB


def test_a_far_cell_that_has_only_a_style_is_harmless(read):
    parts = files.workbook_parts(ROWS)
    far = b'<row r="1048576"><c r="XFC1048576" s="0"/><c r="XFD1048576" s="0"></c></row></sheetData>'
    assert read(zipped(parts | {files.SHEET: parts[files.SHEET].replace(b"</sheetData>", far)})).description.rows == 1


def test_empty_cells_that_fill_up_an_opendocument_sheet_are_harmless(read):
    empty = '<table:table-cell table:number-columns-repeated="16384"/>'
    rows = files.ods_row(0.5, 3, 2) + f'<table:table-row table:number-rows-repeated="1048573">{empty}</table:table-row>'
    assert read(zipped(files.ods_parts(rows)), MIB).description.rows == 3


def test_one_long_text_does_not_widen_the_values_beside_it(read, tmp_path):
    stored = read(records({"x": ["a" * MIB, *[1] * 9999], "y": 0}, *[{"x": "b", "y": 1}] * 9999))
    shown = run_task(PreviewDataset(stored.path, rows=2), TIGHT)
    assert shown.rows[1] == {"x": "b", "y": 1}
    assert len(shown.columns[0].distinct) == 2


@pytest.mark.slow
def test_repeated_text_within_the_limit_is_decoded_a_little_at_a_time(read):
    assert read(repeated_text(8000)).path.stat().st_size > 8000 * 100_000
