"""Makes a dataset's rows of an archive's files: by their class folders, or by a table that names them."""

import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxfit.data.columns import ColumnSource, RaggedSource, write_dataset
from onnxfit.data.lazy import Array, Column, TextColumn, blocks
from onnxfit.data.media.archive import Archive, open_archive
from onnxfit.data.media.checked import CheckedFiles
from onnxfit.data.media.folders import folder_labels, label_column
from onnxfit.data.media.medium import Medium
from onnxfit.data.media.own_parts import Claims, claims_of_lists, part_folders, parts_by_folder, settled_parts
from onnxfit.data.media.paths import wrapper_of
from onnxfit.data.media.remarks import Remarks
from onnxfit.data.media.table import NamesTable, table_of_names, table_of_transcripts
from onnxfit.data.parts import set_copies_aside
from onnxfit.errors import InvalidDataset, listed
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions

_SIGNATURE_BYTES = 12


@dataclass(frozen=True)
class Upload:
    """An open archive, with its files sorted into those of its medium and others."""

    archive: Archive
    checker: type[CheckedFiles]
    files: list[str]
    others: list[str]
    scratch: Path
    remarks: Remarks

    @property
    def medium(self) -> Medium:
        return self.checker.medium

    def table(self, options: TableOptions, among: list[str] | None = None) -> NamesTable | None:
        """Find the tables that name its files, by default among all others."""
        paths = self.others if among is None else among
        return table_of_names(self.archive, paths, self.files, self.medium, self.scratch, options)

    def claims_of_lists(self) -> tuple[Claims, set[str]]:
        """Read lists such as `train.txt`. Returns what they say, and their paths."""
        return claims_of_lists(self.archive, self.others, self.files, self.medium, self.remarks)


@dataclass(frozen=True)
class Rows:
    """What one of the layouts makes of an archive."""

    columns: list[ColumnSource | RaggedSource]
    files: list[tuple[str, ...]]  # those of each row
    checked: CheckedFiles
    parts: Array | None
    read: set[str]  # the files of no medium that were used
    warnings: tuple[Notice, ...] = ()


@contextmanager
def open_upload(source: Path, folder: Path, most_bytes: int, checkers: list[type[CheckedFiles]]) -> Iterator[Upload]:
    """Open an archive, and take it for the medium that it has the most files of. Its scratch lies in `folder`."""
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        open_archive(source, Path(scratch), most_bytes) as archive,
    ):
        media = [checker.medium for checker in checkers]
        found = {path: _medium_of(archive, path, media) for path in sorted(archive.members)}
        checker = max(checkers, key=lambda each: sum(medium is each.medium for medium in found.values()))
        files = [path for path, medium in found.items() if medium is checker.medium]
        if not files:
            wanted = " or ".join(medium.plural for medium in media)
            raise InvalidDataset(f"The archive holds no {wanted}. Its files are {listed(found)}.", "unsupported_format")
        others = [path for path, medium in found.items() if medium is not checker.medium]
        yield Upload(archive, checker, files, others, Path(scratch), Remarks())


def _medium_of(archive: Archive, path: str, media: list[Medium]) -> Medium | None:
    if by_suffix := next((medium for medium in media if medium.has_suffix(posixpath.basename(path))), None):
        return by_suffix
    start = archive.read(path, _SIGNATURE_BYTES)
    return next((medium for medium in media if medium.signature.match(start)), None)


def write_rows(target: Path, rows: Rows, upload: Upload) -> list[Notice]:
    """Store the rows as a dataset, and return the upload's warnings."""
    names = [row[0] if row else "" for row in rows.files]
    _set_copies_aside(rows, upload)
    # Without the wrapping folders, the same files make the same dataset however they were packed.
    wrapper = wrapper_of(filter(None, names))
    write_dataset(target, rows.columns, parts=rows.parts, file_names=[name.removeprefix(wrapper) for name in names])
    skipped = [path for path in upload.others if path not in rows.read]
    upload.remarks.leave_out("files_skipped", f"are not {upload.medium.plural}", *skipped)
    return [*rows.warnings, *upload.remarks.notices()]


