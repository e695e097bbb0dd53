"""A model's folder on the first page. The oracle is the Python client, which has the same rule."""

import pytest
from playwright.sync_api import expect

from onnxfit import Client
from tests.api.dashboard.browsing import button, card, drop, drop_folder, visit
from tests.model_folders import FILES, repository


def files_in(folder):
    return {str(path.relative_to(folder.parent)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "names",
    [
        ["onnx/model.onnx", "onnx/model_q4.onnx", "other/model.onnx"],
        ["decoder_model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx"],
    ],
)
def test_a_folder_may_be_chosen_or_dropped_with_its_data(service, page, project, tmp_path, names):
    folder = repository(tmp_path / "repository", *names)
    with Client(service.url, key="", progress=False) as client:
        wanted = client.upload_model(folder)
    visit(page, "/")

    with page.expect_file_chooser() as opened:
        button(page, "Choose a model's folder").click()
    opened.value.set_files(folder)
    button(page, "Change the model").click()
    drop_folder(page.locator("h1"), files_in(folder) | {"train.conll": b"Ada B-PER\nwrote O\n"})
    expect(card(page, "Model")).to_contain_text("pooling_config")
    expect(card(page, "Data")).to_contain_text("1 row and 2 columns")

    models = project.get("/v1/models")["items"]
    assert [(model["sha256"], model["companions"]) for model in models] == [(wanted.sha256, wanted.companions)] * 2


def test_a_folder_without_a_main_model_is_refused(page, project, tmp_path):
    visit(page, "/")

    drop_folder(page.locator("h1"), files_in(repository(tmp_path / "repository", "a.onnx", "b.onnx")))

    expect(page.get_by_text("None of its models is clearly the main one")).to_be_visible()


def test_loose_configs_go_to_their_own_parts(page, project, tmp_path):
    folder = repository(tmp_path / "repository", "model.onnx")
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    files["tokenizer_config (1).json"] = files.pop("tokenizer_config.json")
    visit(page, "/")

    drop(page.locator("h1"), files)

    expect(card(page, "Model")).to_contain_text("tokenizer_config")
    [model] = project.get("/v1/models")["items"]
    assert set(model["companions"]) == {part for part, (path, _) in FILES.items() if "/" not in path}
