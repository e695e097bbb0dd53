"""Matches the file names in a table to the images in its archive."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.images.archive import clean_path
from onnxfit.data.images.files import has_image_suffix, without_image_suffix
from onnxfit.data.lazy import TextColumn
from onnxfit.errors import InvalidDataset, listed


class ImageIndex:
    """Finds an image by its path from the table's folder, or by any ending of its path, with or without the suffix."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths, self._by_ending = set(paths), defaultdict[str, list[str]](list)
        for path in sorted(self._paths):
            parts = path.split("/")
            for ending in ("/".join(parts[start:]) for start in range(len(parts))):
                for key in {ending, without_image_suffix(ending)}:
                    self._by_ending[key].append(path)

    def matches(self, name: str, table_path: str) -> list[str]:
        name = clean_path(name.strip())
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(table_path), name))
        return [beside] if beside in self._paths else self._by_ending.get(name, [])


def name_columns(table: ColumnDataset, table_path: str, index: ImageIndex) -> dict[str, list[str]]:
    """The cells of the columns that mostly hold names of images. Names may lack their suffix if no column has any."""
    rows = np.arange(table.rows)
    texts = {name: column.texts(rows) for name, column in table.columns.items() if isinstance(column, TextColumn)}
    if suffixed := {
        name: cells for name, cells in texts.items() if _mostly(has_image_suffix(each) for each in _distinct(cells))
    }:
        return suffixed
    bare = {
        name: cells
        for name, cells in texts.items()
        if _mostly(bool(index.matches(each, table_path)) for each in _distinct(cells))
    }
    bare = bare or _numbered(table, table_path, index)
    if len(bare) > 1:
        raise InvalidDataset(
            f"In {table_path!r}, any of the columns {listed(bare)} could name the images. Add the files' suffix to the "
            "one that does."
        )
    return bare


def _numbered(table: ColumnDataset, table_path: str, index: ImageIndex) -> dict[str, list[str]]:
    """The first column of whole numbers in which each row has its own, and names an image by it. Labels repeat."""
    for name, column in table.columns.items():
        if column.dtype.kind in "iu" and column.ndim == 1:
            cells = [str(each) for each in table.as_typed.get(name, column)[:].tolist()]
            if len(set(cells)) == len(cells) and _mostly(bool(index.matches(each, table_path)) for each in cells):
                return {name: cells}
    return {}


def named_files(column: str, cells: list[str], table_path: str, index: ImageIndex) -> list[str | None]:
    """Each row's image, or None where its cell is empty."""
    files: list[str | None] = []
    for row, cell in enumerate(cells, 1):
        found = index.matches(cell, table_path)
        if cell.strip() and len(found) != 1:
            fault = f"could be any of {listed(found)}. Give its folder too" if found else "is no image in the archive"
            raise InvalidDataset(f"{table_path!r}, column {column!r}, row {row}: {cell!r} {fault}.", "unknown_image")
        files.append(found[0] if found else None)
    return files


def _distinct(cells: list[str]) -> set[str]:
    return {cell.strip() for cell in cells} - {""}


def _mostly(truths: Iterable[bool]) -> bool:
    votes = list(truths)
    return 2 * sum(votes) > len(votes)