def from_table_or_folders(upload: Upload, table: NamesTable | None, options: TableOptions) -> Rows:
    """Keep a table's columns, or else the transcripts in text files, or else the folders' classes."""
    if table:
        return from_table(upload, table, {})
    options.allow_only("an archive with no table of file names")
    labels = _labels_if_any(upload)
    table = table_of_transcripts(
        upload.archive, upload.others, upload.files, upload.medium, upload.scratch, bool(labels)
    )
    if not table:
        return _from_folders(upload)
    rows = from_table(upload, table, {})
    # Clips may have both, as those of emotions do. Beside images, the column that is no target would be fed.
    if upload.medium.kind == "audio" and all(path in labels for (path,) in rows.files):
        return replace(rows, columns=[*rows.columns, label_column([labels[path] for (path,) in rows.files])])
    return rows


def _labels_if_any(upload: Upload) -> dict[str, str]:
    try:
        return folder_labels(upload.files, part_folders(upload.files), upload.medium)
    except InvalidDataset:
        return {}


def _from_folders(upload: Upload) -> Rows:
    medium, remarks = upload.medium, upload.remarks
    folders = part_folders(upload.files)
    labels = folder_labels(upload.files, folders, medium)
    paths = list(labels)
    unused = (path for path in upload.files if path not in labels)
    remarks.leave_out(f"{medium.plural}_unused", "lie in no class's folder", *unused)
    claims, lists = upload.claims_of_lists()
    parts = settled_parts(paths, claims, {path: part for path, (part, _) in folders.items()}, medium, remarks)
    checked = upload.checker(upload.archive, paths)
    columns = [checked.column(medium.kind, paths), label_column(list(labels.values()))]
    return Rows(columns, [(path,) for path in paths], checked, parts, lists)


def from_table(upload: Upload, table: NamesTable, claims: Claims) -> Rows:
    """Make a row of each of the table's. `claims` are the files' parts, if these are known."""
    medium, remarks = upload.medium, upload.remarks
    rows = [tuple(filter(None, row)) for row in zip(*table.files.values(), strict=True)]
    named = {path for row in rows for path in row}
    which = f"{listed(table.paths)} {'does' if len(table.paths) == 1 else 'do'} not name"
    remarks.leave_out(f"{medium.plural}_unused", which, *(path for path in upload.files if path not in named))
    lists: set[str] = set()
    if table.parts:
        parts: Array | None = np.array(table.parts, np.uint8)
    else:
        if not claims:
            claims, lists = upload.claims_of_lists()
        folders = parts_by_folder(named, needs_two=True)
        parts = settled_parts([row[0] if row else "" for row in rows], claims, folders, medium, remarks)
    checked = upload.checker(upload.archive, named)
    columns: list[ColumnSource | RaggedSource] = []
    for name, column in table.dataset.columns.items():
        columns.append(checked.column(name, table.files[name]) if name in table.files else _copied(name, column))
    columns += [_copied(name, text) for name, text in table.dataset.as_typed.items() if name not in table.files]
    return Rows(columns, rows, checked, parts, {*table.paths, *lists}, tuple(table.warnings))


def _copied(name: str, column: Column) -> ColumnSource | RaggedSource:
    if isinstance(column, TextColumn):
        return RaggedSource(name, "text", column.offsets, [column.content.data], column.facts)
    return ColumnSource(name, column.dtype, column.shape, (block.tobytes() for _, block in blocks(column)))


def _set_copies_aside(rows: Rows, upload: Upload) -> None:
    """Take the files out of the training part that are held out too, under whatever name."""
    if rows.parts is None:
        return
    contents = [tuple(rows.checked.digests[path] for path in row) or number for number, row in enumerate(rows.files)]
    copies, warning = set_copies_aside(rows.parts, contents, upload.medium.plural)
    upload.remarks.add(*warning, *(rows.files[row][0] for row in copies))
