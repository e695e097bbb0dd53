"""Images with their boxes and masks: on a dataset's page, on the way to a job, and on its page."""

# ruff: noqa: RUF001  # the page has real signs for minus and times

import io
import json
import zipfile

import numpy as np
from playwright.sync_api import expect

from tests.api.blocks import SCALED, scene_of, segmenter, with_boxes, with_masks
from tests.api.dashboard.browsing import button, card, drafted, drop, drop_folder, edit_json, opened_job, rows_of, visit
from tests.data.images.pictures import noise, saved, zipped
from tests.detectors import networks
from tests.detectors.networks import HEIGHT, WIDTH

HOSTILE = "<img src=x onerror=alert(1)>"

_BOXES_IN_PIXELS = """(picture, [width, height]) => {
    const frame = picture.getBoundingClientRect();
    const across = (x) => (x - frame.left) / frame.width * width, down = (y) => (y - frame.top) / frame.height * height;
    const places = [...picture.querySelectorAll(".box")].map((box) => box.getBoundingClientRect());
    return places.map(({left, top, right, bottom}) => [across(left), down(top), across(right), down(bottom)]);
}"""


def expect_drawn(images, count):
    """So many pictures, each of which the browser could decode."""
    expect(images.locator(".annotated")).to_have_count(count)
    expect(images.locator("[aria-busy]")).to_have_count(0)
    images.locator("img").evaluate_all("all => Promise.all(all.map((image) => image.decode()))")


def test_a_datasets_page_shows_its_boxes_where_they_are_and_as_a_model_gets_them(page, project):
    dataset = project.upload_dataset(with_boxes(), "blocks.zip")
    model = project.upload_model(segmenter(96, 96))
    first = project.get(f"/v1/datasets/{dataset['id']}/images")["items"]
    visit(page, f"/datasets/{dataset['id']}")
    images = card(page, "Images")

    def expect_boxes(padding):
        for item, picture in zip(first, images.locator(".annotated").all(), strict=True):
            drawn = picture.evaluate(_BOXES_IN_PIXELS, [WIDTH, HEIGHT + 2 * padding])
            true = [np.add(corners, [0, padding] * 2) for _, *corners in scene_of(item)[1]]
            np.testing.assert_allclose(sorted(drawn), true, atol=0.5)

    expect_drawn(images, 12)
    expect_boxes(padding=0)
    expect(images.get_by_role("list", name="Legend")).to_have_text("redgreenblue")
    expect(page.locator("main")).to_contain_text("train (24 rows), validation (5 rows)")
    counts = [[each["name"], str(each["rows"]), str(each["count"])] for each in dataset["classes"]["boxes"]]
    assert [row[:3] for row in rows_of(card(page, "Classes"))] == counts

    images.get_by_label("Model").select_option(model["id"])
    images.get_by_text("Letterbox").click()
    expect_drawn(images, 12)
    expect_boxes(padding=16)

    button(page, "Next").click()
    expect(images).to_contain_text("13 to 24 of 29")
    images.get_by_role("radiogroup", name="Part").get_by_text("validation").click()
    expect_drawn(images, 5)


def test_names_of_classes_and_files_stay_text(page, project):
    objects = f"<object><name><![CDATA[{HOSTILE}]]></name><bndbox>"
    objects += "<xmin>2</xmin><ymin>2</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></object>"
    files = {f"{HOSTILE}.png": saved(noise()), f"{HOSTILE}.xml": f"<annotation>{objects}</annotation>"}
    visit(page, f"/datasets/{project.upload_dataset(zipped(files), 'names.zip')['id']}")

    button(page, f"Enlarge {HOSTILE}.png").click()

    expect(page.get_by_role("dialog").locator(".box")).to_have_text(HOSTILE)
    expect(page.get_by_role("list", name="Legend", include_hidden=True)).to_have_text(HOSTILE)
    expect(page.locator("img[src=x]")).to_have_count(0)


