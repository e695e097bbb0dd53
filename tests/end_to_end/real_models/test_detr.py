"""The published DETR, exported as optimum does it, takes new classes with no settings but a smaller size."""

import json
import shutil
import warnings

import numpy as np
import onnxruntime
import pytest
import torch

import onnxfit
from tests.detectors.scenes import THREE, as_yolo, scenes

pytestmark = pytest.mark.slow
REPOSITORY = "facebook/detr-resnet-50"


class LogitsAndBoxes(torch.nn.Module):
    def __init__(self, detr):
        super().__init__()
        self.detr = detr

    def forward(self, pixel_values, pixel_mask):
        found = self.detr(pixel_values, pixel_mask)
        return found.logits, found.pred_boxes


def export(folder):
    from huggingface_hub import hf_hub_download
    from transformers import DetrForObjectDetection

    network = LogitsAndBoxes(DetrForObjectDetection.from_pretrained(REPOSITORY)).eval()
    names = {"input_names": ["pixel_values", "pixel_mask"], "output_names": ["logits", "pred_boxes"]}
    axes = {name: {0: "batch_size"} for each in names.values() for name in each}
    axes["pixel_values"] |= {1: "num_channels", 2: "height", 3: "width"}
    sample = torch.rand(2, 3, 128, 160), torch.ones(2, 64, 64, dtype=torch.int64)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, sample, folder / "model.onnx", **names, dynamic_axes=axes, dynamo=False)
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copy(hf_hub_download(REPOSITORY, name), folder / name)
    return folder / "model.onnx"


def test_detr_takes_new_classes_and_lowers_its_loss(tmp_path):
    (tmp_path / "blocks.zip").write_bytes(as_yolo(train=scenes(64), val=scenes(16, seed=1)))
    smaller = {"image": {"kind": "image", "resize": [128, 192]}}
    with onnxfit.Client.local() as client:
        # In plain torch too, DETR's first few dozen steps are erratic: where they end depends on the seed.
        fitted = client.fit(export(tmp_path), tmp_path / "blocks.zip", head={}, preprocess=smaller, epochs=8)
        curves = client.curves(fitted.job.id)
    fitted.save(tmp_path / "retrained.onnx")

    assert fitted.job.spec.preprocess["image"].mean == [0.485, 0.456, 0.406]
    assert curves["train/loss"].value[-1] < 0.6 * curves["train/loss"].value[0]
    assert curves["validation/loss"].value[-1] < curves["validation/loss"].value[0]
    assert max(curves["validation/map50"].value) > 0.05
    session = onnxruntime.InferenceSession(tmp_path / "retrained.onnx")
    feeds = {"pixel_values": np.zeros((1, 3, 200, 300), np.float32), "pixel_mask": np.ones((1, 64, 64), np.int64)}
    assert [output.shape for output in session.run(None, feeds)] == [(1, 100, 4), (1, 100, 4)]
    assert json.loads(session.get_modelmeta().custom_metadata_map["onnxfit.classes"]) == {
        "logits": [*THREE, "background"]
    }
