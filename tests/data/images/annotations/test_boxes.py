"""Uploads of Pascal VOC, YOLO and COCO."""

import io
import json

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

from onnxfit.client.data_sources import stage_data
from onnxfit.data import boxes
from onnxfit.data.columns import open_dataset
from onnxfit.errors import InvalidDataset, TooLarge
from onnxfit.schemas.tasks import PreviewDataset, ReadDataset
from tests.data.images.annotations.published import (
    CLASSES,
    HEIGHT,
    PHOTOS,
    SCENES,
    WANTED,
    WIDTH,
    coco,
    coco_json,
    masks_in,
    scenes_in,
    voc,
    voc_xml,
    yolo,
    yolo_text,
)
from tests.data.images.pictures import noise, saved, zipped

LISTS = {
    "train.txt": "./img/a.png\n/content/set/img/b.png\n",
    "valid.txt": "C:\\set\\img\\c.png\n",
    "test.txt": "data/img/d.png",
}
ROBOFLOW = [
    {"id": 0, "name": "pets", "supercategory": "none"},
    {"id": 3, "name": CLASSES[0], "supercategory": "pets"},
    {"id": 18, "name": CLASSES[1], "supercategory": "pets"},
]


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


def numbered_alike(files):
    """Each part has an image of one name."""
    return {name.replace("/c.", "/a.").replace("/d.", "/a."): content for name, content in files.items()}


LAYOUTS = {
    "voc": voc(),
    "voc beside its images": {f"{part}/{stem}.png": PHOTOS[stem] for stem, (part, _) in SCENES.items()}
    | {f"{part}/{stem}.xml": voc_xml(objects) for stem, (part, objects) in SCENES.items()},
    "voc renamed": without(voc(), "Annotations/a.xml")
    | {"Annotations/1.xml": voc_xml(SCENES["a"][1], filename="a.png")},
    "yolo": yolo(),
    "yolo numbered alike": numbered_alike(yolo()),
    "yolo of roboflow": numbered_alike(
        yolo(
            "{part}/images/{stem}.png",
            "{part}/labels/{stem}.txt",
            "train: ../train/images\nval: ../val/images\ntest: ../test/images\nnc: 2\n",
        )
    ),
    "yolo on windows": yolo(
        places="path: D:\\test\\pets\ntrain: [images\\train]\nval: D:\\test\\pets\\images\\val\ntest:\n"
    ),
    "yolo with lists": yolo("img/{stem}.png", "img/{stem}.txt", "train: train.txt\nval: /x/valid.txt\ntest: test.txt\n")
    | LISTS,
    "darknet": without(yolo("img/{stem}.png", "img/{stem}.txt"), "data.yaml")
    | LISTS
    | {"obj.names": "\n".join(CLASSES)},
    "labelImg": without(yolo(), "data.yaml") | {"labels/train/classes.txt": "\n".join(CLASSES) + "\n\n"},
    "coco": coco() | {"annotations/captions_val2017.json": '{"images": [{"file_name": "c.png"}], "annotations": [{}]}'},
    "coco of roboflow": coco("{part}/{stem}.png", "{part}/_annotations.coco.json", categories=ROBOFLOW),
    "coco of cvat": coco("images/{part}/{stem}.png", "annotations/instances_{part}.json"),
    "coco in one folder": coco("images/{stem}.png", "{part}.json", name="/home/me/{}.png"),
    "coco in one file": {f"{part}/{stem}.png": PHOTOS[stem] for stem, (part, _) in SCENES.items()}
    | {"result.json": json.dumps(coco_json(SCENES))},
}


