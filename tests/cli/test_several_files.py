"""The commands take several data files."""

import json
import re

import pytest

TRAIN = ["--target", "kind", "--epochs", "2", "--lr", "0.05", "--compile", "off"]


@pytest.fixture
def months(shell):
    """The rows of `data.csv`, in three files."""
    header, *rows = (shell.folder / "data.csv").read_text().splitlines()
    files = {"jan.csv": rows[:30], "feb.csv": rows[30:50], "mar.csv": rows[50:]}
    for name, some in files.items():
        (shell.folder / name).write_text("\n".join([header, *some]))
    return list(files)


def test_three_files_train_the_model_that_one_does(shell, months):
    shell.run("train", "model.onnx", "data.csv", "-o", "one.onnx", *TRAIN)
    out, _ = shell.run("train", "model.onnx", *months, "-o", "three.onnx", *TRAIN, "--json")

    assert json.loads(out)["spec"]["name"] == "model on jan and 2 more"
    assert (shell.folder / "three.onnx").read_bytes() == (shell.folder / "one.onnx").read_bytes()


def test_validation_data_may_be_several_files(shell, months, service):
    held = ["--validation-data", "jan.csv", "--validation-data", "feb.csv"]

    out, _ = shell.run("train", "model.onnx", "mar.csv", *held, "-o", "out.onnx", *TRAIN, "--json")

    assert service.get(f"/v1/datasets/{json.loads(out)['spec']['validation']['dataset_id']}")["rows"] == 50


def test_preview_lists_the_files_and_evaluate_scores_them_all(shell, months):
    out, _ = shell.run("preview", *months[:2])
    scored, _ = shell.run("evaluate", "model.onnx", *months[:2], "--target", "kind", "--json")

    assert re.search(r"Files +jan.csv \(30\), feb.csv \(20\)", out)
    assert json.loads(scored)["rows"] == 50


def test_no_data_file_is_overwritten(shell, months):
    _, err = shell.run("train", "model.onnx", *months, "-o", "mar.csv", code=2)

    assert "would replace a file that this command needs" in " ".join(err.split())
