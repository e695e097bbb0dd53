"""A stored dataset: typed columns in one file, mapped into memory and never read whole.

The file is a plain tar of `manifest.json` and one `.npy` for each column. Tar aligns its members, so they can be mapped
where they lie.
"""

import io
import json
import math
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from onnxfit.errors import InvalidDataset
from onnxfit.records import ColumnInfo

Array = NDArray[Any]
FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_BLOCK_BYTES = 2**24


@dataclass(frozen=True)
class ColumnSource:
    """A column on its way to disk. `content` yields its bytes in C order."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    content: Iterable[bytes]


@dataclass(frozen=True)
class Dataset:
    columns: dict[str, Array]

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values())))

    def describe(self) -> list[ColumnInfo]:
        return [
            ColumnInfo(
                name=name,
                dtype="str" if values.dtype.kind == "U" else values.dtype.name,
                shape=list(values.shape[1:]),
                missing=sum(int(missing_rows(block).sum()) for _, block in blocks(values)),
            )
            for name, values in self.columns.items()
        ]


def write_dataset(path: Path, columns: list[ColumnSource]) -> None:
    manifest = json.dumps({"version": FORMAT_VERSION, "columns": [column.name for column in columns]}).encode()
    with path.open("wb") as file:
        _write_member(file, _MANIFEST, len(manifest), [manifest])
        for position, column in enumerate(columns):
            header = io.BytesIO()
            fields = {"descr": npy.dtype_to_descr(column.dtype), "fortran_order": False, "shape": column.shape}
            npy.write_array_header_1_0(header, fields)
            size = header.tell() + math.prod(column.shape) * column.dtype.itemsize
            _write_member(file, f"{position}.npy", size, [header.getvalue()], column.content)
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def open_dataset(path: Path) -> Dataset:
    content = np.memmap(path, np.uint8, "r")
    with tarfile.open(path, "r:") as archive, path.open("rb") as file:
        members = {member.name: member for member in archive}
        file.seek(members[_MANIFEST].offset_data)
        manifest = json.loads(file.read(members[_MANIFEST].size))
        if manifest["version"] > FORMAT_VERSION:
            raise InvalidDataset("A newer onnxfit stored this dataset. Upgrade, or upload it again.")
        columns = {}
        for position, name in enumerate(manifest["columns"]):
            file.seek(members[f"{position}.npy"].offset_data)
            npy.read_magic(file)
            shape, _, dtype = npy.read_array_header_1_0(file)
            columns[name] = np.ndarray(shape, dtype, content, file.tell())
    return Dataset(columns)


def blocks(values: Array) -> Iterator[tuple[int, Array]]:
    """A column in pieces of bounded size, each with the index of its first row."""
    step = max(1, _BLOCK_BYTES // max(1, values[:1].nbytes))
    for start in range(0, len(values), step):
        yield start, values[start : start + step]


def missing_rows(values: Array) -> Array:
    if values.dtype.kind != "f":
        return np.zeros(len(values), bool)
    return np.asarray(np.isnan(values).reshape(len(values), -1).any(axis=1))


def _write_member(file: IO[bytes], name: str, size: int, *parts: Iterable[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size = size
    file.write(member.tobuf(tarfile.GNU_FORMAT))
    start = file.tell()
    for part in parts:
        file.writelines(part)
    assert file.tell() - start == size
    file.write(bytes(-size % tarfile.BLOCKSIZE))