@pytest.mark.parametrize("wrapper", ["", "test/my data/"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_objects_and_parts(upload, layout, wrapper):
    dataset = upload({wrapper + name: content for name, content in LAYOUTS[layout].items()})

    assert list(dataset.columns) == ["image", "boxes"]
    assert scenes_in(dataset) == WANTED
    assert upload.warnings.keys() <= {"files_skipped"}
    assert upload.description.parts == {"train": 2, "validation": 1, "test": 1}
    assert [tuple(dict(each).values()) for each in upload.description.classes["boxes"]] == [(n, 2, 2) for n in CLASSES]
    assert dataset.columns["boxes"].facts["most"] == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("layout", ["voc", "yolo", "darknet", "coco"])
def test_files_as_windows_saves_them_give_the_same(upload, layout, encoding):
    files = {}
    for name, content in LAYOUTS[layout].items():
        if isinstance(content, str):
            mark = "\ufeff" if encoding == "utf-16-be" else ""
            content = (mark + content.replace("\n", "\r\n")).encode(encoding)
            stem, _, suffix = name.rpartition(".")
            name = f"{stem}.{suffix.upper()}"
        files[name.replace("/", "\\")] = content
    assert scenes_in(upload(files)) == WANTED


def test_a_folder_is_packed_with_all_its_files_and_its_yaml_alone_is_refused(tmp_path):
    for name, content in yolo().items():
        (path := tmp_path / "test" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    stored = ReadDataset(stage_data(tmp_path / "test", tmp_path).path, "test.tar", tmp_path).run()

    assert scenes_in(dataset := open_dataset(stored.path)) == WANTED
    assert (dataset.file_name_of(0), PreviewDataset(stored.path, 1).run().rows[0]["boxes"]) == ("test/d.png", "1 box")
    with pytest.raises(InvalidDataset, match="Give the folder"):
        stage_data(tmp_path / "test" / "data.yaml", tmp_path)


def test_boxes_with_no_area_or_outside_their_image_are_named(upload):
    objects = [(0, (5, 5, 5, 9)), (0, (50, 0, 60, 9)), (1, (-4, 2, 44, 10)), (1, (1, 1, 2, 2))]
    dataset = upload(voc() | {"Annotations/b.xml": voc_xml(objects)})

    assert scenes_in(dataset)["b"][1] == [(CLASSES[1], (0, 2, 40, 10)), (CLASSES[1], (1, 1, 2, 2))]
    assert "Annotations/b.xml" in upload.warnings["boxes_dropped"]
    assert "Annotations/b.xml" in upload.warnings["boxes_clipped"]


def test_a_missing_label_file_is_named(upload):
    assert scenes_in(upload(without(yolo(), "labels/train/b.txt"))) == WANTED
    assert "no objects: 'images/train/b.png'" in upload.warnings["labels_missing"]

    # Only YOLO says that such an image has no objects, and only among images that are labelled.
    for files in (without(voc(), "Annotations/d.xml"), without(yolo(), "labels/test/d.txt")):
        assert scenes_in(upload(files)) == without(WANTED, "d")
        assert "d.png" in upload.warnings["labels_missing"]


@pytest.mark.parametrize(("layout", "image"), [("voc", "JPEGImages"), ("yolo", "images/train"), ("coco", "train2017")])
def test_a_missing_image_is_named(upload, layout, image):
    assert scenes_in(upload(without(LAYOUTS[layout], f"{image}/a.png"))) == without(WANTED, "a")
    assert "images_missing" in upload.warnings


def test_labels_of_one_part_never_go_to_an_image_of_another(upload):
    files = without(numbered_alike(yolo()), "images/train/a.png", "labels/val/a.txt")
    assert scenes_in(upload(files)).keys() == {"b", "d"}


def test_yolo_names_stay_text_and_without_any_the_classes_are_numbers(upload):
    assert upload(yolo() | {"data.yaml": "names: [no, 007, null]"}).columns["boxes"].facts["classes"] == [
        "no",
        "007",
        "null",
    ]
    assert upload(without(yolo(), "data.yaml")).columns["boxes"].facts["classes"] == [0, 1]


def test_a_data_yaml_is_only_read(upload, tmp_path):
    script = f"download: !!python/object/apply:os.mkdir [{tmp_path}/made]\n"
    assert scenes_in(upload(yolo(places=script))) == WANTED
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("more", "described"), [(" 0.9", ""), (" 0.1 0.2 2 0 0 0", ""), (" 0.1 0.2 0.3 0.4", "kpt_shape: [2, 2]\n")]
)
def test_scores_and_key_points_after_a_box_are_passed_over(upload, more, described):
    files = yolo(places=described) | {"labels/train/a.txt": yolo_text(SCENES["a"][1]).replace("\n", f"{more}\n")}
    dataset = upload(files)
    assert (scenes_in(dataset), list(dataset.columns)) == (WANTED, ["image", "boxes"])


def test_yolo_polygons_give_boxes_and_masks(upload):
    dataset = upload(yolo() | {"labels/train/b.txt": "1 0.1 0.1 0.5 0.1 0.5 0.5 0.1 0.5"})

    assert scenes_in(dataset)["b"][1] == [(CLASSES[1], (4, 2, 20, 10))]
    wanted = np.zeros((HEIGHT, WIDTH))
    wanted[2:10, 4:20] = 2
    np.testing.assert_array_equal(masks_in(dataset)[2], wanted)
    assert dataset.columns["mask"].facts["classes"] == ["background", *CLASSES]
    assert (masks_in(dataset)[0][10:18, 30:36] == 255).all()  # a box with no outline


def run_lengths(pixels, compressed):
    if compressed:
        encoded = coco_masks.encode(np.asfortranarray(pixels, np.uint8))
        return encoded | {"counts": encoded["counts"].decode()}
    changes = np.flatnonzero(np.diff(pixels.T.reshape(-1), prepend=0, append=2))
    return {"size": list(pixels.shape), "counts": np.diff(changes, prepend=0).tolist()}


@pytest.mark.parametrize("seed", range(4))
def test_masks_of_outlines_equal_those_of_pycocotools(upload, seed):
    random = np.random.default_rng(seed)
    whole = coco_json("abcd")
    polygons = [(random.uniform(0, 1, (7, 2)) * (WIDTH, HEIGHT)).round(2).reshape(-1).tolist() for _ in range(3)]
    pixels = random.integers(2, size=(HEIGHT, WIDTH))
    outlines = [polygons[:1], polygons[1:], run_lengths(pixels, True), run_lengths(1 - pixels, False)]
    whole["annotations"] = [
        {
            "id": at,
            "image_id": 100 + at,
            "category_id": 18,
            "bbox": [0, 0, 9, 9],
            "segmentation": each,
            "iscrowd": at // 3,
        }
        for at, each in enumerate(outlines)
    ]
    dataset = upload({f"{stem}.png": photo for stem, photo in PHOTOS.items()} | {"all.json": json.dumps(whole)})

    oracle = COCO()
    oracle.dataset = whole
    oracle.createIndex()
    np.testing.assert_array_equal(masks_in(dataset), [2 * oracle.annToMask(each) for each in whole["annotations"]])
    assert [boxes.unpack(each)["is_crowd"].tolist() for each in dataset.columns["boxes"][:]] == [[0], [0], [0], [1]]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("is_upright", [True, False])
def test_boxes_and_outlines_follow_a_photo_that_was_stored_sideways(upload, orientation, is_upright):
    stored = np.zeros((HEIGHT, WIDTH), np.uint8)
    stored[2:8, 4:20] = 1
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo = saved(Image.fromarray(stored), exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(photo)))
    labelled = upright if is_upright else Image.fromarray(stored)
    left, top, right, bottom = labelled.getbbox()
    whole = coco_json("c")
    whole["images"][0] |= {"width": labelled.width, "height": labelled.height}
    whole["annotations"][0] |= {"bbox": [], "segmentation": [[left, top, right, top, right, bottom, left, bottom]]}

    dataset = upload({"c.png": photo, "all.json": json.dumps(whole)})
    assert scenes_in(dataset, upright.size)[0][1] == [(CLASSES[1], upright.getbbox())]
    np.testing.assert_array_equal(masks_in(dataset)[0], 2 * np.asarray(upright))
    dataset = upload({"images/c.png": photo, "masks/c.png": saved(Image.fromarray(np.asarray(labelled)))})
    np.testing.assert_array_equal(masks_in(dataset)[0], upright)
    assert not upload.warnings


@pytest.mark.parametrize(
    ("size", "scale", "warns"), [((80, 40), 2, True), ((HEIGHT, WIDTH), 1, True), ((0, 0), 1, False)]
)
def test_a_stated_size_that_is_not_the_images(upload, size, scale, warns):
    objects = [(at, [side * scale for side in box]) for at, box in SCENES["a"][1]]
    assert scenes_in(upload(voc() | {"Annotations/a.xml": voc_xml(objects, size)})) == WANTED
    assert ("size_differs" in upload.warnings) == warns


def coco_with(**fields):
    whole = coco_json("ab")
    whole["annotations"][0] |= fields
    return coco() | {"annotations/instances_train2017.json": json.dumps(whole)}


def outlined(counts):
    return coco_with(segmentation={"size": [HEIGHT, WIDTH], "counts": counts})


ENTITIES = '<!DOCTYPE annotation [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><annotation>&b;</annotation>'
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))
REFUSED = {
    "entities": (voc() | {"Annotations/a.xml": ENTITIES}, "a.xml': it defines XML entities"),
    "cut xml": (voc() | {"Annotations/a.xml": voc_xml([])[:-9]}, "a.xml': it is not valid XML"),
    "no number": (voc() | {"Annotations/a.xml": voc_xml([(0, (1, "nan", 3, 4))])}, "object 1 has no number in"),
    "pixels": (yolo() | {"labels/val/c.txt": "\n0 10 10 4 4"}, "c.txt': line 2 seems to count in pixels"),
    "commas": (yolo() | {"labels/val/c.txt": "0 0,5 0,5 0,1 0,1"}, "c.txt': line 1 is '0 0,5"),
    "class": (yolo() | {"labels/val/c.txt": "2 0.5 0.5 0.1 0.1"}, "class 2 is not among the 2 in 'data.yaml'"),
    "aliases": (yolo(places=ALIASES + "a: *a30\na: *a30\n"), "over 8 aliases"),
    "nesting": (yolo(places="a: " + "[" * 50_000 + "\n"), "levels of nesting"),
    "yaml": (yolo(places="train: [a\n"), "not valid YAML: .* in line"),
    "two lists": (LAYOUTS["labelImg"] | {"labels/val/classes.txt": "dog\ncat"}, "the classes are not those of"),
    "cut json": (coco() | {"x.json": json.dumps(coco_json("a"))[:-5]}, "'x.json': it is not valid JSON"),
    "category": (coco_with(category_id=4), "`category_id` of annotation 1"),
    "bbox": (coco_with(bbox=[1, 2, None, 4]), "annotation 1, of 'a.png', has no `bbox`"),
    "short runs": (outlined([5, 5]), "do not add up"),
    "short packed runs": (outlined("55"), "do not add up"),
    "long packed runs": (outlined("5ooo?"), "do not add up"),
    "open packed runs": (outlined("5o"), "do not add up"),
    "no images": ({"x.png": PHOTOS["a"], "all.json": json.dumps(coco_json("a"))}, "none of the images"),
    "all outside": ({"a.png": PHOTOS["a"], "a.xml": voc_xml([(0, (50, 50, 60, 60))] * 3, (0, 0))}, "Only 0 of the 3"),
}


