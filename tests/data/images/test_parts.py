"""Uploads of classes and tables that have their own training, validation and test parts."""

import tarfile

import pytest

from onnxfit.data.columns import FORMAT_VERSION
from onnxfit.data.parts import part_named
from tests.data.images.annotations.published import PHOTOS as SCENE_PHOTOS
from tests.data.images.annotations.published import WANTED, coco, regions, scenes_in, voc, with_masks, yolo
from tests.data.images.pictures import noise, saved, zipped

ROWS = [("train", "cat"), ("train", "dog"), ("validation", "cat"), ("validation", "dog"), ("test", "dog")]
PHOTOS = [saved(noise(seed)) for seed in range(len(ROWS) + 1)]


def laid_out(path, names=None):
    names = names or {}
    return {
        path.format(part=names.get(part, part), label=label, row=row): PHOTOS[row]
        for row, (part, label) in enumerate(ROWS)
    }


def rows_in(dataset):
    """Each row's part and label, in the order of `PHOTOS`."""
    order = sorted(range(dataset.rows), key=lambda row: PHOTOS.index(dataset.columns["image"][row]))
    return [(dataset.part_of(row), dataset.columns["label"][row]) for row in order]


def table(name, parts=("train", "validation", "test"), header="image,label"):
    cells = [(name.format(row=row), label, part) for row, (part, label) in enumerate(ROWS) if part in parts]
    return "\n".join([header, *(",".join(row[: header.count(",") + 1]) for row in cells)])


