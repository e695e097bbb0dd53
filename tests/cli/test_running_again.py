"""`--spec` with an earlier job, or with its resolved spec."""

import json

import onnx
import pytest

from onnxfit.cli import specs
from onnxfit.errors import InvalidSpec
from onnxfit.spec import JobSpec
from tests import models

IDS = {"model_id": "model_0", "dataset_id": "data_0"}
CHOSEN = {"target": "kind", "freeze": ["W0"], "seed": 7}
WORKED_OUT = {
    "inputs": {"X": ["a", "b"]},
    "classes": ["fern", "moss"],
    "optimizer": {"kind": "adam", "learning_rate": 0.3},
    "groups": [{"match": ["W1"], "optimizer": {"learning_rate": 0.3}}],
    "head": {"kind": "replace", "classes": ["fern", "moss"]},
    "validation": {"folds": 4, "group_by": "site"},
    "epochs": 40,
}
RESOLVED = JobSpec(**IDS, **CHOSEN, **WORKED_OUT, name="net on plants", resume_from="job_0").model_dump(mode="json")


def spec_of(folder, job):
    (folder / "job.json").write_text(json.dumps({"id": "job_1", **job}))
    return specs.compose(folder / "job.json", {}, [])


def test_job_is_run_again_on_other_files_from_what_was_asked(shell, service):
    dataset = service.upload_dataset(shell.folder / "data.csv", "data.csv")["id"]
    asked = {"target": "kind", "seed": 7, "epochs": 2, "optimizer": {"kind": "sgd", "learning_rate": 0.05}}
    earlier, _ = service.train(shell.folder / "model.onnx", dataset, name="model on data", **asked)
    (shell.folder / "job.json").write_text(json.dumps(earlier))
    onnx.save(models.mlp((2, 2), "Softmax"), shell.folder / "other.onnx")
    (shell.folder / "other.csv").write_text("\n".join(["p,q,kind", *(f"{n},{n % 7},{'xy'[n % 2]}" for n in range(40))]))

    out, _ = shell.run("train", "other.onnx", "other.csv", "-o", "out.onnx", "--spec", "job.json", "--json")

    spec = json.loads(out)["spec"]
    assert (spec["name"], spec["inputs"], sorted(spec["classes"])) == ("other on other", {"X": ["p", "q"]}, ["x", "y"])
    assert (spec["seed"], spec["epochs"], spec["optimizer"]["learning_rate"]) == (7, 2, 0.05)


def test_resumed_job_is_not_resumed_again(tmp_path, capsys):
    request = CHOSEN | {"resume_from": "job_0", "name": "net on plants", "mismatch": "train"}

    assert spec_of(tmp_path, {"request": request, "spec": RESOLVED}) == CHOSEN
    assert not capsys.readouterr().err


@pytest.mark.parametrize("posted", [None, RESOLVED], ids=["from 0.1.0", "posted as resolved"])
def test_choices_that_may_not_be_the_users_are_made_anew(tmp_path, capsys, posted):
    spec = JobSpec(**spec_of(tmp_path, {"request": posted, "spec": RESOLVED}))

    kept = {"groups": [{"match": ["W1"]}], "head": {}, "validation": {"group_by": "site"}}
    assert spec.model_dump() == JobSpec(**IDS, **CHOSEN, **kept).model_dump()
    assert "chosen anew" in capsys.readouterr().err


def test_resolved_spec_still_holds_and_is_warned_of(shell):
    (shell.folder / "spec.json").write_text(json.dumps(RESOLVED))

    _, err = shell.run("train", "model.onnx", "data.csv", "-o", "out.onnx", "--spec", "spec.json", code=2)

    assert "It also goes on from job_0" in err
    assert specs.compose(shell.folder / "spec.json", {}, []) == RESOLVED


def test_job_without_fields_is_refused(tmp_path):
    with pytest.raises(InvalidSpec, match="no fields"):
        spec_of(tmp_path, {"spec": [1]})