@pytest.mark.parametrize(("files", "words"), REFUSED.values(), ids=REFUSED)
def test_what_is_broken_is_refused_by_name(upload, files, words):
    with pytest.raises(InvalidDataset, match=words):
        upload(files)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: voc() | {"Annotations/a.xml": voc_xml([(0, (1, 1, 2, 2))] * 10_001)}, "10,000 objects"),
        (lambda: coco_with(segmentation=[[1] * 200_002]), "100,000 points"),
        (lambda: coco_with(segmentation=[[0, 0, 10**8, 0] * 20_000]), "outline is longer"),
        (lambda: yolo(places="#" * 2**18 + "\n"), "may have 262,144"),
    ],
)
def test_limits(upload, make, words):
    with pytest.raises(TooLarge, match=words):
        upload(make())


def test_captions_and_other_files_beside_classes_are_no_annotations(upload):
    files = {"cat/a.png": PHOTOS["a"], "dog/b.png": PHOTOS["b"], "cat/a.txt": "2 cats on a mat", "dog/b.xml": "<x/>"}
    assert upload(files | {"data.yaml": "names: [cat, dog]"}).columns["label"][:].tolist() == ["cat", "dog"]


def test_several_archives_match_their_classes_by_name_and_may_be_named_for_their_parts(upload):
    archives = {
        name: {f"{stem}.png": PHOTOS[stem] for stem in stems} | {f"{s}.xml": voc_xml(SCENES[s][1]) for s in stems}
        for name, stems in (("valid", "c"), ("train", "abd"), ("pets-test", "d"))
    }
    dataset = upload(**archives)

    assert scenes_in(dataset) == WANTED
    assert upload.description.parts == {"train": 2, "validation": 1, "test": 1, "unused": 1}
    assert [(each.name, each.count) for each in upload.description.classes["boxes"]] == [(CLASSES[1], 2), ("cat", 3)]
    assert "'d.png'" in upload.warnings["images_in_two_parts"]


