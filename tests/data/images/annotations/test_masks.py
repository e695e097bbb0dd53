"""Uploads of masks beside their images."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from onnxfit.errors import InvalidDataset
from onnxfit.planning.planner import make_plan
from tests import segmenters
from tests.data.images.annotations.published import HEIGHT, PHOTOS, WIDTH, masks_in, regions, voc, with_masks
from tests.data.images.pictures import noise, saved

BLACK, RED, GREEN, VOID = (0, 0, 0), (128, 0, 0), (0, 128, 0), (224, 224, 192)


def in_palette(places, colours):
    picture = Image.fromarray(regions(*places))
    picture.putpalette([channel for place in range(256) for channel in colours.get(place, BLACK)])
    return picture


def grey(*values, dtype=np.uint8):
    return [regions(*values, dtype=dtype)]


VOC_PALETTE = {1: RED, 2: GREEN, 255: VOID}
# What is uploaded, the stripes of the first mask as they are stored, and the classes
KINDS = {
    "0 and 255": (grey(0, 255), (0, 1), [0, 1]),
    "0 and 1": (grey(1, 0), (1, 0), [0, 1]),
    "two other values": (grey(7, 3), (1, 0), [3, 7]),
    "one value in each": (grey(255) + grey(0), (1,), [0, 1]),
    "1 bit": ([regions(0, 1).astype(bool)], (0, 1), [0, 1]),
    "class numbers": (grey(0, 3, 1, 255), (0, 3, 1, 255), [0, 1, 2, 3]),
    "one class and ignored": (grey(0, 1, 255), (0, 1, 255), [0, 1]),
    "many class numbers": (grey(0, 0, 0, 60, 61, 150, 255, 255), (0, 0, 0, 60, 61, 150, 255, 255), [*range(151)]),
    "grey levels": (grey(0, 255, 128), (0, 2, 1), [0, 128, 255]),
    "five grey levels": (grey(0, 0, 0, 64, 128, 192, 255, 255), (0, 0, 0, 1, 2, 3, 4, 4), [0, 64, 128, 192, 255]),
    "16 bits": (grey(0, 65535, dtype=np.uint16), (0, 1), [0, 1]),
    "16-bit numbers": (grey(0, 2, 1, 65535, dtype=np.uint16), (0, 2, 1, 255), [0, 1, 2]),
    "16-bit levels": (grey(600, 0, 500, dtype=np.uint16), (2, 0, 1), [0, 500, 600]),
    "numbers in RGB": (grey(BLACK, (2, 2, 2), (1, 1, 1)), (0, 2, 1), [0, 1, 2]),
    "colours": (grey(RED, BLACK, GREEN, VOID), (2, 0, 1, 255), ["#000000", "#008000", "#800000"]),
    "paint on a clear ground": (grey((9, 9, 9, 0), (*RED, 100)), (0, 1), ["#000000", "#800000"]),
    "alpha alone": (grey((0, 0, 0, 0), (0, 0, 0, 255)), (0, 1), [0, 1]),
    "palette": ([in_palette((2, 0, 255), VOC_PALETTE)], (2, 0, 255), [0, 1, 2]),
    "sparse palette": ([in_palette((90, 0, 4), {90: RED, 4: GREEN})], (90, 0, 4), [*range(91)]),
    "web palette": (
        [Image.fromarray(regions((0, 0, 255), BLACK, (255, 0, 0))).convert("P")],
        (1, 0, 2),
        ["#000000", "#0000ff", "#ff0000"],
    ),
    "black for ignored": ([in_palette((1, 0, 255), {0: GREEN, 1: RED})], (1, 0, 255), [0, 1]),
    "nearly white": (grey(0, 254, 255), (0, 1, 1), [0, 1]),
    "empty palette": ([in_palette((2, 0, 1), {})], (2, 0, 1), [0, 1, 2]),
    "white first": ([in_palette((0, 1), {0: (255, 255, 255)})], (1, 0), [0, 1]),
    "colour first": ([in_palette((0, 1), {0: RED})], (1, 0), ["#000000", "#800000"]),
    "a palette for each": (
        [in_palette((0, 1), {1: RED}), in_palette((0, 1), {1: GREEN})],
        (0, 2),
        ["#000000", "#008000", "#800000"],
    ),
}


@pytest.mark.parametrize(("pictures", "stored", "classes"), KINDS.values(), ids=KINDS)
def test_any_kind_of_mask_is_stored_as_class_numbers(upload, pictures, stored, classes):
    dataset = upload(with_masks(*pictures))

    np.testing.assert_array_equal(masks_in(dataset)[0], regions(*stored))
    assert dataset.columns["mask"].facts["classes"] == classes
    assert (list(dataset.columns), upload.warnings) == (["image", "mask"], {})
    counts = np.bincount(np.ravel(masks_in(dataset)), minlength=256)[: len(classes)]
    assert [each.count for each in upload.description.classes["mask"]] == counts.tolist()


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_scientific_tools_save_class_numbers_in_32_bits(upload, dtype):
    dataset = upload(with_masks(regions(0, 2, 1, dtype=dtype), kind="TIFF", mask="masks/{}.tif"))
    np.testing.assert_array_equal(masks_in(dataset)[0], regions(0, 2, 1))


def disc(colour=255, third=None):
    picture = Image.new("RGB" if isinstance(colour, tuple) else "L", (256, 256))
    ImageDraw.Draw(picture).ellipse((30, 50, 200, 180), colour)
    if third:
        ImageDraw.Draw(picture).rectangle((10, 200, 240, 250), third)
    return picture


@pytest.mark.parametrize("colour", [255, (255, 255, 255), (255, 0, 0)])
@pytest.mark.parametrize("how", ["JPEG", "WEBP", "smoothed", "once a JPEG"])
def test_blurred_masks_of_two_values_are_made_sharp(upload, colour, how):
    sharp = disc(colour)
    picture, kind = sharp, how
    if how == "smoothed":
        picture, kind = sharp.resize((100, 100), Image.LANCZOS), "PNG"
    elif how == "once a JPEG":
        picture, kind = Image.open(io.BytesIO(saved(sharp, "JPEG", quality=95))), "PNG"
    dataset = upload(with_masks(picture, kind=kind))

    wanted = np.asarray(sharp.convert("L").resize(picture.size, Image.NEAREST)) > 0
    assert dataset.columns["mask"].facts["classes"] == [0, 1]
    assert (masks_in(dataset)[0] == wanted).mean() > 0.995


@pytest.mark.parametrize("picture", [disc(255, 128), disc(255, 40), disc((255, 0, 0), (0, 255, 0))])
def test_a_jpeg_of_several_classes_is_refused(upload, picture):
    with pytest.raises(InvalidDataset, match=r"'masks/0\.jpg' is in a lossy format"):
        upload(with_masks(picture, kind="JPEG", mask="masks/{}.jpg"))


def test_the_smoothed_edges_between_colours_are_ignored(upload):
    picture = disc((255, 0, 0), (0, 255, 0)).resize((100, 100), Image.BILINEAR)
    assert upload(with_masks(picture)).columns["mask"].facts["classes"] == ["#000000", "#00ff00", "#ff0000"]
    assert "masks/0.png" in upload.warnings["mask_values_ignored"]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("image/{}.png", "label/{}.png"),
        ("set/imgs/{}.png", "set/Annotations/{}.PNG"),
        ("JPEGImages/{}.png", "SegmentationClass/{}.png"),
        ("cells/{}.png", "labels/{}.png"),
        ("{}.png", "masks/{}.png"),
        ("train/{}.png", "train_masks/{}_mask.png"),
        ("{}.png", "{}_mask.png"),
        ("x/{}_sat.png", "x/{}_mask.png"),
        ("images/image_{}.png", "gt/mask_{}.png"),
        ("images/{}.png", "masks/{}.png.png"),
        ("case{}/images/0.png", "case{}/masks/0.png"),
    ],
)
def test_masks_are_found_by_their_folder_or_their_stem(upload, image, mask):
    pictures = [regions(0, 1), regions(1, 0), regions(0, 1, 0)]
    dataset = upload(with_masks(*pictures, image=image, mask=mask))

    np.testing.assert_array_equal(masks_in(dataset), pictures)
    assert dataset.columns["image"][:].tolist() == [saved(noise(seed, HEIGHT, WIDTH)) for seed in range(3)]


@pytest.mark.parametrize(
    ("image", "mask"),
    [("{}/images/0.png", "{}/masks/0.png"), ("img_dir/{}/0.png", "ann_dir/{}/0.png"), ("{}/0.png", "{}_labels/0.png")],
)
def test_masks_in_parts(upload, image, mask):
    wanted = {"test": regions(0, 1), "train": regions(1, 0), "val": regions(0, 1, 0)}
    files = {image.format(part): photo for part, photo in zip(wanted, PHOTOS.values(), strict=False)}
    dataset = upload(files | {mask.format(part): saved(Image.fromarray(each)) for part, each in wanted.items()})

    np.testing.assert_array_equal(masks_in(dataset), list(wanted.values()))
    assert [dataset.part_of(row) for row in range(3)] == ["test", "train", "validation"]


def test_pascal_voc_gives_boxes_and_the_masks_that_it_has(upload):
    picture = saved(in_palette((2, 0, 255), VOC_PALETTE))
    dataset = upload(voc() | {"SegmentationClass/c.png": picture, "SegmentationObject/c.png": picture})
    assert [(each.name, each.missing) for each in dataset.describe()] == [("image", 0), ("boxes", 0), ("mask", 3)]


@pytest.mark.parametrize("name", ["masks", "labels", "with_mask"])
@pytest.mark.parametrize("others", [["hats"], ["hats", "photos"]])
@pytest.mark.parametrize("make", [noise, lambda seed: Image.new("RGB", (9, 9), seed), lambda seed: disc(200 + seed)])
def test_a_class_may_be_called_masks(upload, name, others, make):
    paths = [f"{folder}/{number}.png" for folder in (name, *others) for number in range(3)]
    dataset = upload({path: saved(make(seed)) for seed, path in enumerate(paths)})
    assert set(dataset.columns["label"][:]) == {name, *others}


def test_a_table_beside_masks_gives_its_columns_unless_it_only_names_files(upload):
    files = with_masks(regions(0, 1), regions(1, 0))
    table = "id,label\nimages/0.png,a\nimages/1.png,b"
    assert list(upload(files | {"t.csv": table}).columns) == ["id", "label", "mask"]
    assert list(upload(files | {"t.csv": "id,label\nimages/0.png,masks/0.png"}).columns) == ["image", "mask"]


@pytest.mark.parametrize(
    ("name", "text", "picture", "stored", "classes"),
    [
        (
            "labelmap.txt",
            "# label:color\nsky:0,0,0::\nb:0,128,0::\na:128,0,0::",
            (RED, BLACK),
            (2, 0),
            ["sky", "b", "a"],
        ),
        ("class_dict.csv", "name,r,g,b\nroad,255,255,255\nrest, 0, 0, 0", (0, 255), (0, 1), ["rest", "road"]),
        ("label_colors.txt", "128 0 0\tcar\n0 128 0\tbus\n0 0 0\tvoid", (GREEN, RED), (1, 0), ["car", "bus", "void"]),
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, a\n2, b", (0, 2), (0, 2), ["background", "a", "b"]),
        ("class_names.txt", "_background_\na\nb\nc", (0, 2, 255), (0, 2, 255), ["_background_", "a", "b", "c"]),
        ("classes.txt", "a\nb", (0, 1, 2), (0, 1, 2), ["background", "a", "b"]),
        ("classes.txt", "crack", (0, 255), (0, 1), ["background", "crack"]),
        ("classes.txt", "10 euros\n20 euros", (0, 1), (0, 1), ["10 euros", "20 euros"]),
        ("classes.txt", "a\nb\nc", (0, 128, 255), (0, 1, 2), ["a", "b", "c"]),
    ],
)
def test_a_file_of_classes_names_them(upload, name, text, picture, stored, classes):
    dataset = upload(with_masks(regions(*picture)) | {name: text})

    np.testing.assert_array_equal(masks_in(dataset)[0], regions(*stored))
    assert (dataset.columns["mask"].facts["classes"], upload.warnings) == (classes, {})


def test_what_lacks_its_partner_or_has_another_size_is_named(upload):
    files = with_masks(*[regions(0, 255)] * 4)
    files["masks/0.png"] = saved(Image.fromarray(regions(0, 255)[::2, ::2]))
    del files["masks/1.png"], files["images/2.png"]

    np.testing.assert_array_equal(masks_in(upload(files)), [regions(0, 1)] * 2)
    named = {code: detail.rpartition(": ")[2] for code, detail in upload.warnings.items()}
    assert named == {
        "masks_resized": "'masks/0.png'.",
        "labels_missing": "'images/1.png'.",
        "images_missing": "'masks/2.png'.",
    }


def test_masks_that_mark_their_foreground_in_two_ways_lose_none_of_it(upload):
    dataset = upload(with_masks(regions(0, 1), regions(0, 255)))

    np.testing.assert_array_equal(masks_in(dataset), [regions(0, 1)] * 2)
    assert "masks/1.png" in upload.warnings["masks_differ"]


def test_the_smoothed_edges_between_grey_levels_are_ignored(upload):
    picture = Image.fromarray(regions(0, 128, 255)).resize((120, 120), Image.NEAREST).rotate(9, Image.BILINEAR)

    assert upload(with_masks(picture)).columns["mask"].facts["classes"] == [0, 128, 255]
    assert "masks/0.png" in upload.warnings["mask_values_ignored"]


def test_a_listed_background_is_the_first_class(upload):
    listing = {"labelmap.txt": "apple:128,0,0::\nbackground:0,0,0::\npear:0,128,0::\n"}
    dataset = upload(with_masks(regions(BLACK, RED, GREEN)) | listing)

    assert dataset.columns["mask"].facts["classes"] == ["background", "apple", "pear"]
    np.testing.assert_array_equal(masks_in(dataset), [regions(0, 1, 2)])


def test_an_image_with_masks_in_two_folders_is_refused(upload):
    image = "images/{}_training.png"
    vessels = with_masks(regions(0, 255), image=image, mask="1st_manual/{}_manual1.png")
    in_view = with_masks(regions(255, 0), image=image, mask="mask/{}_training_mask.png")
    with pytest.raises(InvalidDataset, match=r"'mask/0_training_mask\.png' and '1st_manual/0_manual1\.png'"):
        upload(vessels | in_view)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"masks/1.png": saved(Image.new("L", (20, 20)))}, "'masks/1.png' has a size of 20x20, but its image"),
        ({"masks/1.png": b"<html>"}, "'masks/1.png' is broken"),
        ({"masks/1.bmp": saved(Image.new("L", (40, 20)), "BMP")}, "could belong to the image 'images/1.png'"),
        ({"masks/0.png": PHOTOS["a"], "masks/1.png": PHOTOS["b"]}, "look like photos"),
        ({"masks/1.png": saved(Image.fromarray(regions(0, 0.5, dtype=np.float32)), "TIFF")}, "whole numbers"),
    ],
)
def test_what_is_no_mask_of_its_image_is_refused(upload, changes, words):
    with pytest.raises(InvalidDataset, match=words):
        upload(with_masks(regions(0, 1), regions(1, 0)) | changes)


def test_masks_that_are_named_like_no_image_are_refused(upload):
    with pytest.raises(InvalidDataset, match="named like no image"):
        upload(with_masks(regions(0, 1), regions(1, 0), mask="masks/x{}.png"))


@pytest.mark.parametrize(
    ("first", "second", "stored", "classes"),
    [
        ((0, 3), (0, 1, 2, 255), [(0, 3), (0, 1, 2, 255)], [0, 1, 2, 3]),
        ((0, 255), (0, 128, 255), [(0, 2), (0, 1, 2)], [0, 128, 255]),
        ((0, 255), (1, 0), [(0, 1), (1, 0)], [0, 1]),
        ((255, 0), (BLACK, RED), [(1, 0), (0, 2)], ["#000000", "#ffffff", "#800000"]),
        ((BLACK, RED), (GREEN, BLACK), [(0, 1), (2, 0)], ["#000000", "#800000", "#008000"]),
    ],
)
def test_archives_that_lack_each_others_classes_are_joined(upload, first, second, stored, classes):
    dataset = upload(first=with_masks(regions(*first)), second=with_masks(regions(*second)))

    np.testing.assert_array_equal(masks_in(dataset), [regions(*each) for each in stored])
    assert dataset.columns["mask"].facts["classes"] == classes


@pytest.mark.parametrize("role", ["validation", "preserve"])
@pytest.mark.parametrize(
    "values", [(0, 1, 2), (0, 128, 255), (BLACK, GREEN, RED), (BLACK, (255, 0, 0), (255, 255, 255))]
)
def test_another_dataset_that_lacks_a_class_gets_the_same_classes(bench, role, values):
    images, truth = segmenters.scenes()
    lacking = np.where(truth[6:] == 1, 0, truth[6:])
    painted = np.array(values, np.uint8)
    other = bench.dataset_id(segmenters.zipped(images[6:], painted[lacking]))
    data = segmenters.zipped(images[:6], painted[truth[:6]])
    spec = bench.check(
        segmenters.segmenter(3), data, preprocess=segmenters.PIXELS, **{role: {"dataset_id": other}}
    ).spec

    plan = make_plan(spec, bench.files, bench.scratch())
    examples = plan.validation if role == "validation" else plan.preserved
    (term,) = examples.terms
    targets = term.target.take(examples.dataset, examples.rows)
    np.testing.assert_array_equal(targets.reshape(-1, 16, 16), lacking[examples.rows % 6])


def planned_targets(bench, values, other_values, names=None):
    """The labels that a job gives a validation mask of `other_values`, when it trains on masks of `values`."""
    images, _ = segmenters.scenes(2)

    def striped(some):
        return [np.tile(np.array(some, np.uint8)[np.arange(16) * len(some) // 16], (16, 1))] * 2

    other = bench.dataset_id(segmenters.zipped(images[::-1] // 2, striped(other_values), names))
    data, model = segmenters.zipped(images, striped(values), names), segmenters.segmenter(3)
    spec = bench.check(model, data, preprocess=segmenters.PIXELS, validation={"dataset_id": other}).spec
    examples = make_plan(spec, bench.files, bench.scratch()).validation
    labels = examples.terms[0].target.take(examples.dataset, examples.rows).reshape(-1)
    return labels[0], labels[15]


@pytest.mark.parametrize(
    ("values", "other_values", "names", "labels"),
    [
        ((0, 128, 255), (0, 255), ["background", "cat", "dog"], (0, 2)),
        ((0, 128, 255), (0, 128), ["background", "cat", "dog"], (0, 1)),
        ((0, 1, 2, 255), (0, 255), None, (0, -100)),
        ((1, 2, 3), (1, 3), None, (0, 2)),
        ((1, 2, 3), (1, 1), None, (0, 0)),
    ],
)
def test_a_value_in_a_validation_mask_means_what_it_does_in_training(bench, values, other_values, names, labels):
    assert planned_targets(bench, values, other_values, names) == labels


def test_thin_lines_of_several_colours_are_no_smoothed_edges(upload):
    lanes = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    lanes[:, [5, 15, 25, 35]] = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)

    assert masks_in(upload(with_masks(lanes)))[0][0, [0, 5, 15, 25, 35]].tolist() == [0, 3, 2, 1, 4]
