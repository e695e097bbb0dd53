import json
import os
import pty
import re
import signal
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest

from onnxfit.schemas.descriptions import Phase
from tests.service import eventually, is_gone

TRAIN = ["train", "model.onnx", "data.csv", "-o", "better.onnx", "--target", "kind", "--compile", "off"]


def without_progress(err):
    """Leave out the lines of the phases that lasted a second, as any may on a busy machine."""
    waits = ["Uploading", "Checking the", "Queued", "Epoch ", *(phase.capitalize() for phase in Phase)]
    return "".join(line for line in err.splitlines(keepends=True) if not line.startswith(tuple(waits)))


def loss_of(shell, name):
    (probabilities,) = onnxruntime.InferenceSession(shell.folder / name).run(None, {"X": shell.data["X"]})
    return -np.log(probabilities[np.arange(len(probabilities)), shell.data["target"]]).mean()


def test_train_says_what_it_chose_and_ends_with_before_and_after(shell):
    out, _ = shell.run(*TRAIN, "--plot", "curves.svg")

    assert re.search(r"Inputs +X from a, b, c, d\nLoss +cross_entropy of the output output against kind\n", out)
    assert re.search(r"Validation +4 folds", out)
    assert re.search(r"Learning rate +0\.\d+, with adam", out)
    before, after = map(float, re.search(r"cross-validated +before +after\nloss +(\S+) +(\S+)\n", out).groups())
    assert after < before / 2
    assert loss_of(shell, "better.onnx") < loss_of(shell, "model.onnx") / 2
    assert shell.files() == ["better.onnx", "curves.svg", "data.csv", "model.onnx"]


@pytest.mark.parametrize(("misuse", "named"), [(["--epochs", "many"], "--epochs"), (["--epohcs", "1"], "--epohcs")])
def test_misused_option_is_told_to_a_script_too(alone, misuse, named):
    out, err = alone.run(*TRAIN, *misuse, "--json", code=2)

    error = json.loads(out)["error"]
    assert (error["code"], named in error["detail"], named in err) == ("bad_option", True, True)
    assert alone.run(*TRAIN, *misuse, code=2)[0] == ""


def test_json_is_the_job_and_options_override_the_spec_file(shell):
    (shell.folder / "spec.yaml").write_text("epochs: 50\noptimizer: {kind: sgd, learning_rate: 1e-1}\nshuffle: false")

    out, err = shell.run(
        *TRAIN, "--spec", "spec.yaml", "--epochs", "3", "--set", "optimizer.momentum=0.5", "--no-validation", "--json"
    )

    job = json.loads(out)
    spec, result = job["spec"], job["result"]
    assert (spec["epochs"], spec["shuffle"], spec["name"], job["output"]) == (3, False, "model on data", "better.onnx")
    assert {"kind": "sgd", "learning_rate": 0.1, "momentum": 0.5}.items() <= spec["optimizer"].items()
    assert result["before"]["loss"] == pytest.approx(loss_of(shell, "model.onnx"), rel=1e-4)
    assert result["after"]["loss"] == pytest.approx(loss_of(shell, "better.onnx"), rel=1e-4)
    assert err.count("Warning: The result is measured on rows that were trained on") == 1


