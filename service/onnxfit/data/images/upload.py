"""Stores an archive of images as a dataset. The files stay as they are, to be decoded for whichever model comes."""

import posixpath
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL.Image import DecompressionBombWarning

from onnxfit.archives import check_unpacked_size, names_in_zip
from onnxfit.data.columns import ColumnDataset, ColumnSource, RaggedSource, open_dataset, write_dataset
from onnxfit.data.images.archive import Archive, clean_path, is_junk, is_tar, open_archive
from onnxfit.data.images.decoded import decoding_threads
from onnxfit.data.images.files import SIGNATURE_BYTES, checked_shape, has_image_signature, has_image_suffix
from onnxfit.data.images.folders import folder_labels, refuse_splits
from onnxfit.data.images.names import ImageIndex, name_columns, named_files
from onnxfit.data.lazy import Column, TextColumn, blocks
from onnxfit.data.tables import convert_table
from onnxfit.data.tables.text_file import GZIP, gunzip, head_of
from onnxfit.errors import InvalidDataset, listed
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions

_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".ods", ".jsonl", ".ndjson", ".json")
_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}
_FILES_AT_ONCE = 256


@dataclass(frozen=True)
class _NamesTable:
    """A table in the archive that names its images."""

    path: str
    dataset: ColumnDataset
    files: dict[str, list[str | None]]  # for each column of names, each row's image
    warnings: list[Notice]


def is_image_archive(source: Path, most_bytes: int) -> bool:
    """Whether a file is a tar, or a zip of images. A workbook is a zip too, and may have pictures in it."""
    if is_tar(source):
        return True
    with source.open("rb") as file:
        start = file.read(1024)
    if not start.startswith(b"PK\x03\x04"):
        return False
    if (names := names_in_zip(source, most_bytes)) is None:  # then only the first entry's header can tell
        names = [start[30 : 30 + int.from_bytes(start[26:28], "little")].decode(errors="replace")]
    names = [name for name in names if not is_junk(clean_path(name))]
    if _WORKBOOK_PARTS.intersection(names):
        return False
    lacks_suffixes = bool(names) and all("/" in name and not posixpath.splitext(name)[1] for name in names)
    return lacks_suffixes or any(map(has_image_suffix, names))


def convert_images(source: Path, target: Path, options: TableOptions, most_bytes: int) -> list[Notice]:
    """Store an archive of images as a dataset, and return the warnings. Labels come from a table or the folders."""
    with (
        tempfile.TemporaryDirectory(dir=target.parent) as scratch,
        open_archive(source, Path(scratch), most_bytes) as archive,
    ):
        paths = sorted(archive.members)
        images = [
            path for path in paths if has_image_suffix(path) or has_image_signature(archive.read(path, SIGNATURE_BYTES))
        ]
        if not images:
            raise InvalidDataset(f"The archive holds no images. Its files are {listed(paths)}.", "unsupported_format")
        others = sorted(set(paths).difference(images))
        if table := _table_of_names(archive, others, images, Path(scratch), options):
            others.remove(table.path)
            named = {path for files in table.files.values() for path in files if path}
            refuse_splits(named)
            columns = _table_columns(table, archive)
            unnamed = [path for path in images if path not in named]
            notices = [*table.warnings, *_left_out("images_unused", f"{table.path!r} does not name", unnamed)]
        else:
            options.allow_only("an archive with no table of file names")
            refuse_splits(images)
            labels = folder_labels(images)
            columns = [_images("image", list(images), archive), labels]
            notices = []
        write_dataset(target, columns)
    return [*notices, *_left_out("files_skipped", "are not images", others)]


def _table_of_names(
    archive: Archive, others: list[str], images: list[str], scratch: Path, options: TableOptions
) -> _NamesTable | None:
    """Find the one table among the `others` that names the images. Returns None if there is none."""
    candidates = [path for path in others if path.lower().removesuffix(".gz").endswith(_TABLE_SUFFIXES)]
    if not candidates:
        return None
    index = ImageIndex(images)
    chosen = None
    for number, path in enumerate(candidates):
        copy = scratch / "table"
        stored = scratch / f"table-{number}"
        copy.write_bytes(archive.read(path))
        try:
            if head_of(copy).startswith(GZIP):
                gunzip(copy, scratch, archive.most_bytes).replace(copy)
                archive.count(copy.stat().st_size)
            notices = convert_table(copy, path, stored, options, archive.most_bytes)
        except InvalidDataset as refusal:
            if path.lower().endswith(".json"):  # most such files are no table at all
                continue
            raise InvalidDataset(f"In the archive's table {path!r}: {refusal.detail}", refusal.code) from None
        archive.count(stored.stat().st_size)
        dataset = open_dataset(stored)
        if names := name_columns(dataset, path, index):
            if chosen:
                raise InvalidDataset(
                    f"Both {chosen.path!r} and {path!r} name images. Keep one in the archive, and upload any images "
                    "for validation as a dataset of their own."
                )
            files = {column: named_files(column, cells, path, index) for column, cells in names.items()}
            chosen = _NamesTable(path, dataset, files, notices)
    return chosen


def _table_columns(table: _NamesTable, archive: Archive) -> list[ColumnSource | RaggedSource]:
    """The table's columns, with the images themselves in place of their names."""
    columns: list[ColumnSource | RaggedSource] = []
    for name, column in table.dataset.columns.items():
        if name in table.files:
            columns.append(_images(name, table.files[name], archive))
        else:
            columns.append(_copied(name, column))
    for name, text in table.dataset.as_typed.items():
        if name not in table.files:
            columns.append(_copied(name, text))
    return columns


def _images(column: str, paths: list[str | None], archive: Archive) -> RaggedSource:
    """Make a column of image files, after checking that each can be decoded."""
    sizes = [archive.members[path].size if path else 0 for path in paths]
    check_unpacked_size(sum(sizes), archive.most_bytes, "With a copy of an image for each of its rows, the archive")
    shapes = _checked_shapes(sorted(set(filter(None, paths))), archive)
    shape = [sides[0] if len(set(sides)) == 1 else None for sides in zip(*shapes, strict=True)]
    content = (archive.read(path) for path in paths if path)
    return RaggedSource(column, "image", np.cumsum([0, *sizes]), content, {"shape": shape})


def _checked_shapes(paths: list[str], archive: Archive) -> set[tuple[int, int, int]]:
    """Decode every image, and return the distinct shapes."""
    shapes: set[tuple[int, int, int]] = set()
    with ThreadPoolExecutor(decoding_threads()) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", DecompressionBombWarning)  # such an image is refused
        for start in range(0, len(paths), _FILES_AT_ONCE):
            some = paths[start : start + _FILES_AT_ONCE]
            shapes.update(pool.map(lambda path: checked_shape(path, archive.read(path)), some))
    return shapes


def _copied(name: str, column: Column) -> ColumnSource | RaggedSource:
    if isinstance(column, TextColumn):
        return RaggedSource(name, "text", column.offsets, [column.content.data], column.facts)
    return ColumnSource(name, column.dtype, column.shape, (block.tobytes() for _, block in blocks(column)))


def _left_out(code: str, which: str, paths: list[str]) -> list[Notice]:
    if not paths:
        return []
    detail = f"Left out: {len(paths):,} of the archive's files, which {which}: {listed(paths, 5)}."
    return [Notice(code=code, detail=detail)]
