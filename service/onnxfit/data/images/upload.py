"""Makes a dataset's rows of an archive of images, with any boxes and masks beside them."""

from contextlib import suppress
from dataclasses import replace

from onnxfit.data.images.annotations import Annotations, find_annotations
from onnxfit.data.images.annotations.mask_files import possible_masks
from onnxfit.data.images.annotations.pairing import lies_among_images
from onnxfit.data.images.checked import CheckedImages
from onnxfit.data.images.files import IMAGES
from onnxfit.data.media.folders import folder_labels, label_column
from onnxfit.data.media.layouts import Rows, Upload, from_table, from_table_or_folders
from onnxfit.data.media.own_parts import Claims, claims_of_lists, part_folders, parts_by_folder, settled_parts
from onnxfit.data.media.remarks import Remarks
from onnxfit.data.media.table import NamesTable
from onnxfit.data.parts import Part
from onnxfit.errors import InvalidDataset, TooLarge
from onnxfit.schemas.descriptions import Notice
from onnxfit.spec.tables import TableOptions


def rows_of_images(upload: Upload, options: TableOptions) -> Rows:
    """Find the archive's layout, and read it. Faulty annotations are refused only if it has no other targets."""
    trial = replace(upload, remarks=Remarks())
    try:
        annotations = find_annotations(upload.archive, upload.files, upload.others, trial.remarks)
        rows = _from_annotations(trial, annotations, options) if annotations else None
    except (InvalidDataset, TooLarge) as refusal:
        table = _table_beside(upload, upload.others, options)
        photos = sorted(set(upload.files) - possible_masks(upload.files))
        if not (table and table.has_values) and not _classes_among(photos, {}):
            raise
        rows = from_table_or_folders(upload, table, options)
        notice = Notice(code="annotations_unused", detail=f"The boxes and masks were left out. {refusal.detail}")
        return replace(rows, warnings=(*rows.warnings, notice))
    if rows:
        upload.remarks.take(trial.remarks)
        return rows
    table = upload.table(options)
    return from_table_or_folders(upload, table, options)


def _table_beside(upload: Upload, paths: list[str], options: TableOptions) -> NamesTable | None:
    """Find a table that names annotated images. One that is faulty is passed over."""
    in_json = {path for path in paths if path.lower().endswith(".json")}
    if len(in_json) > len(Part):  # with more than one for each part, they are annotations in another format
        paths = [path for path in paths if path not in in_json]
    with suppress(InvalidDataset):
        return upload.table(options, paths)
    return None


def _from_annotations(upload: Upload, annotations: Annotations, options: TableOptions) -> Rows:
    """Make the rows from a table, from class folders or else from the annotated images, and add their annotations."""
    others = [path for path in upload.others if path not in annotations.read]
    table = _table_beside(upload, others, options)
    upload = replace(upload, files=annotations.photos, others=others)
    claims, lists = _claims_beside(upload, annotations, table)
    # A file that is only called `train` holds nothing out, and need not annotate all that has a label.
    dividing = claims if any(parts != {Part.TRAIN} for parts in claims.values()) else {}
    annotated = set(annotations.images)
    files = table.files if table and table.has_values else {}
    column = next((name for name, paths in files.items() if not annotated.isdisjoint(paths)), None)
    if table and column is not None:
        rows, paths = from_table(upload, table, dividing), [path or "" for path in files[column]]
    else:
        options.allow_only("an archive of boxes or masks")
        labels = _classes_among(annotations.photos, dividing)
        if annotated <= labels.keys():
            paths, claims, more = list(labels), dividing, [label_column(list(labels.values()))]
        else:
            paths, more = annotations.images, []
        parts = settled_parts(paths, claims, parts_by_folder(paths, needs_two=False), IMAGES, upload.remarks)
        checked = CheckedImages(upload.archive, paths)
        rows = Rows([checked.column("image", paths), *more], [(path,) for path in paths], checked, parts, set())
        lacking = f"are images with no {'annotations' if annotations.objects else 'mask'}"
        upload.remarks.leave_out("labels_missing", lacking, *sorted(set(annotations.photos).difference(paths)))
    sentence = "{} of the images have no annotations, so their boxes or masks are missing values"
    upload.remarks.add("labels_missing", sentence, *(path for path in paths if path and path not in annotated))

    assert isinstance(rows.checked, CheckedImages)
    taken = {each.name.casefold() for each in rows.columns}
    for made in annotations.columns(paths, rows.checked, upload.scratch, upload.remarks):
        name = made.name
        while name in taken:
            name += "_"
        rows.columns.append(replace(made, name=name, facts=made.facts | ({"images": column} if column else {})))
    return replace(rows, read=rows.read | annotations.read | lists)


def _claims_beside(upload: Upload, annotations: Annotations, table: NamesTable | None) -> tuple[Claims, set[str]]:
    """Find the parts of annotated images. Returns them, and the lists or the tables that they come from."""
    if annotations.claims:
        return annotations.claims, set()
    task = "main" if annotations.objects else "segmentation"
    claims, lists = claims_of_lists(upload.archive, upload.others, upload.files, IMAGES, upload.remarks, task)
    if annotations.objects and annotations.masks:
        theirs, _ = claims_of_lists(upload.archive, upload.others, upload.files, IMAGES, Remarks(), "segmentation")
        trained = [path for path in theirs if claims[path] == {Part.TRAIN} != theirs[path]]
        sentence = "The lists for boxes were used. They train on {} of the images that those for segmentation hold out"
        upload.remarks.add("parts_differ", sentence, *trained)
    if not claims and table and table.parts:
        return table.claims, set(table.paths)
    return claims, lists


def _classes_among(photos: list[str], claims: Claims) -> dict[str, str]:
    """Give annotated photos their folders' labels, or none if these folders are no classes."""
    try:
        labels = folder_labels(photos, part_folders(photos), IMAGES)
    except InvalidDataset:
        return {}
    # Neither `images` beside `previews` is a class, nor a folder that only one part has, such as a city or a video.
    if len({lies_among_images(f"{label}/") for label in set(labels.values())}) > 1:
        return {}
    parts = settled_parts(list(labels), claims, parts_by_folder(labels, needs_two=False), IMAGES, Remarks())
    if parts is not None:
        pairs = set(zip(labels.values(), parts.tolist(), strict=True))
        if len(pairs) == len(set(labels.values())):
            return {}
    return labels
