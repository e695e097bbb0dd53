"""Images, boxes and masks move together, held against Pillow, torchvision and each other."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

from onnxfit.data import boxes
from onnxfit.data.images.files import open_upright, upright_size
from onnxfit.errors import InvalidSpec
from onnxfit.targets.labels import IGNORED
from tests.data.images.pictures import annotated, noise, prepared, saved, taking

NHWC = taking(["N", 48, 64, 3])
SIZES = [(60, 90), (100, 50), (48, 64), (31, 33)]
MOVES = {"flip": "both", "random_scale": [0.5, 2], "random_shift": 0.2}


def scenes(sizes=SIZES):
    """Each has a white rectangle on black, which its box and its mask mark."""
    images, masks, objects = [], [], []
    for height, width in sizes:
        left, top, right, bottom = width // 5, height // 4, width * 3 // 5, height * 4 // 5
        mask = np.zeros((height, width), np.uint8)
        mask[top:bottom, left:right] = 1
        images.append(Image.fromarray(mask * 255))
        masks.append(Image.fromarray(mask))
        objects.append([((left / width, top / height, right / width, bottom / height), 1, 0)])
    return {"image": images, "mask": masks, "boxes": objects}


def columns_of(folder, data, model=NHWC, **settings):
    entry = {"image": {"kind": "image", "scale": 1, **settings}}
    return prepared(folder, model, annotated(folder, **data), target="mask", preprocess=entry).dataset


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"fit": "letterbox"},
        {"resize": 70, "random_crop": True, "flip": "both"},
        MOVES,
        MOVES | {"fit": "letterbox", "pad_position": "bottom_right", "interpolation": "opencv_linear"},
        MOVES | {"fit": "letterbox", "resize": [60, 80], "crop": [48, 64], "random_crop": True},
    ],
)
def test_boxes_and_masks_stay_on_what_they_mark(tmp_path, settings):
    dataset, boxes_seen = columns_of(tmp_path, scenes(), pad_colour=[0, 0, 7], **settings), 0
    for epoch in range(20):
        varied = dataset.varied(0, epoch).columns
        for image, mask, (box,) in zip(varied["image"][:], varied["mask"][:], varied["boxes"][:], strict=True):
            np.testing.assert_array_equal(mask == IGNORED, (image == [0, 0, 7]).all(axis=2))
            assert (mask[image[..., 0] > 250] == 1).all()
            assert (mask[image[..., 0] < 5] != 1).all()
            if box[boxes.LABEL] == 1:
                rows, columns = np.nonzero(mask == 1)
                marked = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
                np.testing.assert_allclose(box[boxes.CORNERS] * [64, 48, 64, 48], marked, atol=0.51)
                boxes_seen += 1
    assert boxes_seen > 70


def test_a_mask_is_resized_as_pillows_nearest_does_and_255_is_ignored(tmp_path):
    masks = [noise(row, *size, channels=1) for row, size in enumerate(SIZES)]
    column = columns_of(tmp_path, scenes() | {"mask": masks}).columns["mask"]

    expected = np.stack([mask.resize((64, 48), Image.Resampling.NEAREST) for mask in masks]).astype(np.int16)
    np.testing.assert_array_equal(column[:], np.where(expected == 255, IGNORED, expected), strict=True)


def test_a_crop_clips_boxes_and_drops_those_with_little_left_but_no_crowd_and_no_small_one(tmp_path):
    mostly_out, half_out, tiny = (0, 0, 0.27, 1), (0.15, 0, 0.35, 1), (0.5, 0.5, 0.501, 0.501)
    objects = [(mostly_out, 0, 0), (half_out, 1, 0), (mostly_out, 0, 1), (tiny, 1, 0), ((0, 0, 0.1, 1), 0, 1)]
    column = columns_of(
        tmp_path, scenes([(48, 128)] * 2) | {"boxes": [objects, []]}, resize=[48, 128], crop=[48, 64]
    ).columns["boxes"]

    none = [0, 0, 0, 0, boxes.NO_OBJECT, 0]
    expected = [[0, 0, 0.2, 1, 1, 0], [0, 0, 0.04, 1, 0, 1], [0.5, 0.5, 0.502, 0.501, 1, 0], none, none]
    np.testing.assert_allclose(column[:], [expected, [none] * 5], atol=1e-6)


@pytest.mark.parametrize(("position", "corner"), [("around", (0, 10)), ("bottom_right", (0, 0))])
def test_a_letterbox_keeps_the_proportions_and_pads_with_grey(tmp_path, position, corner):
    image = noise(0, 54, 128)
    data = scenes([(54, 128)]) | {"image": [image]}
    column = columns_of(tmp_path, data, fit="letterbox", pad_position=position).columns["image"]

    expected = Image.new("RGB", (64, 48), (114, 114, 114))
    expected.paste(image.resize((64, 27), Image.Resampling.BILINEAR), corner)
    np.testing.assert_array_equal(column[0], expected)


@pytest.mark.parametrize("size", [(200, 301), (20, 21), (1, 1)])
def test_opencvs_filter_is_bilinear_with_no_antialiasing(tmp_path, size):
    image = noise(0, *size)
    column = columns_of(tmp_path, scenes([size]) | {"image": [image]}, interpolation="opencv_linear").columns["image"]

    planes = functional.pil_to_tensor(image)[None].float()
    expected = torch.nn.functional.interpolate(planes, (48, 64), mode="bilinear")[0].permute(1, 2, 0)
    np.testing.assert_allclose(column[0], expected, atol=0.51)


@pytest.mark.parametrize("change", ["brightness", "contrast", "saturation"])
def test_a_colour_change_is_torchvisions_by_a_factor_within_its_range(tmp_path, change):
    image = noise(0, 48, 64)
    dataset = columns_of(tmp_path, scenes([(48, 64)]) | {"image": [image]}, **{change: 0.4})
    planes, factors = functional.pil_to_tensor(image) / 255, np.linspace(0.6, 1.4, 161)
    candidates = np.stack([getattr(functional, f"adjust_{change}")(planes, each) * 255 for each in factors])

    drawn = []
    for epoch in range(8):
        changed = dataset.varied(0, epoch).columns["image"][0].transpose(2, 0, 1)
        errors = abs(candidates - changed).max(axis=(1, 2, 3))
        assert errors.min() < 1
        drawn.append(factors[errors.argmin()])
    assert min(drawn) < 0.9 < 1.1 < max(drawn)
    assert not dataset.columns["mask"].varies


def test_hues_turn_within_their_range_and_greys_stay(tmp_path):
    image = Image.new("RGB", (64, 48), (90, 90, 90))
    image.putpixel((0, 0), (80, 160, 160))  # half way round the wheel
    column = columns_of(tmp_path, scenes([(48, 64)]) | {"image": [image]}, hue=0.1).columns["image"]

    turned = np.stack([column.varied(0, epoch)[0][0, :2] for epoch in range(30)]).round().astype(np.uint8)
    hues = np.asarray(Image.fromarray(turned).convert("HSV"))[:, 0, 0] / 255
    assert 0.39 < hues.min() < 0.43
    assert 0.57 < hues.max() < 0.61
    assert (turned[:, 1] == 90).all()


def test_kept_pixels_stay_within_their_bound_and_change_no_value(tmp_path, monkeypatch):
    def epochs(most_bytes):
        monkeypatch.setattr("onnxfit.data.images.decoded.MOST_BYTES_KEPT", most_bytes)
        dataset = columns_of(tmp_path, scenes(), **MOVES, brightness=0.2)
        values = [column[:] for epoch in range(4) for column in dataset.varied(0, epoch).columns.values()]
        return values, sum(map(bool, dataset.columns["image"].kept._kept.values()))

    (uncached, none), (partly, some), (cached, every) = epochs(0), epochs(28_000), epochs(2**20)
    assert (none, some, every) == (0, 2, 8)
    np.testing.assert_equal(partly, uncached)
    np.testing.assert_equal(cached, uncached)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", [None, 3, 6])
def test_the_size_that_boxes_go_by_is_that_of_the_upright_image(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(noise(0, 5, 9), kind, **({"exif": exif} if orientation else {}))

    assert upright_size(content) == open_upright(content).size[::-1] == ((9, 5) if orientation == 6 else (5, 9))


def test_boxes_and_masks_feed_an_input_only_on_request(tmp_path):
    model = taking(["N", 48, 64, 3], others={"mask": ["N", 48, 64]})
    spec = {"target": "boxes", "preprocess": {"image": {"kind": "image", "scale": 1}}}
    for inputs, expected in [({}, None), ({"mask": "mask"}, "mask")]:
        data = prepared(tmp_path, model, annotated(tmp_path, **scenes()), inputs={"pixels": "image"} | inputs, **spec)
        assert data.roles.sources(data.dataset).get("mask") == expected


def test_masks_need_their_images_to_feed_the_model(tmp_path):
    with pytest.raises(InvalidSpec, match="no image feeds the model"):
        prepared(tmp_path, NHWC, annotated(tmp_path, **scenes()), target="mask", ignore=["image"])
