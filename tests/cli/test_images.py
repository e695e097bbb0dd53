"""The contact sheets of the command line, which the Python client makes."""

import json
import re

import numpy as np
import onnx
from PIL import Image

import onnxfit
from tests.api.blocks import SCALED, segmenter, with_boxes, with_masks
from tests.detectors.scenes import COLOURS


def has_colour(path, colour):
    return (np.asarray(Image.open(path)) == colour).all(axis=-1).any()


def test_images_are_drawn_with_no_server(alone):
    (alone.folder / "blocks.zip").write_bytes(with_boxes())

    out, _ = alone.run("images", "blocks.zip", "-o", "sheet.png", "--part", "validation")

    assert out == "Wrote sheet.png\n"
    assert has_colour(alone.folder / "sheet.png", COLOURS["red"])


def test_images_are_drawn_as_a_model_gets_them_and_nothing_is_stored(shell, service):
    (shell.folder / "blocks.zip").write_bytes(with_boxes())
    onnx.save(segmenter(96, 96), shell.folder / "square.onnx")
    settings = "preprocess.image={kind: image, fit: letterbox, pad_colour: [1, 2, 3]}"
    before = service.get("/v1/models"), service.get("/v1/datasets")

    shell.run("images", "blocks.zip", "-o", "sheet.png", "--model", "square.onnx", "--set", settings)

    assert has_colour(shell.folder / "sheet.png", (1, 2, 3))
    assert (service.get("/v1/models"), service.get("/v1/datasets")) == before
    assert "give the model too" in shell.run("images", "blocks.zip", "-o", "sheet.png", "--augmented", code=2)[1]
    assert ".png" in shell.run("images", "blocks.zip", "-o", "blocks.zip", code=2)[1]


def test_a_segmenters_report_leads_with_dice_and_its_images_can_be_saved(shell, service):
    (shell.folder / "masks.zip").write_bytes(with_masks())
    onnx.save(segmenter(), shell.folder / "net.onnx")
    options = "--lr", "0.1", "--epochs", "1", "--set", f"preprocess={json.dumps(SCALED)}", "--images", "first.png"

    out, _ = shell.run("train", "net.onnx", "masks.zip", "-o", "better.onnx", *options)

    assert re.search(r"before +after\ndice .+\niou .+\nloss ", out)
    assert re.search(r"\nclass +pixels +dice +iou ", out)
    job = re.search(r"job_\w+", out)[0]
    assert re.search(rf"{job} .+ succeeded +dice ", shell.run("list")[0])
    shell.run("images", job, "-o", "second.png")
    with onnxfit.Client(service.url, key="") as client:
        sheet = client.job_images(job)
    assert (shell.folder / "first.png").read_bytes() == (shell.folder / "second.png").read_bytes() == sheet.png
