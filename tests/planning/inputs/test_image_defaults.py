"""What a model's makers say about its images and classes, held against transformers' own image processors."""

import json
from contextlib import suppress
from random import Random

import numpy as np
import pytest
import transformers
from onnx import TensorProto, helper
from PIL import Image
from torchvision import transforms

from onnxfit.errors import InvalidInput, InvalidSpec, TooLarge
from onnxfit.graph import configs
from onnxfit.graph.files import StoredModel
from onnxfit.graph.outputs.class_lists import classes_of
from onnxfit.planning.inputs.kinds.image_defaults import pixel_scaling
from tests.data.images.pictures import annotated, classifier, noise, prepared, taking, tinted, zipped
from tests.models import model_of, node, random

FREE = ["batch_size", "num_channels", "height", "width"]
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
DETR = {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 40, "longest_edge": 66}, **IMAGENET}
TIMM = {"input_size": [3, 24, 24], "interpolation": "bicubic", "crop_pct": 0.9, "mean": [0.4] * 3, "std": [0.2] * 3}
YOLO = {"stride": "32", "task": "detect", "imgsz": "[32, 64]", "names": "{0: 'a', 1: 'b'}"}


def files_of(folder, **contents):
    for name, content in contents.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return {name: folder / name for name in contents}


def with_metadata(model, entries):
    helper.set_model_props(model, entries)
    return model


def opened(folder, model, **contents):
    (folder / "model").write_bytes(model.SerializeToString())
    return StoredModel(folder / "model", configs=configs.read_configs(files_of(folder, **contents))).open()


def pixels_for(folder, images, model=None, **contents):
    return prepared(folder, model or taking(FREE), annotated(folder, images), files_of(folder, **contents))


def processor(name, **settings):
    return getattr(transformers, f"{name}ImageProcessorPil")(**settings)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViT", {}),
        ("ViT", {"do_rescale": False, "do_normalize": False, "size": {"height": 20, "width": 30}, "resample": 0}),
        ("DeiT", {}),
        ("Beit", {}),
        ("CLIP", {}),
        ("Bit", {"size": {"shortest_edge": 259}}),
        ("ConvNext", {}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("Levit", {}),
        ("PoolFormer", {}),
        ("MobileNetV2", {}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("Segformer", {}),
        ("RTDetr", {}),
        ("Detr", {"size": DETR["size"]}),
        ("Detr", {"size": {"max_height": 60, "max_width": 60}, "pad_size": {"height": 60, "width": 60}}),
        ("Yolos", {"size": {"shortest_edge": 100, "longest_edge": 170}}),
        ("Mask2Former", {"size": {"shortest_edge": 100, "longest_edge": 170}}),
    ],
)
def test_a_preprocessor_config_gives_the_pixels_that_its_processor_does(tmp_path, name, settings):
    oracle = processor(name, **settings)
    for size in [(90, 120), (150, 65), (80, 80)]:
        image = noise(0, *size)
        data = pixels_for(tmp_path, [image], preprocessor_config=oracle.to_json_string().encode())
        expected = oracle(image, return_tensors="np")["pixel_values"]
        np.testing.assert_allclose(data.dataset.columns["image"][:], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "old"),
    [
        ("ViT", {"size": 24, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}),
        ("ConvNext", {"size": 28, "crop_pct": 0.875, "resample": 3, **IMAGENET}),
        ("CLIP", {"size": 24, "crop_size": 24, "do_center_crop": True, "resample": 3, **IMAGENET}),
        ("Detr", {"size": 40, "max_size": 50, **IMAGENET}),
    ],
)
def test_an_old_config_with_one_number_for_a_size_means_what_it_meant(tmp_path, name, old):
    image = noise(0, 45, 70)
    data = pixels_for(
        tmp_path, [image], preprocessor_config=old | {"feature_extractor_type": f"{name}FeatureExtractor"}
    )

    expected = processor(name, **old)(image, return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(data.dataset.columns["image"][:], expected, atol=1e-5)


def test_a_pixel_mask_is_fed_unasked_and_marks_the_padding_as_detrs_processor_does(tmp_path):
    images = [noise(0, 30, 45), noise(1, 60, 90), noise(2, 30, 30)]
    expected = processor("Detr", size=DETR["size"])(images, return_tensors="np")
    for declared, step in [(["batch_size", "height", "width"], 1), (["batch_size", 10, 15], 4)]:
        data = pixels_for(tmp_path, images, taking(FREE, others={"pixel_mask": declared}), preprocessor_config=DETR)

        assert data.roles.sources(data.dataset) == {"pixels": "image", "pixel_mask": "pixel_mask"}
        np.testing.assert_allclose(data.dataset.columns["image"][:], expected["pixel_values"], atol=1e-5)
        np.testing.assert_array_equal(data.dataset.columns["pixel_mask"][:], expected["pixel_mask"][:, ::step, ::step])


@pytest.mark.parametrize(("shape", "resize", "crop"), [(FREE, 26, 24), (["N", 3, 48, 48], 52, 48)])
def test_timms_config_gives_its_transform_at_the_models_own_size(tmp_path, shape, resize, crop):
    image = noise(0, 45, 70)
    data = pixels_for(tmp_path, [image], taking(shape), config={"pretrained_cfg": TIMM})

    steps = [transforms.Resize(resize, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(crop)]
    expected = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.4, 0.2)])(image)
    np.testing.assert_allclose(data.dataset.columns["image"][0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        (YOLO, {"resize": [32, 64], "fit": "letterbox", "pad_position": "around", "pad_colour": [114] * 3}),
        (YOLO | {"head": "RTDETRDecoder"}, {"resize": [32, 64], "fit": "stretch", "interpolation": "opencv_linear"}),
        (YOLO | {"task": "classify", "imgsz": "[32, 32]"}, {"resize": 32, "crop": [32, 32], "fit": None}),
        ({"stride": "32", "names": YOLO["names"]}, {"resize": [640, 640], "fit": "letterbox"}),
    ],
)
def test_ultralytics_metadata_wins_over_a_file_beside_the_model(tmp_path, metadata, expected):
    model = with_metadata(taking(["batch", 3, "height", "width"]), metadata)
    settings = pixels_for(tmp_path, [noise()], model, preprocessor_config=DETR).preprocess["image"].model_dump()

    assert settings == settings | expected | {"scale": 1 / 255, "mean": [0] * 3, "std": [1] * 3, "channels": "rgb"}


