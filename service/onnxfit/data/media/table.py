"""Reads the table in an archive that names its files: a single one, or one for each part."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from onnxfit.data.columns import ColumnDataset, RaggedSource, open_dataset, write_dataset
from onnxfit.data.joining.files import ConvertedFile, write_joined
from onnxfit.data.lazy import TextColumn
from onnxfit.data.media.archive import Archive
from onnxfit.data.media.medium import Medium
from onnxfit.data.media.names import FileIndex, name_columns, named_files
from onnxfit.data.media.own_parts import Claims
from onnxfit.data.media.paths import part_of_file, wrapper_of
from onnxfit.data.media.transcript_files import find_transcripts
from onnxfit.data.parts import Part, part_named
from onnxfit.data.tables import convert_table
from onnxfit.data.tables.text_file import GZIP, gunzip, head_of
from onnxfit.errors import InvalidDataset
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions

_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".ods", ".jsonl", ".ndjson", ".json")
_LONGEST_HEADER = 4096
_PART_COLUMNS = ("split", "part", "partition", "set", "subset", "data set", "dataset", "usage", "phase")


@dataclass(frozen=True)
class NamesTable:
    """The rows of the tables in an archive that name its files."""

    paths: list[str]
    dataset: ColumnDataset
    files: dict[str, list[str | None]]  # for each column of names, each row's file
    warnings: list[Notice]
    parts: list[Part] = field(default_factory=list)  # for each row, if the tables state them

    @property
    def has_values(self) -> bool:
        """Whether it holds more than the names of files and their parts."""
        return bool(self.dataset.columns.keys() - self.files.keys() - self.dataset.part_columns)

    @property
    def claims(self) -> Claims:
        """The parts that it puts each file in."""
        claims: Claims = defaultdict(set)
        for paths in self.files.values():
            for path, part in zip(paths, self.parts, strict=False):
                if path and part != Part.UNUSED:
                    claims[path].add(part)
        return claims


@dataclass(frozen=True)
class _Candidate:
    path: str
    dataset: ColumnDataset
    names: dict[str, list[str]]  # the cells of each column of names
    warnings: list[Notice]


def table_of_names(
    archive: Archive, others: list[str], files: list[str], medium: Medium, scratch: Path, options: TableOptions
) -> NamesTable | None:
    """Find the tables among the `others` that name the files, and join them. Returns None if there is none."""
    paths = [path for path in others if path.lower().removesuffix(".gz").endswith(_SUFFIXES)]
    if not paths:
        return None
    index = FileIndex(files, medium)
    candidates, empty = [], []
    for number, path in enumerate(paths):
        stored = scratch / f"table-{number}"
        try:
            warnings = _convert(archive, path, stored, options)
        except InvalidDataset as refusal:
            if path.lower().endswith(".json"):  # most such files are no table at all
                continue
            fault = InvalidDataset(f"In the archive's table {path!r}: {refusal.detail}", refusal.code)
            if part_of_file(path) is not None or not _has_no_rows(archive, path):
                raise fault from None
            empty.append(fault)  # it may lie beside the real ones, as Common Voice's `other.tsv` does
            continue
        dataset = open_dataset(stored)
        if names := name_columns(dataset, path, index):
            candidates.append(_Candidate(path, dataset, names, warnings))
    if not candidates:
        if empty:
            raise empty[0]
        return None
    if len(candidates) == 1:
        return _single(candidates[0], index)
    return _joined(_by_part(candidates, medium), index, scratch / "tables", archive.most_bytes)


def table_of_transcripts(
    archive: Archive, others: list[str], files: list[str], medium: Medium, scratch: Path, has_class_folders: bool
) -> NamesTable | None:
    """Make a table of the transcripts in an archive's text files, with the columns of the medium and `text`."""
    found = find_transcripts(archive, others, files, FileIndex(files, medium), has_class_folders)
    if not found:
        return None
    paths, texts, sources, parts = map(list, zip(*found, strict=True))
    columns = [RaggedSource.of_texts(medium.kind, paths), RaggedSource.of_texts("text", texts)]
    write_dataset(scratch / "transcripts", [columns[0], replace(columns[1], facts={"quoted": True})])
    stated = [Part.TRAIN if part is None else part for part in parts]
    if len(set(stated)) == 1:
        stated = []
    dataset = open_dataset(scratch / "transcripts")
    return NamesTable(list(dict.fromkeys(sources)), dataset, {medium.kind: paths}, [], stated)


