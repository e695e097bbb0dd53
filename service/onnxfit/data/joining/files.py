"""Makes one dataset of several files. Their rows follow each other, and their columns are matched by name."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from onnxfit.data.binding import column_like
from onnxfit.data.columns import ColumnDataset, write_dataset
from onnxfit.data.joining.columns import ColumnJoiner, ColumnPiece
from onnxfit.data.lazy import Array, Column, FileColumn, Ragged, blocks
from onnxfit.data.parts import Part, set_copies_aside
from onnxfit.data.tables.store import ColumnStore
from onnxfit.errors import InvalidDataset, listed
from onnxfit.schemas.descriptions import Notice

_MOST_NOTICES = 10


@dataclass(frozen=True)
class ConvertedFile:
    """One of several uploaded files, converted to a dataset of its own."""

    label: str  # how a message names it
    dataset: ColumnDataset
    part: Part | None = None  # that its name gives an archive which has no parts inside


def write_joined(target: Path, files: Sequence[ConvertedFile], most_bytes: int) -> list[Notice]:
    """Write the files' rows as one dataset, with the first file's column names and order. Returns the warnings."""
    own_names = [matched_names(files[0], file) for file in files]
    _refuse_repeats(files, own_names)
    starts = list(accumulate((file.dataset.rows for file in files), initial=0))
    with ColumnStore(target.parent, most_bytes) as store:
        joiner = ColumnJoiner(store)
        for name in files[0].dataset.columns:
            pieces = [
                ColumnPiece.of(file.dataset, names[name], file.label, start)
                for file, names, start in zip(files, own_names, starts, strict=False)
            ]
            joiner.add(name, pieces)
        file_names = _file_names(files)
        parts, on_parts = _parts(files, own_names, file_names)
        write_dataset(target, joiner.sources, parts=parts, file_names=file_names)
    return [*joiner.notices[:_MOST_NOTICES], *on_parts]


def _file_names(files: Sequence[ConvertedFile]) -> list[str] | None:
    """The name of each row's file, if all uploads are archives of images or audio."""
    names = []
    for file in files:
        if file.dataset.file_names is None:
            return None
        names += file.dataset.file_names.texts(np.arange(file.dataset.rows))
    return names


def _parts(
    files: Sequence[ConvertedFile], own_names: list[dict[str, str]], file_names: list[str] | None
) -> tuple[Array | None, list[Notice]]:
    """Give each row its part, and the warnings. A file that says nothing of parts is for training."""
    pieces = []
    for file in files:
        own = file.dataset.parts
        pieces.append(np.full(file.dataset.rows, file.part or Part.TRAIN, np.uint8) if own is None else own)
    parts = np.concatenate(pieces)
    if file_names is None or (parts == parts[0]).all():
        return None, []
    contents: list[Hashable] = []
    called = "images"
    for file, names in zip(files, own_names, strict=True):
        columns = [file.dataset.columns[name] for name in names.values()]
        media = [each for each in columns if isinstance(each, FileColumn) and each.kind in ("image", "audio")]
        if any(column.kind == "audio" for column in media):
            called = "clips"
        for row in range(file.dataset.rows):
            contents.append(tuple(hashlib.sha256(column[row]).digest() for column in media))
    copies, (code, sentence) = set_copies_aside(parts, contents, called)
    detail = f"{sentence.format(f'{len(copies):,}')}: {listed((file_names[row] for row in copies), 5)}."
    return parts, [Notice(code=code, detail=detail)] if copies else []


def matched_names(first: ConvertedFile, other: ConvertedFile) -> dict[str, str]:
    """The other file's name for each of the first one's columns. Refuses files whose columns differ."""
    names: dict[str, str] = {}
    lacking = []
    for name in first.dataset.columns:
        own = column_like(other.dataset, name)
        if own is None or (own != name and own in first.dataset.columns):
            lacking.append(name)
        else:
            names[name] = own
    matched = set(names.values())
    surplus = [name for name in other.dataset.columns if name not in matched]
    if lacking:
        instead = f" It has {listed(surplus)} instead." if surplus else ""
        raise _columns_differ(other, lacking, first, instead)
    if surplus:
        raise _columns_differ(first, surplus, other)
    return names


def _columns_differ(file: ConvertedFile, lacking: list[str], other: ConvertedFile, more: str = "") -> InvalidDataset:
    what = f"the column{'s' * (len(lacking) > 1)} {listed(lacking)}"
    detail = f"{file.label} lacks {what}, which {other.label} has.{more} Give all files the same columns, in any order."
    return InvalidDataset(detail, "files_differ")


def _refuse_repeats(files: Sequence[ConvertedFile], own_names: list[dict[str, str]]) -> None:
    """Refuse a file that was given twice. Values are compared, not bytes, so the same table in two formats counts."""
    files_by_rows = Counter(file.dataset.rows for file in files)
    seen: dict[bytes, ConvertedFile] = {}
    for file, names in zip(files, own_names, strict=True):
        if files_by_rows[file.dataset.rows] == 1:
            continue
        digest = hashlib.sha256()
        for name in names.values():
            for content in _content(file.dataset.columns[name]):
                digest.update(content)
        if (earlier := seen.setdefault(digest.digest(), file)) is not file:
            detail = f"{file.label} has the same rows as {earlier.label}. Give each file once."
            raise InvalidDataset(detail, "duplicate_file")


def _content(column: Column) -> Iterator[memoryview]:
    if isinstance(column, Ragged):
        yield column.offsets.data
        yield column.content.data
        return
    for _, block in blocks(column):
        yield np.ascontiguousarray(block, None if block.dtype.kind == "U" else np.float64).data