def test_the_spec_wins_over_the_record_which_wins_over_the_makers_and_no_augmentation_is_inherited(tmp_path):
    def settings(model, **given):
        data = annotated(tmp_path, [noise(0, 20, 30)])
        return prepared(tmp_path, model, data, preprocess={"*": {"kind": "image", **given}}).preprocess["image"]

    model = with_metadata(taking(FREE), YOLO)
    first = settings(model, scale=2, resize=16, pad_colour=0, random_scale=[1, 2], hue=0.1)
    assert (first.scale, first.crop, first.fit) == (2, [16, 16], "letterbox")

    with_metadata(model, YOLO | {"onnxfit.preprocess": json.dumps({"image": first.model_dump()})})
    assert settings(model) == first.model_copy(update={"random_scale": None, "hue": None})
    assert (settings(model, fit="stretch").fit, settings(model, scale=3).scale) == ("stretch", 3)


def u_net(levels):
    nodes, skips = [], ["pixels"]
    for level in range(levels):
        nodes.append(node("MaxPool", [skips[-1]], [f"down{level}"], kernel_shape=[2, 2], strides=[2, 2]))
        skips.append(f"down{level}")
    last = skips.pop()
    for level, skip in enumerate(reversed(skips)):
        nodes.append(node("Resize", [last, "", "twice"], [f"up{level}"]))
        nodes.append(node("Add", [f"up{level}", skip], [last := f"joined{level}"]))
    shape = ["N", 3, "H", "W"]
    return model_of(nodes, {"pixels": shape}, {last: shape}, {"twice": np.float32([1, 1, 2, 2])})


@pytest.mark.parametrize(
    ("levels", "sizes", "given", "crop"),
    [
        (5, [(375, 500)], {}, [384, 512]),
        (2, [(28, 28)], {"preset": "imagenet"}, [28, 28]),
        (4, [(100, 130), (95, 125), (300, 200)], {}, [96, 128]),
        (5, [(375, 500)], {"resize": 96}, [96, 128]),
        (5, [(1500, 3000)], {}, [512, 1024]),
    ],
)
def test_images_with_masks_get_a_size_that_the_model_can_halve_and_lose_no_margin(tmp_path, levels, sizes, given, crop):
    masks = [Image.new("L", size[::-1]) for size in sizes]
    entry = {"image": {"kind": "image", "scale": 1, **given}}
    settings = prepared(tmp_path, u_net(levels), annotated(tmp_path, masks, masks), preprocess=entry).preprocess[
        "image"
    ]

    assert settings.resize == settings.crop == crop


@pytest.mark.parametrize(
    ("model", "contents", "source"),
    [
        (taking(FREE), {}, None),
        (taking(FREE), {"preprocessor_config": {"feature_size": 80, "do_normalize": True}}, None),
        (taking(FREE), {"preprocessor_config": {"size": 224, "do_normalize": True}}, None),
        (taking(FREE), {"preprocessor_config": DETR}, "preprocessor_config"),
        (taking(FREE), {"config": {"pretrained_cfg": TIMM}}, "config"),
        (taking(FREE, TensorProto.UINT8), {"preprocessor_config": DETR}, "uint8"),
        (with_metadata(taking(FREE), YOLO), {}, "metadata"),
        (with_metadata(classifier(), {"stride": "32", "names": YOLO["names"]}), {}, None),
    ],
)
def test_a_model_is_said_to_know_its_pixel_scaling_exactly_if_a_job_needs_none(tmp_path, model, contents, source):
    assert pixel_scaling(opened(tmp_path, model, **contents)) == source
    if source:
        assert pixels_for(tmp_path, [noise()], model, **contents).preprocess["image"].scale
    else:
        with pytest.raises(InvalidSpec, match="is scaled"):
            pixels_for(tmp_path, [noise()], model, **contents)