@pytest.mark.parametrize(
    ("options", "exit_code", "code"),
    [
        (["--require", "accuracy>=1.01"], 3, "requirement_not_met"),
        (["--optimizer", "sgd", "--lr", "1e30", "--set", "penalty.l2=1"], 1, "diverged"),
    ],
)
def test_job_without_a_model_leaves_the_output_alone(shell, options, exit_code, code):
    (shell.folder / "better.onnx").write_text("old")

    out, _ = shell.run(*TRAIN, *options, "--epochs", "5", "--json", code=exit_code)

    assert (json.loads(out)["status"], json.loads(out)["error"]["code"]) == ("failed", code)
    assert (shell.folder / "better.onnx").read_text() == "old"
    assert shell.files() == ["better.onnx", "data.csv", "model.onnx"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (TRAIN[:5], "Say which to predict with `target`. .* --target COLUMN"),
        (["train", "data.csv", "model.onnx", "-o", "x"], "not an ONNX model"),
        (["train", "modle.onnx", *TRAIN[2:]], "'modle.onnx' cannot be read: No such file"),
        ([*TRAIN, "-o", "nowhere/x.onnx"], "its folder does not exist"),
        ([*TRAIN, "-o", "."], "is a folder"),
        ([*TRAIN, "-o", "new/"], "is a folder"),
        ([*TRAIN, "--plot", "curves.png"], "writes SVG"),
        ([*TRAIN, "-o", "data.csv"], "would replace a file"),
        ([*TRAIN, "--plot", "model.onnx"], "would replace a file"),
        ([*TRAIN, "--set", "epoch=3"], "did you mean 'epochs'"),
        ([*TRAIN, "--no-validation", "--validation", "0.1"], "only one of"),
    ],
)
def test_bad_input_gives_one_line_and_exit_code_2(shell, arguments, named):
    out, err = shell.run(*arguments, code=2)

    assert re.fullmatch(rf"onnxfit: .*{named}.*\n", without_progress(err))
    assert (out, shell.files()) == ("", ["data.csv", "model.onnx"])


def test_worse_model_replaces_neither_its_own_file_nor_any_model_the_spec(shell):
    (shell.folder / "spec.yaml").write_text("learning_rate: 50\nepochs: 1")
    original = (shell.folder / "model.onnx").read_bytes()

    shell.run(*TRAIN, "--spec", "spec.yaml", "-o", "model.onnx", code=3)
    shell.run(*TRAIN, "--spec", "spec.yaml", "-o", "spec.yaml", code=2)

    assert (shell.folder / "model.onnx").read_bytes() == original


def test_worse_model_is_written_only_to_a_new_file_and_a_rate_still_holds_rows_out(shell):
    (shell.folder / "better.onnx").write_text("in use")
    ruinous = [*TRAIN, "--lr", "50", "--epochs", "1"]

    _, refusal = shell.run(*ruinous, code=3)
    out, err = shell.run(*ruinous, "-o", "new.onnx")

    assert re.search(r"The loss rose from \S+ to \S+, so 'better.onnx' was left as it is", refusal)
    assert (shell.folder / "better.onnx").read_text() == "in use"
    assert re.search(r"Validation +20% of the rows", out)
    assert "The loss rose" in err
    assert loss_of(shell, "new.onnx") > loss_of(shell, "model.onnx")


def test_old_rows_get_scores_of_their_own(shell):
    header, *rows = (shell.folder / "data.csv").read_text().splitlines(keepends=True)
    (shell.folder / "old.csv").write_text("".join([header, *rows[:60]]))
    (shell.folder / "data.csv").write_text("".join([header, *rows[60:]]))

    out, _ = shell.run(*TRAIN, "--lr", "0.05", "--preserve-data", "old.csv")

    before, after = map(float, re.search(r"old rows +before +after\nloss +(\S+) +(\S+)\n", out).groups())
    assert after < before / 2


def test_closed_pipe_costs_no_model_and_a_full_output_is_one_message(shell):
    with shell.start(*TRAIN, "--lr", "0.05") as process:
        process.stdout.close()
        assert (without_progress(process.stderr.read()), process.wait()) == ("", 0)
    assert loss_of(shell, "better.onnx") < loss_of(shell, "model.onnx")

    with Path("/dev/full").open("w") as full, shell.start("list", "--json", stdout=full) as process:
        assert re.fullmatch("onnxfit: .*No space left on device.*\n", process.stderr.read())
    assert process.returncode == 1


