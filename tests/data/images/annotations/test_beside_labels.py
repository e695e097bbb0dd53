"""Uploads that have boxes or masks beside a table or class folders."""

import json

import numpy as np
import pytest

from tests.data.images.annotations.published import (
    PHOTOS,
    SCENES,
    coco_json,
    masks_in,
    regions,
    voc,
    voc_xml,
    with_masks,
    yolo,
    yolo_text,
)
from tests.data.images.pictures import UNIT, classifier, prepared, zipped
from tests.models import model_of, node, value
from tests.segmenters import segmenter

CLASSES = {"ill/a.png": PHOTOS["a"], "ill/c.png": PHOTOS["c"], "well/b.png": PHOTOS["b"], "well/d.png": PHOTOS["d"]}
VOC = {f"ill/{stem}.xml": voc_xml(SCENES[stem][1]) for stem in "ac"}
YOLO = {f"ill/{stem}.txt": yolo_text(SCENES[stem][1]) for stem in "ac"}
COCO = {"train.json": json.dumps(coco_json("ac"))}
TABLE = {"t.csv": "file,diagnosis,age\nd.png,x,1\na.png,y,2\n,y,3\n"}


def gaps_in(dataset):
    return [(each.name, each.missing) for each in dataset.describe()]


@pytest.mark.parametrize("annotations", [VOC, YOLO, COCO])
def test_class_folders_and_tables_keep_their_rows_and_gain_boxes(upload, annotations):
    dataset = upload(CLASSES | annotations)
    assert (gaps_in(dataset), dataset.parts) == ([("image", 0), ("label", 0), ("boxes", 2)], None)
    assert dataset.columns["label"][:].tolist() == ["ill", "ill", "well", "well"]

    dataset = upload(CLASSES | annotations | TABLE)
    assert gaps_in(dataset) == [("file", 1), ("diagnosis", 0), ("age", 0), ("boxes", 2)]
    assert [bool(each) for each in dataset.columns["boxes"][:]] == [False, True, False]


def test_outlines_follow_the_rows_of_a_table(upload):
    dataset = upload(CLASSES | TABLE | {"ill/a.txt": "1 0.1 0.1 0.5 0.1 0.5 0.5 0.1 0.5"})
    assert gaps_in(dataset)[-2:] == [("boxes", 2), ("mask", 2)]


@pytest.mark.parametrize(("more", "columns"), [({}, ["image", "label"]), (TABLE, ["file", "diagnosis", "age"])])
@pytest.mark.parametrize("faulty", [voc_xml([])[:-9], voc_xml([(0, (50, 50, 60, 60))] * 9)])
def test_faulty_annotations_do_not_stop_a_classifier(upload, more, columns, faulty):
    assert list(upload(CLASSES | more | {"ill/a.xml": faulty}).columns) == columns
    assert "ill/a.xml" in upload.warnings["annotations_unused"]


@pytest.mark.parametrize(
    "files",
    [
        yolo("images/{part}/video_{stem}/{stem}.png", "labels/{part}/video_{stem}/{stem}.txt"),
        yolo("{part}_fold0/{stem}.png", "{part}_fold0/{stem}.txt", ""),
        voc() | {"previews/e.png": PHOTOS["a"]},
    ],
)
def test_not_every_folder_is_a_class(upload, files):
    assert list(upload(files).columns) == ["image", "boxes"]


def test_pascal_voc_says_when_its_lists_for_segmentation_differ(upload):
    files = voc() | {"SegmentationClass/a.png": with_masks(regions(0, 1))["masks/0.png"]}
    upload(files | {"ImageSets/Segmentation/train.txt": "a", "ImageSets/Segmentation/val.txt": "c"})
    assert "parts_differ" not in upload.warnings
    upload(files | {"ImageSets/Segmentation/train.txt": "b", "ImageSets/Segmentation/val.txt": "a"})
    assert "a.png" in upload.warnings["parts_differ"]


def giving(*shapes):
    """A model that has only its outputs' shapes to offer."""
    names = [f"out{at}" for at in range(len(shapes))]
    nodes = [node("Reshape", ["pixels", f"{name}_shape"], [name]) for name in names]
    sizes = ([-1 if size == "found" else size for size in shape] for shape in shapes)
    stored = {f"{name}_shape": np.array(each) for name, each in zip(names, sizes, strict=True)}
    return model_of(nodes, [value("pixels", [1, 3, 8, 8])], list(map(value, names, shapes)), stored)


@pytest.mark.parametrize("table", [{}, {"t.csv": "image,age,label\na.png,1,x\nc.png,2,y\n"}])
@pytest.mark.parametrize("model", [giving([1, 6, 32]), giving([1, 32, 6]), giving(["found", 4], ["found"])])
def test_a_detector_takes_the_boxes_and_only_the_images(bench, tmp_path, model, table):
    path = bench.read(zipped(CLASSES | VOC | table)).path
    data = prepared(tmp_path, model, path, preprocess=UNIT, missing="drop")
    assert (data.roles.target, data.roles.sources(data.dataset)) == ("boxes", {"pixels": "image"})


def test_annotations_change_nothing_for_a_classifier(bench):
    spec = {"preprocess": {"image": {"kind": "image", "preset": "imagenet"}}, "epochs": 1, "validation": None}
    plain, annotated = (bench.train(classifier(), zipped(files), **spec) for files in (CLASSES, CLASSES | VOC))
    assert (annotated.spec.target, annotated.spec.preprocess) == ("label", plain.spec.preprocess)
    assert annotated.model.graph == plain.model.graph


def test_a_table_that_names_the_masks_serves_a_segmenter(bench, upload):
    table = "mask,scan,label\nmasks/1.png,images/1.png,a\nmasks/0.png,images/0.png,b\n"
    files = with_masks(regions(0, 1), regions(1, 0)) | {"t.csv": table}
    dataset = upload(files)
    assert list(dataset.columns) == ["mask", "scan", "label", "mask_"]

    spec = bench.check(segmenter(2), zipped(files), preprocess={"*": UNIT["image"]}).spec
    assert (spec.target, spec.inputs) == ("mask_", {"image": "scan"})

    dataset = upload(files | {"t.csv": "scan,label\nimages/1.png,a\nimages/0.png,b\n"})
    np.testing.assert_array_equal(masks_in(dataset), [regions(1, 0), regions(0, 1)])


def test_joined_archives_still_know_which_images_their_masks_belong_to(upload):
    table = {"t.csv": "scan,age\nimages/0.png,1\nimages/1.png,2\n"}
    dataset = upload(
        one=with_masks(regions(0, 1), regions(1, 0)) | table, two=with_masks(regions(1, 0, 1), regions(0, 1)) | table
    )
    assert dataset.columns["mask"].facts["images"] == "scan"
