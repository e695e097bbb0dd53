"""A model's `config.json` and `preprocessor_config.json`, from its folder to a retrained model."""

import json

import pytest

from onnxfit import Client, InvalidInput
from onnxfit.client.model_sources import stage_model
from tests.data.images.pictures import classifier, tinted, zipped

MODEL = classifier().SerializeToString()
CONFIG = {"id2label": {"0": "red", "1": "blue"}}
PROCESSOR = {"size": 8, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}


def repository(folder, place="model.onnx", config=CONFIG):
    (folder / place).parent.mkdir(exist_ok=True)
    (folder / place).write_bytes(MODEL)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder / place


def sent(model, scratch):
    return {part: json.loads(file.path.read_bytes()) for part, file in stage_model(model, scratch).companions}


def test_configs_are_found_beside_a_model_or_above_a_folder_called_onnx(tmp_path):
    both = {"config": CONFIG, "preprocessor_config": PROCESSOR}
    assert sent(repository(tmp_path), tmp_path) == sent(repository(tmp_path, "onnx/model.onnx"), tmp_path) == both
    assert sent(repository(tmp_path, "other/model.onnx"), tmp_path) == {}


def test_nothing_leaves_the_machine_that_does_not_describe_the_model(tmp_path):
    assert sent(repository(tmp_path, config=CONFIG | {"password": "x"}), tmp_path)["config"] == CONFIG
    assert "config" not in sent(repository(tmp_path, config={"password": "x"}), tmp_path)

    model = repository(tmp_path, "other/model.onnx")
    (model.parent / "preprocessor_config.json").symlink_to(tmp_path / "config.json")
    (model.parent / "config.json").write_text("# no JSON")
    assert sent(model, tmp_path) == {}


def test_a_model_with_its_configs_trains_with_no_settings_and_its_child_needs_none(service, tmp_path):
    path, images = repository(tmp_path), tmp_path / "images.zip"
    images.write_bytes(zipped(tinted()))
    with Client(service.url, progress=False) as client:
        job = client.wait(client.submit(path, images, learning_rate=0.01, epochs=1))
        parent, child = client.model(job.spec.model_id), client.model(job.result.model_id)

        assert (job.spec.classes, job.spec.preprocess["image"].std) == (["red", "blue"], [0.25] * 3)
        assert (parent.pixel_scaling, child.pixel_scaling) == ("preprocessor_config", "record")
        assert client.download(parent, tmp_path / "again.onnx").read_bytes() == MODEL
        assert client.evaluate(parent, images).spec.preprocess == job.spec.preprocess
        client.delete(parent)
        assert client.plan(child, images).spec.preprocess == job.spec.preprocess
        assert client.upload_model(MODEL).pixel_scaling is None
        with pytest.raises(InvalidInput, match=r"config\.json is not valid JSON"):
            client.upload_model(path, config=b"{")
