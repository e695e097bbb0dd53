"""Reads the boxes and the masks that come with an archive's images: COCO, YOLO, Pascal VOC, and masks as images."""

import re
from dataclasses import dataclass
from pathlib import Path

from onnxfit.data.columns import RaggedSource
from onnxfit.data.images.annotations.class_files import ClassFile, read_class_files
from onnxfit.data.images.annotations.coco import read_coco
from onnxfit.data.images.annotations.mask_column import column_of_files
from onnxfit.data.images.annotations.mask_files import MaskFiles, find_masks
from onnxfit.data.images.annotations.objects import Objects, boxes_column
from onnxfit.data.images.annotations.outlines import column_of_outlines
from onnxfit.data.images.annotations.voc import read_voc
from onnxfit.data.images.annotations.yolo import read_yolo
from onnxfit.data.images.checked import CheckedImages
from onnxfit.data.media.archive import Archive
from onnxfit.data.media.own_parts import Claims
from onnxfit.data.media.remarks import Remarks
from onnxfit.errors import InvalidDataset

# Pascal VOC's masks of single objects, and labelme's previews, are named like the images and the masks of classes.
_NEITHER_PHOTO_NOR_MASK = re.compile(r"(^|/)(SegmentationObject[^/]*|[^/]*Visualization)/", re.IGNORECASE)


@dataclass(frozen=True)
class Annotations:
    """The boxes or the masks that an archive has, or both."""

    photos: list[str]  # all images that are no masks
    images: list[str]  # those of them that are annotated
    objects: Objects | None
    masks: MaskFiles | None
    listings: list[ClassFile]  # of the masks' classes

    @property
    def claims(self) -> Claims:
        return self.objects.claims if self.objects else {}

    @property
    def read(self) -> set[str]:
        """The files other than images that the annotations come from."""
        return {file.path for file in self.listings} | (self.objects.read if self.objects else set())

    def columns(self, paths: list[str], checked: CheckedImages, scratch: Path, remarks: Remarks) -> list[RaggedSource]:
        """Make the columns `boxes` and `mask`, as far as there are any. An image that has none gets a missing value."""
        columns: list[RaggedSource | None] = []
        if self.objects:
            columns.append(boxes_column(self.objects, paths, checked, remarks))
        if self.masks:
            columns.append(column_of_files(self.masks.by_image, self.listings, paths, checked, scratch, remarks))
        elif self.objects:
            columns.append(column_of_outlines(self.objects, paths, checked, scratch, remarks))
        return [column for column in columns if column]


def find_annotations(archive: Archive, images: list[str], others: list[str], remarks: Remarks) -> Annotations | None:
    """Find and read the archive's boxes, and find its masks. Returns None if it has neither."""
    usable = [path for path in images if not _NEITHER_PHOTO_NOR_MASK.search(path)]
    masks, refusal = None, None
    try:
        masks = find_masks(archive, usable)
    except InvalidDataset as error:  # beside files of boxes, `annotations/` may hold pictures of them
        refusal = error
    photos = [path for path in usable if not masks or path not in masks.all]
    objects = None
    # A dataset may be published in several formats at once. The first of these says the most.
    for reader in (read_coco, read_yolo, read_voc):
        objects = objects or reader(archive, photos, others, remarks)
    if refusal and not objects:
        raise refusal
    if not objects and not masks:
        return None
    annotated = {*(objects.by_image if objects else ()), *(masks.by_image if masks else ())}
    listings = []
    if masks:
        strays = sorted(masks.all.difference(masks.by_image.values()))
        remarks.leave_out("images_missing", "are masks of no image that is there", *strays)
        listings = read_class_files(archive, others)
    return Annotations(photos, [path for path in photos if path in annotated], objects, masks, listings)