def test_archives_with_named_and_with_numbered_classes_are_refused(upload):
    other = {"e.png": saved(noise(9)), "e.txt": "0 0.5 0.5 0.1 0.1"}
    with pytest.raises(InvalidDataset, match="the same list of classes"):
        upload(first=voc(), second=other)


def test_how_an_archive_was_packed_does_not_change_the_dataset(bench):
    wrapped = {f"pets/{name}": content for name, content in reversed(yolo().items())}
    assert bench.read(zipped(yolo())).path.read_bytes() == bench.read(zipped(wrapped)).path.read_bytes()


def test_datasets_whose_class_numbers_differ_are_not_merged(upload):
    first = {f"first/{path}": content for path, content in yolo().items()}
    second = {f"second/{path}": content for path, content in yolo().items()}
    assert upload(first | second).rows == 2 * len(SCENES)
    with pytest.raises(InvalidDataset, match=r"'second/data\.yaml': the classes are not those of 'first/data\.yaml'"):
        upload(first | second | {"second/data.yaml": "names: [car, bus]"})


def test_a_training_part_with_no_labels_at_all_is_refused(upload):
    with pytest.raises(InvalidDataset, match=r"none of the images of `train`, such as 'images/train/a\.png'"):
        upload({path: content for path, content in yolo().items() if not path.startswith("labels/train")})


def test_class_names_may_begin_with_a_number(upload):
    files = yolo() | {"classes.txt": "1 euro\n2 euro\n"}
    del files["data.yaml"]
    assert upload(files).columns["boxes"].facts["classes"] == ["1 euro", "2 euro"]


def coco_with(**fields):
    whole = coco_json("abcd")
    whole["annotations"] = [annotation | fields for annotation in whole["annotations"]]
    return {f"{stem}.png": photo for stem, photo in PHOTOS.items()} | {"all.json": json.dumps(whole)}


def test_fractions_in_a_format_of_pixels_are_refused(upload):
    with pytest.raises(InvalidDataset, match=r"'all\.json': .* seem to be fractions"):
        upload(coco_with(bbox=[0.1, 0.2, 0.5, 0.5]))


def test_objects_are_no_crowds_if_all_are_marked_so(upload):
    objects = boxes.unpack(upload(coco_with(iscrowd=1)).columns["boxes"][0])
    assert objects["is_crowd"].tolist() == [0, 0]