@pytest.mark.parametrize(
    ("config", "output", "width", "classes"),
    [
        ({"id2label": {"1": "b", "0": "N/A", "2": "N/A"}}, "scores", 4, ["N/A", "b", "N/A"]),
        ({"id2label": {"0": "a", "1": "b"}}, "logits", "labels", ["a", "b"]),
        ({"label_names": ["a", "b"]}, "y", 2, ["a", "b"]),
        ({"id2label": {"0": "a", "1": "b"}}, "last_hidden_state", 64, None),
        ({"id2label": {"0": "LABEL_0", "1": "LABEL_1"}}, "logits", 2, None),
        ({"id2label": {"1": "a", "5": "b"}}, "logits", 2, None),
    ],
)
def test_a_config_names_the_classes_of_an_output_that_can_hold_them(tmp_path, config, output, width, classes):
    model = model_of([node("Identity", ["x"], [output])], {"x": ["N", width]}, {output: ["N", width]})
    assert classes_of(opened(tmp_path, model, config=config), output) == classes


def test_a_job_takes_a_configs_names_even_if_one_repeats_and_a_new_head_keeps_those_that_it_knew(bench, tmp_path):
    names, scaling = ["red", "crane", "crane", "blue"], {"size": 8, **IMAGENET}
    bench.files |= files_of(tmp_path, config={"id2label": dict(enumerate(names))}, preprocessor_config=scaling)
    quick = {"optimizer": {"learning_rate": 0.01}, "epochs": 1}

    job = bench.train(classifier(outputs=4), zipped(tinted()), **quick)
    assert (job.spec.classes, job.spec.preprocess["image"].mean) == (names, IMAGENET["image_mean"])

    frozen = {"optimizer": {"learning_rate": 1e-12}, "epochs": 1}
    job = bench.train(classifier(outputs=4), zipped(tinted()), head={}, **frozen)
    weights = next(each for each in job.model.graph.initializer if each.name == "head.weight")
    kept = random(0, 192, 4, scale=0.01)[:, [names.index(name) for name in job.spec.classes]]
    np.testing.assert_allclose(np.frombuffer(weights.raw_data, np.float32).reshape(192, 2), kept, atol=1e-6)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"{", "is not valid JSON"),
        (b"[" * 100_000, "is not valid JSON"),
        (b"[]", "is no JSON object"),
        (b'{"image_std": [1, 0, 1]}', "`image_std`"),
        (b'{"image_mean": NaN}', "`image_mean`"),
        (b'{"size": {"height": -1}}', "`size`"),
    ],
    ids=range(6),
)
def test_a_bad_config_is_refused_by_name(tmp_path, content, words):
    with pytest.raises(InvalidInput, match=f"preprocessor_config.json .*{words}"):
        configs.read_configs(files_of(tmp_path, preprocessor_config=content))


def test_a_config_may_have_a_byte_order_mark_but_not_any_size(tmp_path, monkeypatch):
    files = files_of(tmp_path, config='{"id2label": {"0": "é"}}'.encode("utf-8-sig"))
    assert configs.read_configs(files).model.classes() == ["é"]

    monkeypatch.setattr("onnxfit.graph.config_files.MOST_CONFIG_BYTES", 10)
    with pytest.raises(TooLarge, match=r"config\.json"):
        configs.read_configs(files)


def test_any_values_in_the_configs_give_pixels_or_a_clear_refusal(tmp_path):
    draw, given = Random(0), 0
    values = [None, True, False, 0, 1, 3, 17, -1, 2**31, 1e-6, 0.5, 1e6, "", "border", "Detr", [], [2], [5, 9], {}]
    values += [[3, 5, 7], [0.5] * 5, *({side: 9} for side in configs.Sides.model_fields), {"height": 7, "width": 2**31}]
    dataset = annotated(tmp_path, [noise(0, 9, 20), noise(1, 300, 1)])

    def changed(config, kind):
        """Change some fields. Most values of a wrong type are drawn again, so that the others reach the images."""
        for _ in range(30):
            candidate = config | {draw.choice(sorted(kind.model_fields)): draw.choice(values)}
            try:
                kind.model_validate(candidate)
            except ValueError:
                if draw.random() > 0.01:
                    continue
            config = candidate
        return config

    for _ in range(150):
        for contents in (
            {"preprocessor_config": changed(DETR, configs.ProcessorConfig)},
            {"config": {"pretrained_cfg": changed(TIMM, configs.TimmConfig)}},
        ):
            with suppress(InvalidInput):
                pixel_scaling(opened(tmp_path, taking(FREE), **contents))
                data = prepared(tmp_path, taking(FREE), dataset, files_of(tmp_path, **contents))
                assert np.isfinite(data.dataset.columns["image"][:]).all()
                given += 1
    assert given > 30
