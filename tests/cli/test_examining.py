import json
import re

import numpy as np
import onnx
import onnxruntime
import pytest

from tests import models
from tests.data.images.pictures import classifier, tinted, zipped

HOSTILE = "[bold]\x1b[2J:smile:"


def test_inspect_lists_inputs_outputs_and_weights_with_no_server(alone):
    out, _ = alone.run("inspect", "model.onnx")

    assert re.search(r"Trainable +yes, 67 numbers in 4 weights", out)
    assert re.search(r"\nX +float32 +\[N, 4\]\n", out)
    assert re.search(r"\noutput +float32 +\[N, 3\]\n", out)
    assert re.search(r"\nW1 +float32 +\[8, 3\] +yes +layers\.1\.MatMul\n", out)


def test_inspect_names_problems_keeps_names_as_text_and_stores_nothing(shell, service):
    model = models.model_of([models.node("Relu", [HOSTILE], ["y"])], {HOSTILE: ["N", 2]}, {"y": ["N", 2]})
    onnx.save(model, shell.folder / "empty.onnx")
    before = service.get("/v1/models")

    out, _ = shell.run("inspect", "empty.onnx")

    assert re.search(r"Trainable +no\n", out)
    assert "\nno_weights  " in out
    assert r"[bold]\x1b[2J:smile:  float32" in out
    assert service.get("/v1/models") == before


def test_preview_shows_how_a_table_was_read(shell):
    (shell.folder / "prices.csv").write_text("price;town\n1,234;Graz\n;Linz\n")

    _, err = shell.run("preview", "prices.csv", code=2)
    out, _ = shell.run("preview", "prices.csv", "--upload-option", "decimal=comma")

    assert "--upload-option" in err
    assert re.search(r'\nprice +float64 +1 +1.234 to 1.234 +1.234\ntown +str +0 +Graz, Linz +"Graz"', out)


def test_evaluate_gives_onnxruntimes_scores_and_takes_a_jobs_spec(shell):
    (probabilities,) = onnxruntime.InferenceSession(shell.folder / "model.onnx").run(None, {"X": shell.data["X"]})
    accuracy = np.mean(probabilities.argmax(1) == shell.data["target"])
    (shell.folder / "spec.json").write_text('{"target": "kind", "epochs": 3, "validation": {"fraction": 0.5}}')

    as_json, _ = shell.run("evaluate", "model.onnx", "data.csv", "--spec", "spec.json", "--json")
    out, _ = shell.run("evaluate", "model.onnx", "data.csv", "--target", "kind")

    assert json.loads(as_json)["scores"]["accuracy"] == pytest.approx(accuracy)
    assert re.search(rf"on 120 rows\n.*\naccuracy +{accuracy:.4g}\n", out)
    assert re.search(r"class +rows +precision +recall +f1\n0 ", out)


def test_pixels_option_gives_the_scaling_that_a_refusal_asks_for(shell):
    (shell.folder / "colours.onnx").write_bytes(classifier().SerializeToString())
    (shell.folder / "images.zip").write_bytes(zipped(tinted()))

    assert "--pixels imagenet" in shell.run("evaluate", "colours.onnx", "images.zip", code=2)[1]
    out, _ = shell.run("evaluate", "colours.onnx", "images.zip", "--pixels", "-1..1", "--json")
    settings = json.loads(out)["spec"]["preprocess"]["image"]
    assert (settings["scale"], settings["mean"]) == (2 / 255, [1, 1, 1])


def test_a_folders_parts_are_shown_and_its_test_part_is_evaluated(shell):
    (shell.folder / "colours.onnx").write_bytes(classifier().SerializeToString())
    for row, (name, content) in enumerate(tinted().items()):
        (path := shell.folder / "pets" / ("train" if row < 18 else "test") / name).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(content)

    assert re.search(
        r"Parts +train \(18\), test \(6\)\nClasses +blue \(12\), red \(12\)", shell.run("preview", "pets")[0]
    )
    evaluate = "evaluate", "colours.onnx", "pets", "--pixels", "-1..1"
    assert re.search(r"Part +test\n(.*\n)*on 6 rows", shell.run(*evaluate)[0])
    assert "on 18 rows" in shell.run(*evaluate, "--part", "train")[0]