def _has_no_rows(archive: Archive, path: str) -> bool:
    is_short_text = path.lower().endswith((".csv", ".tsv")) and archive.members[path].size <= _LONGEST_HEADER
    return is_short_text and len(archive.read(path).strip().splitlines()) <= 1


def _convert(archive: Archive, path: str, stored: Path, options: TableOptions) -> list[Notice]:
    copy = stored.with_name("table")
    copy.write_bytes(archive.read(path))
    if head_of(copy).startswith(GZIP):
        gunzip(copy, stored.parent, archive.most_bytes).replace(copy)
        archive.count(copy.stat().st_size)
    warnings = convert_table(copy, path, stored, options, archive.most_bytes)
    archive.count(stored.stat().st_size)
    return warnings


def _single(table: _Candidate, index: FileIndex) -> NamesTable:
    files = {column: named_files(column, cells, table.path, index) for column, cells in table.names.items()}
    return NamesTable([table.path], table.dataset, files, table.warnings, column_of_parts(table.dataset))


def column_of_parts(dataset: ColumnDataset) -> list[Part]:
    """Read each row's part from a column such as `split`, if the table has one, and mark that column."""
    for name, column in dataset.columns.items():
        if name.casefold() not in _PART_COLUMNS or not isinstance(column, TextColumn):
            continue
        cells = column.texts(np.arange(dataset.rows))
        named = {cell: part for cell in set(cells) if (part := part_named(cell.strip()[:100])) is not None}
        if len(set(named.values())) > 1:
            column.facts["names_parts"] = True
            return [named.get(cell, Part.UNUSED) for cell in cells]
    return []


def _by_part(candidates: list[_Candidate], medium: Medium) -> dict[Part, _Candidate]:
    """Choose a table for each part. Others are left out, such as a test part's that has no targets."""
    wrapper = wrapper_of(table.path for table in candidates)
    tables: dict[Part | None, list[_Candidate]] = {}
    for table in candidates:
        tables.setdefault(part_of_file(table.path.removeprefix(wrapper)), []).append(table)
    if Part.TRAIN not in tables and None in tables:  # as with `labels.csv` beside `test.csv`
        tables[Part.TRAIN] = tables[None]
    chosen = {}
    for part in filter(tables.__contains__, Part):
        chosen[part], *more = tables[part]
        if more:
            raise InvalidDataset(
                f"Both {chosen[part].path!r} and {more[0].path!r} name {medium.plural}. Keep one in the archive, or "
                "name them for their parts, such as `train.csv` and `val.csv`."
            )
    columns = set(next(iter(chosen.values())).dataset.columns)
    return {part: table for part, table in chosen.items() if not set(table.dataset.columns) < columns}


def _joined(tables: dict[Part, _Candidate], index: FileIndex, target: Path, most_bytes: int) -> NamesTable:
    singles = [_single(table, index) for table in tables.values()]
    if len(singles) == 1:
        return singles[0]
    for single in singles:
        if single.files.keys() != singles[0].files.keys():
            detail = f"{single.paths[0]!r} and {singles[0].paths[0]!r} name their {index.medium.plural}"
            raise InvalidDataset(f"{detail} in different columns. Give all tables the same columns.", "files_differ")
    warnings = [warning for single in singles for warning in single.warnings]
    pieces = [ConvertedFile(repr(table.path), table.dataset) for table in tables.values()]
    warnings += write_joined(target, pieces, most_bytes)
    files = {column: [path for single in singles for path in single.files[column]] for column in singles[0].files}
    parts = [part for part, table in tables.items() for _ in range(table.dataset.rows)]
    return NamesTable([table.path for table in tables.values()], open_dataset(target), files, warnings, parts)
