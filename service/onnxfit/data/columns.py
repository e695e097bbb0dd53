"""A stored dataset: typed columns in one file, mapped into memory and never read whole.

The file is a plain tar of `manifest.json` and one `.npy` for each column. For text and files that holds offsets into a
`.bytes` member. Tar aligns its members, so they can be mapped where they lie.
"""

import io
import json
import math
import tarfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from onnxfit.data.lazy import Array, Column, FileColumn, LazyColumn, RowSubset, TextColumn, missing_rows
from onnxfit.errors import InvalidDataset, TooLarge
from onnxfit.schemas.descriptions import ColumnInfo
from onnxfit.user_text import is_unicode

FORMAT_VERSION = 1
MOST_COLUMNS = 100_000
MOST_AXES = 32  # as in some of NumPy's functions
_LONGEST_NAME = 4096
_MANIFEST = "manifest.json"
Bytes = bytes | memoryview


@dataclass(frozen=True)
class ColumnSource:
    """A column on its way to disk. `content` yields its bytes in C order. A missing number is NaN."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    content: Iterable[Bytes]


@dataclass(frozen=True)
class RaggedSource:
    """Text or files on their way to disk, as `lazy.Ragged` describes them."""

    name: str
    kind: str  # "text", or the kind of a `FileColumn`
    offsets: Array  # int64, from 0, and one more than there are rows
    content: Iterable[Bytes]
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ColumnDataset:
    """A dataset: columns by name, all with the same number of rows."""

    columns: dict[str, Column]
    # For a table's columns whose values do not tell their spelling, such as `007`, `yes` or `NA`: the cells as text.
    as_typed: dict[str, TextColumn] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)  # by column, from a table's row of units

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def as_uploaded(self) -> dict[str, Column]:
        """The columns as a user is shown them.

        Numbers in quotes count as strings until a job needs them as numbers. Amounts always count as numbers.
        """
        quoted = {name: text for name, text in self.as_typed.items() if "quoted" in text.facts}
        return self.columns | {name: text for name, text in quoted.items() if "unit" not in text.facts}

    def row_shape(self, names: Sequence[str]) -> tuple[int, ...]:
        """The shape of a row of one column, or of several columns flattened side by side."""
        shapes = [self.columns[name].shape[1:] for name in names]
        return shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)

    def only(self, rows: Array) -> "ColumnDataset":
        """A view of these rows."""
        return ColumnDataset({name: RowSubset(column, rows) for name, column in self.columns.items()})

    def varied(self, seed: int, epoch: int) -> "ColumnDataset":
        """The dataset as augmented for one epoch."""
        lazy = {name: each.varied(seed, epoch) for name, each in self.columns.items() if isinstance(each, LazyColumn)}
        return ColumnDataset(self.columns | lazy)

    def describe(self) -> list[ColumnInfo]:
        described = []
        for name, column in self.as_uploaded.items():
            dtype = "str" if column.dtype.kind == "U" else column.dtype.name
            shape: list[int | None] = list(column.shape[1:])
            if isinstance(column, FileColumn):
                dtype, shape = column.kind, column.facts["shape"]
            described.append(ColumnInfo(name=name, dtype=dtype, shape=shape, missing=int(missing_rows(column).sum())))
        return described


def check_column_count(count: int) -> None:
    if count > MOST_COLUMNS:
        raise TooLarge(
            f"The dataset has more than the limit of {MOST_COLUMNS:,} columns. Send wide rows as one array, in an .npz."
        )


def check_column_name(name: str) -> None:
    """Refuse a name that databases and JSON cannot hold, or one so long that it would swell every list of datasets."""
    if len(name) > _LONGEST_NAME:
        raise InvalidDataset(f"The column name that begins {name[:100]!r} has over {_LONGEST_NAME:,} characters.")
    if "\0" in name:
        raise InvalidDataset(f"The column name {name[:100]!r} holds a NUL character. Check the file's encoding.")
    if not is_unicode(name):
        raise InvalidDataset(f"The column name {name[:100]!r} is not valid Unicode.")


def write_dataset(
    path: Path, columns: Sequence[ColumnSource | RaggedSource], units: dict[str, str] | None = None
) -> None:
    """Write columns to a dataset file, streaming each in turn. `units` are by column name."""
    entries = []
    for column in columns:
        entry: dict[str, Any] = {"name": column.name}
        if isinstance(column, RaggedSource):
            entry |= {"kind": column.kind, "facts": column.facts}
        entries.append(entry)
    manifest = json.dumps({"version": FORMAT_VERSION, "columns": entries, "units": units or {}}).encode()
    with path.open("wb") as file:
        _write_member(file, _MANIFEST, len(manifest), [manifest])
        for position, column in enumerate(columns):
            if isinstance(column, RaggedSource):
                _write_member(file, f"{position}.bytes", int(column.offsets[-1]), column.content)
                offsets = np.ascontiguousarray(column.offsets, np.int64)
                column = ColumnSource(column.name, offsets.dtype, offsets.shape, [offsets.data])
            header = io.BytesIO()
            fields = {"descr": npy.dtype_to_descr(column.dtype), "fortran_order": False, "shape": column.shape}
            npy.write_array_header_1_0(header, fields)
            size = header.tell() + math.prod(column.shape) * column.dtype.itemsize
            _write_member(file, f"{position}.npy", size, [header.getvalue()], column.content)
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def open_dataset(path: Path) -> ColumnDataset:
    """Map a dataset file into memory. No values are read until they are used."""
    content = np.memmap(path, np.uint8, "r")
    with tarfile.open(path, "r:") as archive, path.open("rb") as file:
        members = {member.name: member for member in archive}
        file.seek(members[_MANIFEST].offset_data)
        manifest = json.loads(file.read(members[_MANIFEST].size))
        if manifest["version"] > FORMAT_VERSION:
            raise InvalidDataset(
                f"A newer onnxfit stored this dataset, in format {manifest['version']}. This one reads formats up to "
                f"{FORMAT_VERSION}. Upgrade onnxfit, or upload the data again.",
                "newer_format",
            )
        columns: dict[str, Column] = {}
        as_typed: dict[str, TextColumn] = {}
        for position, entry in enumerate(manifest["columns"]):
            file.seek(members[f"{position}.npy"].offset_data)
            npy.read_magic(file)
            shape, _, dtype = npy.read_array_header_1_0(file)
            array = np.ndarray(shape, dtype, content, file.tell())
            if not (member := members.get(f"{position}.bytes")):
                columns[entry["name"]] = array
                continue
            rows = np.ndarray(member.size, np.uint8, content, member.offset_data)
            if entry["facts"].get("as_typed"):
                as_typed[entry["name"]] = TextColumn(array, rows, entry["facts"])
            elif entry["kind"] == TextColumn.kind:
                columns[entry["name"]] = TextColumn(array, rows, entry["facts"])
            else:
                columns[entry["name"]] = FileColumn(entry["kind"], array, rows, entry["facts"])
    return ColumnDataset(columns, as_typed, manifest.get("units", {}))


def _write_member(file: IO[bytes], name: str, size: int, *parts: Iterable[Bytes]) -> None:
    """Write one tar member from streams of bytes, which tarfile itself could only take from a file."""
    member = tarfile.TarInfo(name)
    member.size = size
    file.write(member.tobuf(tarfile.GNU_FORMAT))
    start = file.tell()
    for part in parts:
        file.writelines(part)
    assert file.tell() - start == size
    file.write(bytes(-size % tarfile.BLOCKSIZE))
