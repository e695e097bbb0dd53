"""A model's folder from Hugging Face, given as it is: to the client, as a zip, and on the command line."""

import hashlib
import shutil
import subprocess

import numpy as np
import onnx
import pytest

from onnxfit import InvalidInput
from onnxfit.client.model_sources import stage_model
from tests import models
from tests.jobs import predict
from tests.model_folders import FILES, PARTS, repository
from tests.service import PROGRAM, environment, expect, refusal


def sent(model, scratch, **options):
    files = stage_model(model, scratch, **options).companions
    return {part: file.path.read_text() for part, file in files if part != "external_data"}


def assert_has_all_parts(service, model):
    assert model.companions == {part: hashlib.sha256(text.encode()).hexdigest() for part, text in PARTS.items()}
    for part, text in PARTS.items():
        assert expect(service.http.get(f"/v1/models/{model.id}/companions/{part}"), 200).text == text


@pytest.mark.parametrize(
    "names",
    [
        ["onnx/model.onnx", "onnx/model_fp16.onnx", "onnx/decoder_model_merged.onnx", "better.onnx"],
        ["model.onnx", "onnx/model.onnx"],
        ["decoder_model_merged.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"],
        ["onnx/decoder_model.onnx", "onnx/decoder_with_past_model.onnx"],
        ["cpu/int4/phi.onnx", ".cache/model.onnx"],
    ],
)
def test_the_usual_model_is_taken_with_the_files_of_its_folder(tmp_path, names):
    folder = repository(tmp_path / "repository", *names)

    assert stage_model(folder, tmp_path).path == folder / names[0]
    assert sent(folder, tmp_path) == PARTS


@pytest.mark.parametrize(
    ("names", "fault"),
    [
        ([], "holds no .onnx file"),
        (["a.onnx", "b.onnx"], "none is clearly the main one: 'a.onnx', 'b.onnx'"),
        (["cpu/model.onnx", "cuda/model.onnx"], "2 ONNX models"),
        (["encoder_model.onnx", "decoder_model.onnx"], "2 ONNX models"),
    ],
)
def test_a_folder_without_a_main_model_is_refused(tmp_path, names, fault):
    with pytest.raises(InvalidInput, match=fault):
        stage_model(repository(tmp_path / "repository", *names), tmp_path)


def test_the_links_of_a_hubs_cache_are_followed_and_no_others(tmp_path):
    snapshot = repository(tmp_path / "cache" / "snapshots" / "1f3", "onnx/model.onnx")
    (blobs := tmp_path / "cache" / "blobs").mkdir()
    for number, path in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(blobs / str(number)))
    shutil.copy(snapshot / "onnx/model.onnx", snapshot / "onnx/better.onnx")

    for given in (tmp_path / "cache", snapshot, snapshot / "onnx/model.onnx", snapshot / "onnx/better.onnx"):
        assert sent(given, tmp_path) == PARTS

    (tmp_path / "private").write_text("private")
    (snapshot / "chat_template.jinja").unlink()
    (snapshot / "chat_template.jinja").symlink_to(tmp_path / "private")
    assert "chat_template" not in sent(snapshot, tmp_path)


def test_a_tokenizer_that_is_given_brings_its_own_files(tmp_path):
    folder, model = repository(tmp_path / "repository"), models.mlp()

    assert sent(model, tmp_path, tokenizer=folder) == PARTS
    assert set(sent(model, tmp_path, tokenizer=folder / "tokenizer.json")) == {
        *("tokenizer", "tokenizer_config", "special_tokens_map", "chat_template", "tool_template")
    }
    with pytest.raises(InvalidInput, match=r"holds no tokenizer\.json"):
        sent(model, tmp_path, tokenizer=tmp_path)


def test_files_about_text_stay_behind_without_a_tokenizer(tmp_path):
    folder = repository(tmp_path / "repository", "model.onnx")
    (folder / "tokenizer.json").unlink()

    assert set(sent(folder, tmp_path)) == {"config"}


def test_the_parts_are_stored_and_inherited(service, client, tmp_path):
    folder = repository(tmp_path / "repository", "onnx/model.onnx")

    job = client.wait(client.submit(folder, models.regression(), learning_rate=0.01, epochs=1, compile="off"))
    assert_has_all_parts(service, client.model(job.spec.model_id))
    client.delete(job.spec.model_id)

    assert_has_all_parts(service, client.model(job.result.model_id))
    for part in ("preprocessor_config", "file"):
        refusal(service.http.get(f"/v1/models/{job.result.model_id}/companions/{part}"), 404)


def test_a_part_that_is_given_goes_before_the_folders(client, tmp_path):
    folder = repository(tmp_path / "repository", "model.onnx")

    model = client.upload_model(folder, tokenizer_config=b"{}")

    assert model.companions["tokenizer_config"] == hashlib.sha256(b"{}").hexdigest()
    with pytest.raises(InvalidInput, match=r"tokenizer_config\.json has a value for `chat_template`"):
        client.upload_model(folder, tokenizer_config=b'{"chat_template": 1}')
    with pytest.raises(InvalidInput, match="no part 'merges'"):
        client.upload_model(folder, merges=b"{}")


def test_a_zip_of_the_folder_is_taken_with_the_right_weights(service, client, tmp_path):
    folder = repository(tmp_path / "repository", "onnx/model.onnx", "onnx/model_q4.onnx", "other/model.onnx")
    wanted = onnx.load(folder / "onnx/model.onnx")

    model = client.upload_model(shutil.make_archive(tmp_path / "all", "zip", tmp_path, "repository"))

    assert_has_all_parts(service, model)
    np.testing.assert_equal(*map(models.initializers, (onnx.load(client.download(model, tmp_path / "m")), wanted)))
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(InvalidInput) as refused:
        client.upload_model(shutil.make_archive(tmp_path / "bad", "zip", folder))
    assert refused.value.code == "invalid_tokenizer"


def test_the_command_trains_a_folder_and_its_output_takes_the_models_place(service, tmp_path):
    folder = repository(tmp_path / "repository", "decoder_model.onnx", "decoder_with_past_model.onnx")
    data, path = models.regression(), folder / "decoder_model.onnx"
    np.savez(tmp_path / "data.npz", **data)
    before = onnx.load(path)

    options = ["-o", path, "--url", service.url, "--lr", "0.01", "--epochs", "3", "--compile", "off"]
    command = [PROGRAM, "train", folder, tmp_path / "data.npz", *options]
    finished = subprocess.run(command, env=environment(), capture_output=True, text=True)

    assert finished.returncode == 0, finished.stderr
    assert "decoder_model.onnx, with tokenizer.json, config.json" in " ".join(finished.stdout.split())
    assert "decoder_with_past_model.onnx has its own copy" in " ".join(finished.stderr.split())
    errors = [np.mean((predict(model, data) - data["target"]) ** 2) for model in (before, onnx.load(path))]
    assert errors[1] < errors[0]
    assert all((folder / name).read_text() == text for name, text in FILES.values())
