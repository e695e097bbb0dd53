"""Stores an archive of images as a dataset. The files stay as they are, to be decoded for whichever model comes."""

import posixpath
import tempfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxfit.archives import names_in_zip
from onnxfit.data.columns import ColumnSource, RaggedSource, write_dataset
from onnxfit.data.images.annotations import Annotations, find_annotations
from onnxfit.data.images.annotations.mask_files import possible_masks
from onnxfit.data.images.annotations.pairing import lies_among_images
from onnxfit.data.images.archive import Archive, clean_path, is_junk, is_tar, open_archive
from onnxfit.data.images.checked import CheckedImages
from onnxfit.data.images.files import SIGNATURE_BYTES, has_image_signature, has_image_suffix
from onnxfit.data.images.folders import folder_labels, label_column
from onnxfit.data.images.own_parts import Claims, claims_of_lists, part_folders, parts_by_folder, settled_parts
from onnxfit.data.images.paths import wrapper_of
from onnxfit.data.images.remarks import Remarks
from onnxfit.data.images.table import NamesTable, table_of_names
from onnxfit.data.lazy import Array, Column, TextColumn, blocks
from onnxfit.data.parts import Part, set_copies_aside
from onnxfit.errors import InvalidDataset, TooLarge, listed
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions

_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}


@dataclass(frozen=True)
class _Upload:
    """An open archive, with its files sorted into images and others."""

    archive: Archive
    images: list[str]
    others: list[str]
    scratch: Path
    remarks: Remarks


@dataclass(frozen=True)
class _Rows:
    """What one of the layouts makes of an archive."""

    columns: list[ColumnSource | RaggedSource]
    images: list[tuple[str, ...]]  # those of each row
    checked: CheckedImages
    parts: Array | None
    read: set[str]  # the files other than images that were used
    warnings: tuple[Notice, ...] = ()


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
    """Store an archive of images as a dataset, and return the warnings.

    It keeps a table's columns or else the folders' classes, and any boxes and masks beside them.
    """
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
        upload = _Upload(archive, images, sorted(set(paths).difference(images)), Path(scratch), Remarks())
        rows = _read(upload, options)
        names = [row[0] if row else "" for row in rows.images]
        _set_copies_aside(rows, upload.remarks)
        # Without the wrapping folders, the same files make the same dataset however they were packed.
        wrapper = wrapper_of(filter(None, names))
        write_dataset(target, rows.columns, parts=rows.parts, file_names=[name.removeprefix(wrapper) for name in names])
    skipped = [path for path in upload.others if path not in rows.read]
    upload.remarks.leave_out("files_skipped", "are not images", *skipped)
    return [*rows.warnings, *upload.remarks.notices()]


def _read(upload: _Upload, options: TableOptions) -> _Rows:
    """Find the archive's layout, and read it. Faulty annotations are refused only if it has no other targets."""
    trial = replace(upload, remarks=Remarks())
    try:
        annotations = find_annotations(upload.archive, upload.images, upload.others, trial.remarks)
        rows = _from_annotations(trial, annotations, options) if annotations else None
    except (InvalidDataset, TooLarge) as refusal:
        table = _table_beside(upload, upload.others, options)
        photos = sorted(set(upload.images) - possible_masks(upload.images))
        if not (table and table.has_values) and not _classes_among(photos, {}):
            raise
        rows = _without_annotations(upload, table, options)
        notice = Notice(code="annotations_unused", detail=f"The boxes and masks were left out. {refusal.detail}")
        return replace(rows, warnings=(*rows.warnings, notice))
    if rows:
        upload.remarks.take(trial.remarks)
        return rows
    table = table_of_names(upload.archive, upload.others, upload.images, upload.scratch, options)
    return _without_annotations(upload, table, options)


def _without_annotations(upload: _Upload, table: NamesTable | None, options: TableOptions) -> _Rows:
    if table:
        return _from_table(upload, table, {})
    options.allow_only("an archive with no table of file names")
    return _from_folders(upload)


def _table_beside(upload: _Upload, paths: list[str], options: TableOptions) -> NamesTable | None:
    """Find a table that names annotated images. One that is faulty is passed over."""
    in_json = {path for path in paths if path.lower().endswith(".json")}
    if len(in_json) > len(Part):  # with more than one for each part, they are annotations in another format
        paths = [path for path in paths if path not in in_json]
    with suppress(InvalidDataset):
        return table_of_names(upload.archive, paths, upload.images, upload.scratch, options)
    return None


def _from_annotations(upload: _Upload, annotations: Annotations, options: TableOptions) -> _Rows:
    """Make the rows from a table, from class folders or else from the annotated images, and add their annotations."""
    others = [path for path in upload.others if path not in annotations.read]
    table = _table_beside(upload, others, options)
    upload = replace(upload, images=annotations.photos, others=others)
    claims, lists = _claims_beside(upload, annotations, table)
    # A file that is only called `train` holds nothing out, and need not annotate all that has a label.
    dividing = claims if any(parts != {Part.TRAIN} for parts in claims.values()) else {}
    annotated = set(annotations.images)
    files = table.files if table and table.has_values else {}
    column = next((name for name, paths in files.items() if not annotated.isdisjoint(paths)), None)
    if table and column is not None:
        rows, paths = _from_table(upload, table, dividing), [path or "" for path in files[column]]
    else:
        options.allow_only("an archive of boxes or masks")
        labels = _classes_among(annotations.photos, dividing)
        if annotated <= labels.keys():
            paths, claims, more = list(labels), dividing, [label_column(list(labels.values()))]
        else:
            paths, more = annotations.images, []
        parts = settled_parts(paths, claims, parts_by_folder(paths, needs_two=False), upload.remarks)
        checked = CheckedImages(upload.archive, paths)
        rows = _Rows([checked.column("image", paths), *more], [(path,) for path in paths], checked, parts, set())
        lacking = f"are images with no {'annotations' if annotations.objects else 'mask'}"
        upload.remarks.leave_out("labels_missing", lacking, *sorted(set(annotations.photos).difference(paths)))
    sentence = "{} of the images have no annotations, so their boxes or masks are missing values"
    upload.remarks.add("labels_missing", sentence, *(path for path in paths if path and path not in annotated))

    taken = {each.name.casefold() for each in rows.columns}
    for made in annotations.columns(paths, rows.checked, upload.scratch, upload.remarks):
        name = made.name
        while name in taken:
            name += "_"
        rows.columns.append(replace(made, name=name, facts=made.facts | ({"images": column} if column else {})))
    return replace(rows, read=rows.read | annotations.read | lists)


