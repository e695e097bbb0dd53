"""What the client says that it waits for."""

from types import SimpleNamespace

import pytest

import onnxfit
from onnxfit.client import progress
from onnxfit.client.progress import BarState, progress_bar, state_of
from onnxfit.schemas.descriptions import Progress
from tests import models
from tests.service import eventually

AT_THE_END = {"epoch": 2, "epochs": 2, "step": 8, "steps": 8}


@pytest.mark.parametrize(
    ("fields", "line"),
    [
        ({}, "Starting"),
        ({"phase": "planning"}, "Planning"),
        ({"phase": "scoring", "phase_rows_done": 500, "phase_rows": 2000}, "Scoring  25%  500 of 2,000 rows"),
        ({"phase": "cross-validating", "fold": 2, "run_step": 1, "run_steps": 2}, "Cross-validating: fold 2  50%"),
        ({"phase": "training", "steps": 8}, "Training"),
        ({"phase": "training", "loss": 0.5, **AT_THE_END}, "Epoch 2/2  100%  loss 0.5"),
        ({"phase": "writing the retrained model", **AT_THE_END}, "Writing the retrained model"),
        (AT_THE_END, "Epoch 2/2  100%"),  # from a service that names no phases
    ],
)
def test_running_job_is_described_by_its_phase(fields, line):
    assert str(state_of(SimpleNamespace(status="running", progress=Progress(**fields)))) == line


def test_plain_output_gets_a_line_for_a_phase_that_lasts_while_the_program_is_blocked(capsys, monkeypatch):
    with progress_bar(True) as bar:
        monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_LINE", 600)
        bar.show(BarState("Short"))
        monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_LINE", 0)
        bar.show(BarState("Long"))
        assert eventually(lambda: capsys.readouterr().err) == "Long\n"
        monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_LINE", 600)
        bar.show(BarState("Short and last"))

    assert not capsys.readouterr().err


@pytest.mark.slow
def test_each_wait_before_the_job_exists_is_named(monkeypatch, tmp_path):
    shown = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(progress.ProgressBar, "show", lambda _, state: shown.append(state.phase))

    with onnxfit.Client.local() as client:
        client.submit(client.upload_model(models.mlp()), models.regression(), epochs=1)

    waits = ["Starting a private service", "Uploading", "Checking the model", "Checking the data and the job"]
    assert list(dict.fromkeys(shown)) == waits
