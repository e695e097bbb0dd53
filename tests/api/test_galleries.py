"""The routes that show images. What a model finds is checked against onnxruntime on the same files."""

import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor
from torchvision import ops

from tests import models
from tests.api.blocks import HELD, SCALED, mask_of, scene_of, segmenter, with_boxes, with_masks
from tests.data.images.pictures import classifier, noise, saved, tinted, zipped
from tests.detectors import networks
from tests.detectors.networks import HEIGHT, WIDTH
from tests.detectors.scenes import COLOURS, THREE, run
from tests.service import expect, refusal

SHORT = {"max_steps": 4, "optimizer": {"learning_rate": 0.02}, "preprocess": SCALED}
IN_PIXELS = np.array([WIDTH, HEIGHT] * 2)


def pixels_of(text):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(text))))


def is_marked(annotation):
    return pixels_of(annotation["mask"])[..., 3] > 0


@pytest.fixture(scope="module")
def boxes_id(service):
    return service.upload_dataset(with_boxes(), "boxes.zip")["id"]


@pytest.fixture(scope="module")
def masks_id(service):
    return service.upload_dataset(with_masks(), "masks.zip")["id"]


def planned(service, model, dataset_id, settings, **query):
    spec = {"model_id": service.upload_model(model)["id"], "dataset_id": dataset_id}
    spec["preprocess"] = {"image": {"kind": "image", **settings}}
    return expect(service.http.post("/v1/plans/images", json=spec, params=query), 200).json()


def test_pages_show_each_image_once_with_its_boxes(service, boxes_id):
    first = service.get(f"/v1/datasets/{boxes_id}/images", limit=20)
    second = service.get(f"/v1/datasets/{boxes_id}/images", limit=20, cursor=first["next_cursor"])

    items = first["items"] + second["items"]
    assert sorted(item["row"] for item in items) == list(range(1, 30))
    assert (first["total"], second["next_cursor"]) == (29, None)
    assert [entry["name"] for entry in first["legend"]] == THREE
    assert all(entry in first["legend"] for entry in second["legend"])
    for item in items:
        image, objects = scene_of(item)
        boxes = [(box["label"], *np.rint(box["corners"] * IN_PIXELS)) for box in item["truth"]["boxes"]]
        assert boxes == objects
        assert item["part"] == ("validation" if "val/" in item["name"] else "train")
        np.testing.assert_array_equal(pixels_of(item["image"]), image)


def test_one_part_shows_its_masks_in_the_legends_colours(service, masks_id):
    page = service.get(f"/v1/datasets/{masks_id}/images", part="validation")

    clear, marked = page["legend"]
    assert (page["total"], clear["colour"]) == (5, None)
    for item in page["items"]:
        mask = mask_of(scene_of(item)[1]) == 1
        np.testing.assert_array_equal(is_marked(item["truth"]), mask)
        assert (pixels_of(item["truth"]["mask"])[mask, :3] == ImageColor.getrgb(marked["colour"])).all()
    assert refusal(service.http.get(f"/v1/datasets/{masks_id}/images?part=test"))["code"] == "unknown_part"


def test_any_image_is_shown_small_upright_and_with_its_label(service):
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {
        "a/large.jpg": saved(noise(0, 700, 1400), "JPEG", exif=turned),
        "a/deep.png": saved(Image.fromarray(np.full((4, 4), 257 * 90, np.uint16))),
        "b/clear.png": saved(Image.new("RGBA", (4, 4))),
        "b/strip.png": saved(noise(0, 1, 3000)),
    }
    path = f"/v1/datasets/{service.upload_dataset(zipped(files), 'odd.zip')['id']}/images"

    items = {item["name"]: item for item in service.get(path)["items"]}

    assert all(item["truth"]["label"] == name[0] for name, item in items.items())
    large = items["a/large.jpg"]
    assert (large["height"], large["width"], pixels_of(large["image"]).shape) == (1400, 700, (640, 320, 3))
    assert (pixels_of(items["a/deep.png"]["image"]) == 90).all()
    assert (pixels_of(items["b/clear.png"]["image"]) == 255).all()
    for cursor in (0, 100):
        sheet = expect(service.http.get(path, params={"format": "png", "cursor": cursor}), 200)
        assert (sheet.headers["content-type"], Image.open(io.BytesIO(sheet.content)).format) == ("image/png", "PNG")


