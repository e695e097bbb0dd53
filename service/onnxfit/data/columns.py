"""A stored dataset: typed columns in one file, mapped into memory and never read whole.

The file is a plain tar of `manifest.json` and one `.npy` for each column. For text and files that holds offsets into a
`.bytes` member. Each row's part and file name, where it has them, lie beside the columns. Tar aligns its members, so
they can be mapped where they lie.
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
from onnxfit.data.parts import Part
from onnxfit.errors import InvalidDataset, TooLarge
from onnxfit.schemas.descriptions import ColumnInfo
from onnxfit.user_text import is_unicode

FORMAT_VERSION = 2
_VERSION_WITHOUT_PARTS = 1  # a reader of that format would train on the test part
MOST_COLUMNS = 100_000
MOST_AXES = 32  # as in some of NumPy's functions
_LONGEST_NAME = 4096
_MANIFEST, _PARTS, _FILE_NAMES = "manifest.json", "parts", "file_names"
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

    @classmethod
    def of_texts(cls, name: str, texts: Iterable[str]) -> "RaggedSource":
        cells = [text.encode(errors="replace") for text in texts]
        return cls(name, TextColumn.kind, np.cumsum([0, *map(len, cells)]), cells)


@dataclass(frozen=True)
class ColumnDataset:
    """A dataset: columns by name, all with the same number of rows."""

    columns: dict[str, Column]
    # For a table's columns whose values do not tell their spelling, such as `007`, `yes` or `NA`: the cells as text.
    as_typed: dict[str, TextColumn] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)  # by column, from a table's row of units
    parts: Array | None = None  # each row's `Part`, if the dataset has parts of its own
    file_names: TextColumn | None = None  # each row's image, by its path in the upload

    @property
    def part_columns(self) -> set[str]:
        """The table's columns that the `parts` were read from."""
        texts = {name: column for name, column in self.columns.items() if isinstance(column, TextColumn)}
        return {name for name, column in texts.items() if "names_parts" in column.facts}

    def part_of(self, row: int) -> str | None:
        """The name of a row's part, or None if the dataset has no parts."""
        return None if self.parts is None else Part(self.parts[row]).label

    def file_name_of(self, row: int) -> str | None:
        """The path of a row's image in the upload, or None if that was not kept."""
        return None if self.file_names is None else self.file_names.texts(np.array([row]))[0]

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
    path: Path,
    columns: Sequence[ColumnSource | RaggedSource],
    units: dict[str, str] | None = None,
    parts: Array | None = None,
    file_names: Iterable[str] | None = None,
) -> None:
    """Write columns to a dataset file, streaming each in turn. The other arguments are as in `ColumnDataset`."""
    entries = []
    for column in columns:
        entry: dict[str, Any] = {"name": column.name}
        if isinstance(column, RaggedSource):
            entry |= {"kind": column.kind, "facts": column.facts}
        entries.append(entry)
    version = _VERSION_WITHOUT_PARTS if parts is None else FORMAT_VERSION
    manifest = json.dumps({"version": version, "columns": entries, "units": units or {}}).encode()
    with path.open("wb") as file:
        _write_member(file, _MANIFEST, len(manifest), [manifest])
        for position, column in enumerate(columns):
            _write_column(file, str(position), column)
        if parts is not None:
            codes = parts.astype(np.uint8)
            _write_column(file, _PARTS, ColumnSource(_PARTS, codes.dtype, codes.shape, [codes.data]))
        if file_names is not None:
            _write_column(file, _FILE_NAMES, RaggedSource.of_texts(_FILE_NAMES, file_names))
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def open_dataset(path: Path) -> ColumnDataset:
    """Map a dataset file into memory. No values are read until they are used."""
    content = np.memmap(path, np.uint8, "r")
    with tarfile.open(path, "r:") as archive, path.open("rb") as file:
        members = {member.name: member for member in archive}

        def array(stem: str) -> Array:
            file.seek(members[f"{stem}.npy"].offset_data)
            npy.read_magic(file)
            shape, _, dtype = npy.read_array_header_1_0(file)
            return np.ndarray(shape, dtype, content, file.tell())

        def ragged(stem: str) -> tuple[Array, Array]:
            member = members[f"{stem}.bytes"]
            return array(stem), np.ndarray(member.size, np.uint8, content, member.offset_data)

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
            stem = str(position)
            if f"{stem}.bytes" not in members:
                columns[entry["name"]] = array(stem)
            elif entry["facts"].get("as_typed"):
                as_typed[entry["name"]] = TextColumn(*ragged(stem), entry["facts"])
            elif entry["kind"] == TextColumn.kind:
                columns[entry["name"]] = TextColumn(*ragged(stem), entry["facts"])
            else:
                columns[entry["name"]] = FileColumn(entry["kind"], *ragged(stem), entry["facts"])
        parts = array(_PARTS) if f"{_PARTS}.npy" in members else None
        file_names = TextColumn(*ragged(_FILE_NAMES), {}) if f"{_FILE_NAMES}.npy" in members else None
    return ColumnDataset(columns, as_typed, manifest.get("units", {}), parts, file_names)


def _write_column(file: IO[bytes], stem: str, column: ColumnSource | RaggedSource) -> None:
    if isinstance(column, RaggedSource):
        _write_member(file, f"{stem}.bytes", int(column.offsets[-1]), column.content)
        offsets = np.ascontiguousarray(column.offsets, np.int64)
        column = ColumnSource(column.name, offsets.dtype, offsets.shape, [offsets.data])
    header = io.BytesIO()
    fields = {"descr": npy.dtype_to_descr(column.dtype), "fortran_order": False, "shape": column.shape}
    npy.write_array_header_1_0(header, fields)
    size = header.tell() + math.prod(column.shape) * column.dtype.itemsize
    _write_member(file, f"{stem}.npy", size, [header.getvalue()], column.content)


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
