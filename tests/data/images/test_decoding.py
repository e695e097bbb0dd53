"""What a model gets for an image, held against Pillow and torchvision."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from PIL import Image
from torchvision import transforms
from torchvision.models import ResNet18_Weights

from onnxfit.data.columns import ColumnDataset
from onnxfit.data.lazy import FileColumn
from onnxfit.errors import InvalidSpec
from onnxfit.graph.files import open_model
from onnxfit.planning.inputs.kinds.base import Preparation, Prepared
from onnxfit.planning.inputs.kinds.image import ImageKind
from onnxfit.planning.inputs.roles import ColumnRoles
from onnxfit.spec import JobSpec
from tests.data.images.pictures import noise, saved, taking

RGB, NCHW = noise(), ["N", 3, 12, 12]


@pytest.fixture
def decoded(tmp_path):
    def column(images, shape, kind=TensorProto.FLOAT, stored_shape=(None, None, None), metadata=None, **settings):
        """Also checks that the filled-in spec, posted again, does the same."""
        files = [each if isinstance(each, bytes) else saved(each) for each in images]
        offsets, content = np.cumsum([0, *map(len, files)]), np.frombuffer(b"".join(files), np.uint8)
        dataset = ColumnDataset({"image": FileColumn("image", offsets, content, {"shape": list(stored_shape)})})
        helper.set_model_props(proto := taking(shape, kind), metadata or {})
        (tmp_path / "model").write_bytes(proto.SerializeToString())
        model = open_model(tmp_path / "model")
        spec = JobSpec(model_id="m", dataset_id="d", preprocess={"image": {"kind": "image", **settings}})

        def prepared(spec):
            data = Prepared(spec, dataset, ColumnRoles.of(spec, model, dataset), {})
            return ImageKind().prepare(data, Preparation(spec, "d", model, {}, tmp_path))

        first = prepared(spec)
        filled_in = spec.model_copy(update={"preprocess": first.preprocess})
        again = prepared(JobSpec.model_validate_json(filled_in.model_dump_json()))
        assert again.preprocess == first.preprocess
        assert again.dataset.columns["image"].transform == first.dataset.columns["image"].transform
        return first.dataset.columns["image"]

    return column


@pytest.mark.parametrize("shape", [["N", 3, 224, 224], ["N", 3, "H", "W"]])
def test_the_imagenet_preset_is_torchvisions_evaluation_transform(decoded, shape):
    images = [noise(0, *size) for size in [(300, 451), (333, 250), (28, 28), (256, 259), (256, 257)]]
    expected = np.stack([ResNet18_Weights.IMAGENET1K_V1.transforms()(each) for each in images])
    np.testing.assert_allclose(decoded(images, shape, preset="imagenet")[:], expected, atol=1e-6)


def test_each_step_can_be_set(decoded):
    image, mean, std = noise(0, 40, 31), [104, 117, 123], [1, 2, 3]
    resize = transforms.Resize([20, 25], transforms.InterpolationMode.BICUBIC)
    expected = (np.asarray(transforms.CenterCrop([9, 14])(resize(image)))[..., ::-1] * 2.0 - mean) / std
    settings = {"resize": [20, 25], "crop": [9, 14], "interpolation": "bicubic", "channels": "bgr"}
    column = decoded([image], ["N", "H", "W", 3], scale=2, mean=mean, std=std, **settings)
    np.testing.assert_allclose(column[0], expected, atol=1e-4)


def test_the_presets_means_follow_the_order_of_the_channels(decoded):
    rgb, bgr = (decoded([RGB], NCHW, preset="imagenet", channels=order)[0] for order in ("rgb", "bgr"))
    np.testing.assert_array_equal(rgb[::-1], bgr)


def test_a_model_whose_metadata_says_bgr_gets_blue_first(decoded):
    image = noise(0, 12, 12)
    column = decoded([image], ["N", 12, 12, 3], metadata={"Image.BitmapPixelFormat": "Bgr8"}, scale=1)

    np.testing.assert_array_equal(column[0], np.asarray(image)[..., ::-1])


def kinds_of_file():
    turn = Image.Exif()
    turn[0x0112] = 6
    grey, rgba, palette = noise(channels=1), noise(channels=4), RGB.quantize(16)
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    on_white = Image.new("RGB", rgba.size, "white")
    on_white.paste(rgba, mask=rgba)
    see_through = np.where((np.asarray(palette) == 0)[..., None], np.uint8(255), np.asarray(palette.convert("RGB")))
    return {
        "grey": (saved(grey), grey),
        "one bit": (saved(grey.convert("1")), grey.convert("1")),
        "16-bit PNG": (saved(deep), grey),
        "16-bit PGM": (saved(deep, "PPM"), grey),
        "RGBA": (saved(rgba), on_white),
        "palette": (saved(palette, "GIF"), palette),
        "transparent palette": (saved(palette, transparency=0), Image.fromarray(see_through)),
        "CMYK": (saved(RGB.convert("CMYK"), "TIFF"), RGB),
        "turned": (saved(RGB.rotate(90), exif=turn), RGB),
        "turned TIFF": (saved(RGB.rotate(90), "TIFF", exif=turn), RGB),
    }


@pytest.mark.parametrize(("content", "looks"), kinds_of_file().values(), ids=kinds_of_file())
def test_every_kind_of_file_gives_what_a_viewer_shows(decoded, content, looks):
    for mode, channels in {"RGB": 3, "L": 1}.items():
        pixels = decoded([content], ["N", 12, 12, channels], TensorProto.UINT8)[0]
        assert pixels.dtype == np.uint8
        np.testing.assert_array_equal(pixels, np.atleast_3d(looks.convert(mode)))


@pytest.mark.parametrize(
    ("shape", "settings", "row"),
    [
        (["N", 3, 8, 6], {}, (3, 8, 6)),
        (["N", 8, 6, 4], {}, (8, 6, 4)),
        (["N", 8, 6], {}, (1, 8, 6)),
        ([3, 8, 6], {}, (3, 8, 6)),
        (["N", 144], {}, (1, 12, 12)),
        (["N", 3, "H", "W"], {}, (3, 12, 12)),
        (["N", 3, "H", "W"], {"resize": 5}, (3, 5, 5)),
        (["N", "A", "B", "C"], {"layout": "nhwc", "resize": [5, 7]}, (5, 7, 3)),
    ],
)
def test_size_channels_and_layout_come_from_the_model_then_the_spec_then_the_images(decoded, shape, settings, row):
    assert decoded([RGB], shape, stored_shape=(12, 12, 3), scale=1, **settings)[0].shape == row


def test_a_thin_strip_is_cropped_without_growing_huge(decoded):
    strip = Image.new("RGB", (200_000, 1), (1, 2, 3))
    assert (decoded([strip], ["N", 64, 64, 3], scale=1, resize=64)[0] == [1, 2, 3]).all()


@pytest.mark.parametrize(
    ("shape", "settings", "words"),
    [
        (NCHW, {}, '"preset": "imagenet"'),
        (NCHW, {"mean": 0.5}, "how its input 'pixels' is scaled"),
        (NCHW, {"scale": 1, "crop": 8}, "size that `crop` gives"),
        (NCHW, {"scale": 1, "resize": [16, 16]}, "size that `resize` gives"),
        (NCHW, {"scale": 1, "resize": 8}, "too small"),
        (NCHW, {"scale": 1, "channels": "grey"}, "`channels` grey"),
        (NCHW, {"scale": 1, "layout": "nhwc"}, "which is nchw"),
        (NCHW, {"scale": 1, "mean": [1, 2]}, "`mean` has 2"),
        (NCHW, {"scale": 1, "random_crop": True}, "larger than the crop"),
        (NCHW, {"scale": 1, "random_crop": True, "resize": 12, "stored_shape": (9, 9, 3)}, "larger than the crop"),
        (NCHW, {"preset": "imagenet", "kind": TensorProto.UINT8}, "raw uint8"),
        (NCHW, {"scale": 1, "kind": TensorProto.INT64}, "takes int64"),
        (["N", 1, 12, 12], {"preset": "imagenet"}, "three channels"),
        (["N", 3, "H", "W"], {"scale": 1}, "images differ"),
        (["N", 3, 12, 3], {"scale": 1}, "set `layout`"),
        (["N", 432], {"scale": 1, "resize": 12}, "set `layout`"),
        (["N", 7, 12, 12], {"scale": 1}, "fits no images"),
    ],
)
def test_a_setting_that_is_needed_or_contradicts_the_model_is_refused(decoded, shape, settings, words):
    with pytest.raises(InvalidSpec, match=words):
        decoded([RGB], shape, **settings)


def test_training_sees_every_flip_and_crop_and_evaluation_only_the_centre(decoded):
    settings = {"resize": 12, "flip": "both", "random_crop": True}
    column, pixels = decoded([RGB] * 300, ["N", 10, 10, 3], TensorProto.UINT8, **settings), np.asarray(RGB)
    crops = [pixels[top : top + 10, left : left + 10] for top in range(3) for left in range(3)]
    possible = {crop[::down, ::across].tobytes() for crop in crops for down in (1, -1) for across in (1, -1)}

    assert {each.tobytes() for each in column.varied(0, 1)[:]} == possible
    assert (column[:5] == pixels[1:11, 1:11]).all()


def test_a_rows_variation_follows_from_seed_epoch_and_index_whatever_was_expected(decoded, monkeypatch):
    column = decoded([noise(row) for row in range(20)], NCHW, scale=1, resize=16, flip="horizontal", random_crop=True)
    plain, ahead, rows = column.varied(3, 1)[:], column.varied(3, 1), np.array([7, 2, 7, 19, 0])
    monkeypatch.setattr("onnxfit.data.media.prefetching.MOST_BYTES_AHEAD", 3 * column.row_bytes)
    for expected in (rows, np.arange(20), rows[:0]):
        ahead.expect(expected)
        assert len(ahead._ahead) <= 3
        np.testing.assert_array_equal(ahead.take(rows), plain[rows])
    assert not any(np.array_equal(column.varied(*other)[:], plain) for other in [(3, 2), (4, 1)])