@pytest.mark.parametrize("settings", [{}, {"channels": "bgr", "scale": 0.1, "mean": [1, 2, 3], "std": 7}])
def test_a_plan_shows_the_letterbox_whatever_the_scaling(service, masks_id, settings):
    page = planned(service, segmenter(96, 96), masks_id, settings | {"fit": "letterbox"})

    assert page["legend"][-1]["name"] == "(ignored)"
    for item in page["items"]:
        image, objects = scene_of(item)
        bars = [(16, 16), (0, 0)]
        np.testing.assert_array_equal(pixels_of(item["image"]), np.pad(image, [*bars, (0, 0)], constant_values=114))
        np.testing.assert_array_equal(is_marked(item["truth"]), np.pad(mask_of(objects), bars, constant_values=1))


def test_boxes_lie_on_their_augmented_images(service, boxes_id):
    model, settings = segmenter(), {"flip": "both", "random_scale": [0.8, 1.2]}

    plain, moved = (planned(service, model, boxes_id, settings, augmented=is_on)["items"] for is_on in (False, True))

    assert all((pixels_of(item["image"]) == scene_of(item)[0]).all() for item in plain)
    assert all(one["image"] != other["image"] for one, other in zip(plain, moved, strict=True))
    for item in moved:
        for box in item["truth"]["boxes"]:
            column, row = (box["corners"] * IN_PIXELS).reshape(2, 2).mean(axis=0).astype(int)
            assert tuple(pixels_of(item["image"])[row, column]) == COLOURS[box["label"]]


def test_a_detectors_job_shows_what_each_file_finds_in_the_held_out_images(service, boxes_id):
    model = networks.Points().exported(names=repr(dict(enumerate(THREE))))
    job, trained = service.train(model, boxes_id, **SHORT)

    page = service.get(f"/v1/jobs/{job['id']}/images", min_score=0)

    assert (page["total"], page["notes"]) == (len(HELD[0]), [])
    for item in page["items"]:
        image, objects = scene_of(item)
        assert [box["label"] for box in item["truth"]["boxes"]] == [name for name, *_ in objects]
        for view, file in {"before": model, "after": trained}.items():
            rows = run(file, image[None])[0][0][0]
            label, cell = np.unravel_index(rows[4:].argmax(), rows[4:].shape)
            corners = ops.box_convert(torch.tensor(rows[:4, cell]), "cxcywh", "xyxy").numpy() / IN_PIXELS
            best = item[view]["boxes"][0]
            assert (best["label"], best["score"]) == (THREE[label], pytest.approx(rows[4 + label, cell], abs=1e-4))
            np.testing.assert_allclose(best["corners"], corners.clip(0, 1), atol=1e-4)
    assert not any(item["before"]["boxes"] for item in service.get(f"/v1/jobs/{job['id']}/images")["items"])


def test_a_segmenters_job_shows_each_files_masks_until_one_is_deleted(service, masks_id):
    job, trained = service.train(segmenter(), masks_id, **SHORT | {"optimizer": {"learning_rate": 0.5}})
    path = f"/v1/jobs/{job['id']}/images"

    items = service.get(path)["items"]

    assert any(item["before"] != item["after"] for item in items)
    for item in items:
        image, objects = scene_of(item)
        np.testing.assert_array_equal(is_marked(item["truth"]), mask_of(objects))
        for view, file in {"before": segmenter(), "after": trained}.items():
            np.testing.assert_array_equal(is_marked(item[view]), run(file, image[None])[0][0][0, 0] > 0)
    expect(service.http.delete(f"/v1/models/{job['result']['model_id']}"), 204)
    problem = refusal(service.http.get(path), 409)
    assert problem["code"] == "input_deleted"
    assert job["result"]["model_id"] in problem["detail"]


def test_a_classifiers_job_shows_labels_and_says_what_they_are_worth(service):
    dataset_id = service.upload_dataset(zipped(tinted()), "tinted.zip")["id"]
    job, _ = service.train(classifier(outputs=5), dataset_id, **SHORT | {"head": {}, "max_steps": 10})

    page = service.get(f"/v1/jobs/{job['id']}/images", limit=24)

    assert [note["code"] for note in page["notes"]] == ["not_held_out", "new_head"]
    assert all(item["name"].startswith(item["truth"]["label"]) for item in page["items"])
    are_right = [item["after"]["label"] == item["truth"]["label"] for item in page["items"]]
    assert np.mean(are_right) == pytest.approx(job["result"]["after"]["accuracy"])


def test_arrays_have_no_images_to_show(service, model_id, dataset_id):
    job, _ = service.train(model_id, dataset_id, epochs=1, optimizer={"learning_rate": 0.01})
    spec = {"model_id": service.upload_model(models.mlp())["id"], "dataset_id": dataset_id}

    answers = [service.http.get(f"/v1/{path}/images") for path in (f"datasets/{dataset_id}", f"jobs/{job['id']}")]
    answers.append(service.http.post("/v1/plans/images", json=spec))

    assert [refusal(answer)["code"] for answer in answers] == ["no_images"] * 3