def _claims_beside(upload: _Upload, annotations: Annotations, table: NamesTable | None) -> tuple[Claims, set[str]]:
    """Find the parts of annotated images. Returns them, and the lists or the tables that they come from."""
    if annotations.claims:
        return annotations.claims, set()
    task = "main" if annotations.objects else "segmentation"
    claims, lists = claims_of_lists(upload.archive, upload.others, upload.images, upload.remarks, task)
    if annotations.objects and annotations.masks:
        theirs, _ = claims_of_lists(upload.archive, upload.others, upload.images, Remarks(), "segmentation")
        trained = [path for path in theirs if claims[path] == {Part.TRAIN} != theirs[path]]
        sentence = "The lists for boxes were used. They train on {} of the images that those for segmentation hold out"
        upload.remarks.add("parts_differ", sentence, *trained)
    if not claims and table and table.parts:
        return _claims_of(table), set(table.paths)
    return claims, lists


def _classes_among(photos: list[str], claims: Claims) -> dict[str, str]:
    """Give annotated photos their folders' labels, or none if these folders are no classes."""
    try:
        labels = folder_labels(photos, part_folders(photos))
    except InvalidDataset:
        return {}
    # Neither `images` beside `previews` is a class, nor a folder that only one part has, such as a city or a video.
    if len({lies_among_images(f"{label}/") for label in set(labels.values())}) > 1:
        return {}
    parts = settled_parts(list(labels), claims, parts_by_folder(labels, needs_two=False), Remarks())
    if parts is not None:
        pairs = set(zip(labels.values(), parts.tolist(), strict=True))
        if len(pairs) == len(set(labels.values())):
            return {}
    return labels


def _claims_of(table: NamesTable) -> Claims:
    claims: Claims = defaultdict(set)
    for paths in table.files.values():
        for path, part in zip(paths, table.parts, strict=True):
            if path and part != Part.UNUSED:
                claims[path].add(part)
    return claims


def _from_folders(upload: _Upload) -> _Rows:
    folders = part_folders(upload.images)
    labels = folder_labels(upload.images, folders)
    paths, remarks = list(labels), upload.remarks
    remarks.leave_out("images_unused", "lie in no class's folder", *(p for p in upload.images if p not in labels))
    claims, lists = claims_of_lists(upload.archive, upload.others, upload.images, remarks)
    parts = settled_parts(paths, claims, {path: part for path, (part, _) in folders.items()}, remarks)
    checked = CheckedImages(upload.archive, paths)
    columns = [checked.column("image", paths), label_column(list(labels.values()))]
    return _Rows(columns, [(path,) for path in paths], checked, parts, lists)


def _from_table(upload: _Upload, table: NamesTable, claims: Claims) -> _Rows:
    remarks = upload.remarks
    rows = [tuple(filter(None, row)) for row in zip(*table.files.values(), strict=True)]
    named = {path for row in rows for path in row}
    which = f"{listed(table.paths)} {'does' if len(table.paths) == 1 else 'do'} not name"
    remarks.leave_out("images_unused", which, *(path for path in upload.images if path not in named))
    lists: set[str] = set()
    if table.parts:
        parts: Array | None = np.array(table.parts, np.uint8)
    else:
        if not claims:
            claims, lists = claims_of_lists(upload.archive, upload.others, upload.images, remarks)
        folders = parts_by_folder(named, needs_two=True)
        parts = settled_parts([row[0] if row else "" for row in rows], claims, folders, remarks)
    checked = CheckedImages(upload.archive, named)
    columns: list[ColumnSource | RaggedSource] = []
    for name, column in table.dataset.columns.items():
        columns.append(checked.column(name, table.files[name]) if name in table.files else _copied(name, column))
    columns += [_copied(name, text) for name, text in table.dataset.as_typed.items() if name not in table.files]
    return _Rows(columns, rows, checked, parts, {*table.paths, *lists}, tuple(table.warnings))


def _copied(name: str, column: Column) -> ColumnSource | RaggedSource:
    if isinstance(column, TextColumn):
        return RaggedSource(name, "text", column.offsets, [column.content.data], column.facts)
    return ColumnSource(name, column.dtype, column.shape, (block.tobytes() for _, block in blocks(column)))


def _set_copies_aside(rows: _Rows, remarks: Remarks) -> None:
    """Take the images out of the training part that are held out too, under whatever name."""
    if rows.parts is None:
        return
    contents = [tuple(rows.checked.digests[path] for path in row) or number for number, row in enumerate(rows.images)]
    copies, warning = set_copies_aside(rows.parts, contents)
    remarks.add(*warning, *(rows.images[row][0] for row in copies))
