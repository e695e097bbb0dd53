"""Checkpoints that cannot be read."""

import json

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from onnxfit.errors import OnnxfitError
from onnxfit.training import checkpoint
from tests import models

MODEL, DATA = models.mlp(), models.regression()
SPEC = {"optimizer": {"learning_rate": 0.01}, "epochs": 1}


def with_metadata(metadata):
    return lambda path: save_file({name: each.clone() for name, each in load_file(path).items()}, path, metadata)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


NEWER = {"version": checkpoint.FORMAT_VERSION + 1, "all else": "has changed"}


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        (with_metadata({"onnxfit": json.dumps(NEWER)}), "newer_format", f"version {NEWER['version']}, .* upgrade"),
        (cut_short, "bad_checkpoint", "damaged"),
        (lambda path: path.write_bytes(b""), "bad_checkpoint", "damaged"),
        (with_metadata(None), "bad_checkpoint", "damaged"),
        (with_metadata({"onnxfit": '{"version": 1, "ori'}), "bad_checkpoint", "damaged"),
        (with_metadata({"onnxfit": '{"version": "new"}'}), "bad_checkpoint", "damaged"),
    ],
)
def test_a_newer_checkpoint_is_told_from_a_damaged_one(bench, change, code, words):
    job = bench.train(MODEL, DATA, **SPEC)
    with safe_open(job.checkpoint, "pt") as file:
        assert json.loads(file.metadata()["onnxfit"])["version"] == checkpoint.FORMAT_VERSION
    change(job.checkpoint)

    for use in (lambda: bench.attempt(job), lambda: bench.check(MODEL, DATA, resume_from=bench.job_id(job))):
        with pytest.raises(OnnxfitError, match=words) as refusal:
            use()
        assert (refusal.value.code, refusal.value.status) == (code, 409)
