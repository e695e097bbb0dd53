"""Matches the file names in a table or a list to the files in its archive."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import TextColumn
from onnxfit.data.media.archive import clean_path
from onnxfit.data.media.medium import Medium
from onnxfit.data.media.paths import are_in_other_parts, in_part, wrapper_of
from onnxfit.errors import InvalidDataset, listed

_ABSOLUTE = re.compile(r"[/\\~]|[A-Za-z]:[/\\]")


class FileIndex:
    """Finds a file by its path from the table's folder, or by any ending of its path, with or without the suffix."""

    def __init__(self, paths: Iterable[str], medium: Medium) -> None:
        self.medium = medium
        self._paths = set(paths)
        self._wrapper = wrapper_of(self._paths)
        self._by_ending: defaultdict[str, list[str]] = defaultdict(list)
        for path in sorted(self._paths):
            parts = path.split("/")
            for ending in ("/".join(parts[start:]) for start in range(len(parts))):
                for key in {ending, medium.without_suffix(ending)}:
                    self._by_ending[key].append(path)

    def matches(self, name: str, table_path: str) -> list[str]:
        is_absolute = _ABSOLUTE.match(name.strip())
        name = clean_path(name.strip())
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(table_path), name))
        if beside in self._paths:
            return [beside]
        if is_absolute and name not in self._by_ending:
            return self._at_the_end_of(name)
        return in_part(self._by_ending.get(name, []), table_path)

    def _at_the_end_of(self, name: str) -> list[str]:
        """Find the file of a path on its author's machine. It must end with all folders that tell the files apart."""
        steps = name.split("/")
        for start in range(len(steps)):
            if (path := self._wrapper + "/".join(steps[start:])) in self._paths:
                return [path]
        return []

    def closest(self, name: str, list_path: str) -> list[str]:
        """Like `matches`, for a path that may begin with folders of its author's machine.

        Among several that fit, those that lie nearest to the list are taken.
        """
        name = clean_path(name.strip())
        steps = name.split("/")
        for start in range(len(steps)):
            paths = self.matches("/".join(steps[start:]), list_path)
            paths = [path for path in paths if not are_in_other_parts(path, name)]
            if len(paths) == 1:
                return paths
            if paths:
                nearness = [len(posixpath.commonpath([path, list_path])) for path in paths]
                nearest = max(nearness)
                return [path for path, near in zip(paths, nearness, strict=True) if near == nearest]
        return []


def name_columns(table: ColumnDataset, table_path: str, index: FileIndex) -> dict[str, list[str]]:
    """Find the columns that mostly hold names of the files, and return their cells.

    Names may lack their suffix, if no column has suffixes.
    """
    rows = np.arange(table.rows)
    texts = {name: column.texts(rows) for name, column in table.columns.items() if isinstance(column, TextColumn)}
    has_suffix = index.medium.has_suffix
    suffixed = {name: cells for name, cells in texts.items() if mostly(map(has_suffix, _distinct(cells)))}
    if suffixed:
        return suffixed
    bare = {}
    for name, cells in texts.items():
        if mostly(bool(index.matches(cell, table_path)) for cell in _distinct(cells)):
            bare[name] = cells
    bare = bare or _numbered(table, table_path, index)
    if len(bare) > 1:
        raise InvalidDataset(
            f"In {table_path!r}, any of the columns {listed(bare)} could name the {index.medium.plural}. Add the "
            "files' suffix to the one that does."
        )
    return bare


def _numbered(table: ColumnDataset, table_path: str, index: FileIndex) -> dict[str, list[str]]:
    """Find the first column of distinct whole numbers that name files. Numbers that repeat are labels."""
    for name, column in table.columns.items():
        if column.dtype.kind in "iu" and column.ndim == 1:
            cells = [str(cell) for cell in table.as_typed.get(name, column)[:].tolist()]
            if len(set(cells)) == len(cells) and mostly(bool(index.matches(cell, table_path)) for cell in cells):
                return {name: cells}
    return {}


def named_files(column: str, cells: list[str], table_path: str, index: FileIndex) -> list[str | None]:
    """Look up each row's file. A row whose cell is empty gets None."""
    files: list[str | None] = []
    for row, cell in enumerate(cells, 1):
        paths = index.matches(cell, table_path)
        if cell.strip() and len(paths) != 1:
            fault = f"is no {index.medium.noun} in the archive"
            if paths:
                fault = f"could be any of {listed(paths)}. Give its folder too"
            detail = f"{table_path!r}, column {column!r}, row {row}: {cell!r} {fault}."
            raise InvalidDataset(detail, f"unknown_{index.medium.noun}")
        files.append(paths[0] if paths else None)
    return files


def _distinct(cells: list[str]) -> set[str]:
    return {cell.strip() for cell in cells} - {""}


def mostly(truths: Iterable[bool]) -> bool:
    votes = list(truths)
    return 2 * sum(votes) > len(votes)