def test_a_detector_is_trained_by_the_fields_alone_and_shown_before_and_after(page, project):
    visit(page, "/")
    plan, scaling = card(page, "Plan"), page.get_by_label("Pixel scaling")
    model = networks.Points(2).exported(names="{0: 'cat', 1: 'dog'}")

    drop(page.locator("h1"), {"pets.onnx": model, "blocks.zip": with_boxes()})
    expect_drawn(card(page, "Images"), 4)
    button(page, "Choose the pixel scaling").click()
    expect(scaling).to_be_focused()
    scaling.select_option("−1 to 1")
    button(page, "Give the model the data's classes").click()
    expect(plan).to_contain_text("at random scaled and shifted")
    page.get_by_role("checkbox", name="Automatic").uncheck()
    expect(plan).not_to_contain_text("at random")
    page.get_by_role("checkbox", name="Automatic").check()
    page.get_by_label("Fit").select_option("Letterbox")
    for label in ("Mirror left to right", "Mirror top to bottom", "Vary the colours"):
        page.get_by_label(label).check()
    page.get_by_label("Mirror left to right").uncheck()
    page.get_by_label("Epochs").fill("2")
    page.get_by_label("Learning rate").fill("0.01")
    expect(plan).to_contain_text("Letterboxed to 96 × 64; RGB; pixels from −1 to 1; at random mirrored, recoloured")
    expect(plan).to_contain_text("2 epochs")
    button(page, "Train").click()

    job = project.wait(opened_job(page))
    settings = job["spec"]["preprocess"]["image"]
    assert (settings["mean"], settings["flip"], settings["hue"]) == ([0.5] * 3, "vertical", 0.02)
    assert job["spec"]["validation"]["part"] == "validation"
    assert "batch_size" not in job["request"]
    images = card(page, "Held-out images")
    expect_drawn(images, 9)
    expect(images).to_contain_text("Before is the uploaded model with its new last layer")
    expect(card(page, "Before and after").locator("dt")).to_have_text(["mAP50", "mAP", "Loss"])
    expect(card(page, "By class").locator("th").nth(2)).to_have_text("mAP50")
    shown = project.get(f"/v1/jobs/{job['id']}/images", min_score=0.05, limit=3)["items"]
    page.get_by_label("Lowest score shown").fill("0.05")
    boxes = sum(len(item[view]["boxes"]) for item in shown for view in ("truth", "before", "after"))
    expect(images.locator(".box:not([hidden])")).to_have_count(boxes)
    page.get_by_label("Lowest score shown").fill("0.95")
    expect(images.locator(".box:not([hidden])")).to_have_count(sum(len(item["truth"]["boxes"]) for item in shown))


def test_a_segmenters_pages_lead_with_dice_and_say_what_was_deleted(page, project):
    dataset = project.upload_dataset(with_masks(), "masks.zip")
    job, _ = project.train(segmenter(), dataset["id"], max_steps=2, optimizer={"learning_rate": 0.1}, preprocess=SCALED)

    visit(page, f"/jobs/{job['id']}")
    expect_drawn(card(page, "Held-out images"), 9)
    expect(card(page, "Before and after").locator("dt").first).to_have_text("Dice")
    expect(card(page, "By class").locator("th")).to_have_text(["Class", "Pixels", "Dice", "IoU", "Precision", "Recall"])
    visit(page, "/jobs")
    assert rows_of(page)[0][3].startswith("Dice ")

    project.http.delete(f"/v1/datasets/{dataset['id']}")
    visit(page, f"/jobs/{job['id']}")
    expect(card(page, "Held-out images")).to_contain_text("The dataset has been deleted")


def test_the_scaling_comes_from_the_models_file_or_from_typed_numbers(page, project):
    visit(page, "/")
    plan, scaling = card(page, "Plan"), page.get_by_label("Pixel scaling")
    config = json.dumps({"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": False}).encode()
    files = {"net.onnx": segmenter("height", "width"), "preprocessor_config.json": config, "masks.zip": with_masks()}

    drop(page.locator("h1"), files)
    expect(plan).to_contain_text("pixels from 0 to 1")
    expect(scaling.locator(":checked")).to_have_text("The model's own")
    expect(plan).not_to_contain_text("at random")

    scaling.select_option("Own numbers")
    for label, text in {"Scale": "1/2", "Mean": "1, 2, 3", "Width × height": "48 x 32"}.items():
        page.get_by_label(label, exact=True).press_sequentially(text)
    expect(plan).to_contain_text("48 × 32; RGB; (pixel × 0.5 − 1, 2, 3) / 1")
    settings = {"kind": "image", "scale": 0.5, "mean": [1, 2, 3], "resize": [32, 48]}
    assert drafted(page)["preprocess"] == {"image": settings}

    page.reload()
    edit_json(page, preprocess={"image": {"kind": "image", "scale": 1}})
    expect(scaling).to_have_value("0 to 255")


def test_a_folder_may_be_chosen_or_dropped(page, project, tmp_path):
    with zipfile.ZipFile(io.BytesIO(with_boxes())) as archive:
        files = {name.replace("/000.", f"/{'é' * 90}."): archive.read(name) for name in archive.namelist()}
    files[".git/broken.png"] = b"no image"
    for name, content in files.items():
        (path := tmp_path / "blocks" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    visit(page, "/")

    with page.expect_file_chooser() as opened:
        button(page, "Choose a folder").click()
    opened.value.set_files(tmp_path / "blocks")
    button(page, "Change the dataset").click()
    drop_folder(page.locator("h1"), {f"blocks/{name}": content for name, content in files.items()})
    expect(card(page, "Data")).to_contain_text("train (24 rows), validation (5 rows)")

    dropped, chosen = project.get("/v1/datasets")["items"]
    assert (dropped["name"], dropped["sha256"]) == ("blocks.tar", chosen["sha256"])
    names = [item["name"] for item in project.get(f"/v1/datasets/{dropped['id']}/images", limit=48)["items"]]
    assert f"val/{'é' * 90}.png" in names