def test_terminal_gets_a_bar_and_ctrl_c_cancels_and_says_how_to_go_on(shell, service):
    ours, theirs = pty.openpty()
    shell.variables |= {"TERM": "xterm", "COLUMNS": "120"}
    seen = ""
    with shell.start(*TRAIN, "--epochs", "1000000", "--lr", "0.01", stderr=theirs) as process:
        os.close(theirs)
        while not re.search(r"Epoch \d+/1000000.*━.*loss \S+  \S+.* left", seen):
            seen += os.read(ours, 4096).decode(errors="replace")
        process.send_signal(signal.SIGINT)
        with suppress(OSError):
            while block := os.read(ours, 4096):
                seen += block.decode(errors="replace")
    os.close(ours)

    assert process.returncode == 130
    job = service.get(f"/v1/jobs/{re.search(r'--resume-from (job_[0-9a-f]+)', seen)[1]}")
    assert (job["status"], shell.files()) == ("cancelled", ["data.csv", "model.onnx"])
    epochs = job["progress"]["epoch"] + 1
    out, _ = shell.run(*TRAIN, "--epochs", str(epochs), "--resume-from", job["id"], "--json")
    assert json.loads(out)["progress"]["epoch"] == epochs


def steps_kept(shell):
    for database in shell.cache.glob("runs/*/onnxfit.db"):
        with suppress(sqlite3.Error, TypeError), closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as db:
            return json.loads(db.execute("SELECT progress FROM jobs").fetchone()[0])["step"]
    return 0


@pytest.mark.slow
def test_without_a_server_the_same_command_goes_on_after_ctrl_c_to_the_same_bytes(alone, service):
    command = [*TRAIN, "--epochs", "100", "--batch-size", "2", "--lr", "0.01"]
    with alone.start(*command) as process:
        eventually(lambda: steps_kept(alone) or process.poll() is not None)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate()

    assert process.returncode == 130
    assert "Stopped. Run the same command again to go on" in err
    assert (alone.files(), steps_kept(alone) > 0) == (["data.csv", "model.onnx"], True)
    eventually(lambda: all(map(is_gone, family)))

    out, _ = alone.run(*command)

    assert "Going on with the run that stopped at step" in out
    assert list(alone.cache.glob("runs/*")) == []
    alone.run(*command, "--url", service.url, "-o", "undisturbed.onnx")
    assert (alone.folder / "better.onnx").read_bytes() == (alone.folder / "undisturbed.onnx").read_bytes()


@pytest.mark.slow
def test_without_a_server_a_job_that_ran_out_of_time_goes_on_from_its_checkpoint(alone):
    command = [*TRAIN, "--epochs", "1000", "--batch-size", "2", "--lr", "0.01", "--json"]
    limits = {"ONNXFIT_JOB_SECONDS": "4", "ONNXFIT_CHECKPOINT_SECONDS": "0.2"}
    usual, alone.variables = alone.variables, alone.variables | limits
    failed = json.loads(alone.run(*command, code=1)[0])

    alone.variables = usual
    job = json.loads(alone.run(*command)[0])

    assert (failed["error"]["code"], job["spec"]["resume_from"]) == ("timed_out", failed["id"])
    assert list(alone.cache.glob("runs/*")) == []


@pytest.mark.slow
def test_without_a_server_a_job_that_failed_after_its_last_step_takes_no_step_again(alone, service):
    command = [*TRAIN, "--epochs", "3", "--lr", "0.01", "--patience", "5", "--json"]
    (alone.folder / "sitecustomize.py").write_text(CRASHES_AS_IT_WRITES_THE_RESULT)
    usual = alone.variables
    alone.variables = usual | {"PYTHONPATH": str(alone.folder), "ONNXFIT_RETRIES": "0"}
    failed = [json.loads(alone.run(*command, code=1)[0]) for _ in range(2)]

    alone.variables = usual
    job = json.loads(alone.run(*command)[0])

    assert [each["checkpoint"]["step"] for each in failed] == 2 * [job["progress"]["steps"]]
    assert (job["spec"]["resume_from"], job["ranks"][0]["rows"]) == (failed[1]["id"], 0)
    alone.run(*command, "--url", service.url, "-o", "undisturbed.onnx")
    assert (alone.folder / "better.onnx").read_bytes() == (alone.folder / "undisturbed.onnx").read_bytes()


CRASHES_AS_IT_WRITES_THE_RESULT = """
import os, sys, time

def watch(event, arguments):
    if event == "open" and str(arguments[0]).endswith("model.onnx") and "w" in str(arguments[1]):
        time.sleep(0.5)
        os.abort()

if "onnxfit.processes" in sys.orig_argv:
    sys.addaudithook(watch)
"""