LAYOUTS = {
    "parts, then classes": laid_out("pets/{part}/{label}/0.png"),
    "classes, then parts": laid_out("{label}/{part}/0.png"),
    "wrapped parts": laid_out("{part}/{part}/{label}/0.png", {"train": "seg_train", "validation": "Val2017"}),
    "lists": laid_out("images/{label}/{row}.png")
    | {"meta/train.txt": "cat/0\ndog/1", "meta/val_list.txt": "cat/2.png 0\ndog/3.png 1", "meta/test.txt": "4"},
    "a table and folders": laid_out("{part}/{row}.png") | {"all.csv": table("{row}.png")},
    "a column": laid_out("{row}.png") | {"all.csv": table("{row}.png", header="image,label,split")},
    "a table for each": laid_out("all/{row}.png")
    | {f"{part}.csv": table("{row}.png", [part]) for part in ("train", "validation", "test")},
    "a table in each": laid_out("{part}/{row}.png")
    | {f"{part}/metadata.csv": table("{row}.png", [part]) for part in ("train", "validation", "test")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_parts(upload, layout):
    assert rows_in(upload(LAYOUTS[layout])) == ROWS
    assert upload.description.parts == {"train": 2, "validation": 2, "test": 1}
    assert [(each.name, each.rows) for each in upload.description.classes["label"]] == [("cat", 2), ("dog", 3)]
    assert not upload.warnings


@pytest.mark.parametrize(
    ("names", "part"),
    [
        (["train", "Training", "train2017", "instances_train2017", "seg_train", "train_val", "train_images"], "train"),
        (["val", "valid", "Validation", "val_set", "dev", "valannot"], "validation"),
        (["test", "testing", "test-dev2017", "test_1"], "test"),
        (["test_tube", "trainer", "interval", "contest", "train_station", ""], None),
    ],
)
def test_the_names_of_parts(names, part):
    assert {getattr(part_named(name), "label", None) for name in names} == {part}


@pytest.mark.parametrize("path", ["test/9.png", "test/unknown/9.png", "pred/cat/9.png"])
def test_images_with_no_class_or_no_part_are_left_out_and_named(upload, path):
    files = {name: content for name, content in laid_out("{part}/{label}/0.png").items() if "test" not in name}
    assert rows_in(upload(files | {path: PHOTOS[-1]})) == ROWS[:-1]
    assert path in upload.warnings["images_unused"]


def test_a_test_table_without_targets_is_left_out(upload):
    tables = {"train.csv": table("{row}.png", ["train"]), "test.csv": table("{row}.png", ["test"], "image")}
    dataset = upload(laid_out("{row}.png") | tables | {"sample_submission.csv": table("{row}.png", ["test"])})
    assert rows_in(dataset) == [(None, "cat"), (None, "dog")]


def test_an_image_in_two_parts_is_not_trained_on(upload):
    dataset = upload(LAYOUTS["parts, then classes"] | {"pets/train/dog/copy.png": PHOTOS[4]})
    assert upload.description.parts == {"train": 2, "validation": 2, "test": 1, "unused": 1}
    assert [dataset.file_name_of(row) for row in range(6) if dataset.part_of(row) == "unused"] == ["train/dog/copy.png"]
    assert "train/dog/copy.png" in upload.warnings["images_in_two_parts"]

    assert scenes_in(upload(voc() | {"ImageSets/Main/train.txt": "a\nb\nc\nd"})) == WANTED
    assert "c.png" in upload.warnings["images_in_two_parts"]


def test_an_image_that_no_list_names_is_not_used_unless_no_list_is_for_training(upload):
    files = {name: content for name, content in voc().items() if "ImageSets" not in name}
    upload(files | {"train.txt": "a", "val.txt": "c"})
    assert upload.description.parts == {"train": 1, "validation": 1, "unused": 2}
    assert "b.png" in upload.warnings["images_in_no_part"]

    upload(files | {"val.txt": "c"})
    assert upload.description.parts == {"train": 3, "validation": 1}


def test_a_validation_part_that_is_the_training_part_does_not_validate(upload):
    files = {name: content for name, content in yolo().items() if "/val/" not in name}
    upload(files | {"data.yaml": "train: images/train\nval: images/train\nnc: 2"})
    assert (upload.description.parts, list(upload.warnings)) == ({"train": 2, "test": 1}, ["parts_coincide"])

    upload({f"{part}/{label}/0.png": PHOTOS[label] for part in ("train", "val") for label in (0, 1)})
    assert (upload.description.parts, list(upload.warnings)) == ({"train": 2, "unused": 2}, ["parts_coincide"])


def test_only_a_dataset_with_parts_is_kept_from_older_readers(bench):
    for files, version in ((laid_out("{label}/{row}.png"), 1), (LAYOUTS["lists"], FORMAT_VERSION)):
        with tarfile.open(bench.read(zipped(files)).path) as stored:
            assert b'"version": %d' % version in stored.extractfile("manifest.json").read()
    assert FORMAT_VERSION > 1


@pytest.mark.parametrize(
    ("first", "second", "part"),
    [
        ("ISIC_Training_Input/{}.png ISIC_Training_GT/{}.png", "ISIC_Test_Input/{}.png ISIC_Test_GT/{}.png", "test"),
        ("train_frames/{}.png train_masks/{}.png", "val_frames/{}.png val_masks/{}.png", "validation"),
        ("train/images/{}.png train/masks/{}.png", "testFinal/images/{}.png testFinal/masks/{}.png", "test"),
        (
            "train/train/images/{}.png train/train/gt/{}.png",
            "train/val/images/{}.png train/val/gt/{}.png",
            "validation",
        ),
    ],
)
def test_a_folder_that_mentions_a_held_out_part_is_not_trained_on(upload, first, second, part):
    mask = with_masks(regions(0, 255))["masks/0.png"]
    files = {"test/images/d.png": SCENE_PHOTOS["d"], "test/masks/d.png": mask} if "train/val" in second else {}
    for stem, paths in zip("abc", (first, first, second), strict=True):
        files |= dict(zip(paths.replace("{}", stem).split(), (SCENE_PHOTOS[stem], mask), strict=True))
    dataset = upload(files)

    parts = {dataset.columns["image"][row]: dataset.part_of(row) for row in range(dataset.rows)}
    assert [parts[SCENE_PHOTOS[stem]] for stem in "abc"] == ["train", "train", part]


def unlisted_voc():
    return {path: content for path, content in voc().items() if not path.startswith("ImageSets")}


@pytest.mark.parametrize(
    "files",
    [
        coco("images/{stem}.png", "{part}_fold0.json"),
        unlisted_voc() | {"train_files.txt": "a\nb", "val_files.txt": "c", "test_files.txt": "d"},
        unlisted_voc() | {"images.csv": "file,split\na.png,train\nb.png,train\nc.png,val\nd.png,test\n"},
        unlisted_voc() | {"train.csv": "file\na.png\nb.png\n", "val.csv": "file\nc.png\n", "test.csv": "file\nd.png\n"},
    ],
)
def test_the_parts_of_annotated_images_come_from_any_list_or_table(upload, files):
    assert scenes_in(upload(files)) == WANTED


def test_archives_whose_names_mention_parts_are_those_parts(upload):
    dataset = upload(
        train_v2={"cat/1.png": PHOTOS[0], "dog/1.png": PHOTOS[1]},
        test_v2={"cat/1.png": PHOTOS[2], "dog/1.png": PHOTOS[3]},
    )
    assert [part for part, _ in rows_in(dataset)] == ["train", "train", "test", "test"]


def test_classes_that_mention_parts_stay_classes(upload):
    dataset = upload({"bullet_train/1.png": PHOTOS[0], "test_tube/1.png": PHOTOS[1]})
    assert (dataset.parts, list(dataset.columns["label"][:])) == (None, ["bullet_train", "test_tube"])
