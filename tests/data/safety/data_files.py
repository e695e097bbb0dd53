"""Small datasets of every format, and the means to make them lie."""

import datetime
import gzip
import io
import json
import struct
import tarfile
import zipfile
import zlib
from decimal import Decimal

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

SHEET = "xl/worksheets/sheet1.xml"


def zipped(files, method=zipfile.ZIP_DEFLATED):
    """Without the time of day, so that a seed always gives the same bytes."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return buffer.getvalue()


def restated(members, name, claimed, method=zipfile.ZIP_DEFLATED):
    """A zip whose directory gives one member the size and the checksum of `claimed`, a pair of numbers."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for each, content in members.items():
            archive.writestr(each, content)
        archive.getinfo(name).file_size, archive.getinfo(name).CRC = claimed
    return buffer.getvalue()


def understated(members, name, kept, method=zipfile.ZIP_DEFLATED):
    return restated(members, name, (kept, zlib.crc32(members[name][:kept])), method)


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def gzipped(content):
    return gzip.compress(content, 1, mtime=0)


def tar_entry(name, content=b"", form=tarfile.GNU_FORMAT, **fields):
    entry = tarfile.TarInfo(name)
    for field, value in ({"size": len(content)} | fields).items():
        setattr(entry, field, value)
    return entry.tobuf(form) + content + bytes(-len(content) % 512)


def tar_of(files, form=tarfile.GNU_FORMAT):
    return b"".join(tar_entry(name, content, form) for name, content in files.items()) + bytes(1024)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def npy_claiming(shape, descr="<f4", content=b"", fortran_order=False):
    header = repr({"descr": descr, "fortran_order": fortran_order, "shape": shape}).encode() + b"\n"
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + content


def safetensors(entries, content):
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header + content


def parquet(columns, **options):
    pq.write_table(pa.table(columns), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def workbook_parts(rows, **cells):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for place, value in cells.items():
        book.active[place] = value
    book.save(buffer := io.BytesIO())
    return {name: part for name, part in unzipped(buffer.getvalue()).items() if not name.startswith("docProps")}


def ods_parts(rows):
    """`rows` is XML."""
    spaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text"))
    content = (
        f"<office:document-content {spaces}><office:body><office:spreadsheet>"
        f'<table:table table:name="a">{rows}</table:table></office:spreadsheet></office:body></office:document-content>'
    )
    return {
        "mimetype": b"application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": b"<manifest:manifest></manifest:manifest>",
        "content.xml": content.encode(),
    }


def ods_row(value, rows=1, columns=1):
    cell = f'table:number-columns-repeated="{columns}" office:value-type="float" office:value="{value}"'
    return f'<table:table-row table:number-rows-repeated="{rows}"><table:table-cell {cell}/></table:table-row>'


def picture(kind="PNG", mode="RGB", **options):
    pixels = np.random.default_rng(0).integers(256, size=(5, 6, 3), dtype=np.uint8)
    Image.fromarray(pixels).convert(mode).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def typed_columns():
    return {
        "whole": pa.array([1, None, 3], pa.int16()),
        "real": [0.5, float("nan"), -1e300],
        "half": pa.array(np.float16([1, 2, 3])),
        "flag": [True, None, False],
        "text": ["a", "é", None],
        "class": pa.array(["01", None, "02"]).dictionary_encode(),
        "lists": [[1, 2], None, [3, 4]],
        "fixed": pa.array([[1.0], [2.0], [3.0]], pa.list_(pa.float32(), 1)),
        "words": [["a"], [], ["b", None]],
        "size": [{"w": 1, "in": {"h": "x"}}, None, {"w": 2, "in": None}],
        "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
        "money": [Decimal("1.10")] * 3,
        "time": pa.array([0, 10**9, None], pa.timestamp("ms", "UTC")),
        "times": pa.array([[0], [1], [2]], pa.list_(pa.timestamp("ns"))),
        "day": [datetime.date(2026, 1, 2)] * 3,
        "span": pa.array([1, 2, None], pa.duration("s")),
        "raw": [b"\xff", b"", None],
        "coded": pa.array([b"\xff", b"a", None]).dictionary_encode(),
        "nothing": pa.nulls(3),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 2, 2), np.float32)),
    }
