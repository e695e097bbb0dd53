"""A kind of column that the package lacks needs only its class, to be an input or a target."""

import numpy as np
import pytest
import torch

from onnxfit.data.columns import RaggedSource, write_dataset
from onnxfit.data.lazy import LazyColumn
from onnxfit.planning.inputs import prepare
from onnxfit.planning.inputs.kinds import KINDS
from onnxfit.planning.inputs.kinds.base import FileKind
from onnxfit.schemas.tasks import CheckSpec, PreviewDataset
from onnxfit.spec import JobSpec
from onnxfit.spec.base import ColumnSettings
from tests import models
from tests.jobs import Job
from tests.training import plain_torch

WIDTH = 10
CLIPS = {
    name: [models.random(seed + row, 3 + row % 8, scale=1) for row in range(40)]
    for name, seed in (("noisy", 0), ("target", 100))
}


class Clip(ColumnSettings):
    kind: str = "clip"


class PaddedClips(LazyColumn):
    def __init__(self, files):
        self.files, self.dtype, self.shape = files, np.dtype(np.float32), (len(files), WIDTH)

    def take(self, rows, axis=0):
        return padded([np.frombuffer(each, np.float32) for each in self.files.take(rows)])


class ClipKind(FileKind):
    name, default_settings = "clip", Clip()

    def as_input(self, column, files, settings, model_input, data, job):
        return PaddedClips(files), settings

    def as_target(self, column, files, settings, job):
        return PaddedClips(files), settings


def padded(clips):
    return np.stack([np.pad(clip, (0, WIDTH - len(clip))) for clip in clips])


@pytest.fixture
def stored(tmp_path):
    sources = [
        RaggedSource(
            name,
            "clip",
            np.cumsum([0, *(each.nbytes for each in clips)]),
            [each.data for each in clips],
            {"shape": [None]},
        )
        for name, clips in CLIPS.items()
    ]
    write_dataset(tmp_path / "clips", sources)
    return tmp_path / "clips"


def test_its_files_are_described_and_previewed(stored):
    shown = PreviewDataset(stored, rows=1).run()

    assert [(each.dtype, each.shape) for each in shown.columns] == [("clip", [None])] * 2
    assert shown.rows == [{"noisy": "clip of 12 bytes", "target": "clip of 12 bytes"}]


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # `Clip` is not among the spec's entries
def test_it_feeds_an_input_and_a_loss(bench, stored, monkeypatch):
    monkeypatch.setattr(prepare, "KINDS", [*KINDS, ClipKind()])
    model = models.mlp((WIDTH, 6, WIDTH))
    bench.files["data_clips"] = stored
    spec = JobSpec(
        model_id=bench.model_id(model),
        dataset_id="data_clips",
        optimizer={"kind": "sgd", "learning_rate": 0.05},
        epochs=3,
        shuffle=False,
        compile="off",
    )

    job = bench.attempt(Job(CheckSpec(spec, bench.files, bench.scratch()).run().spec, {}))

    arrays = {"X": padded(CLIPS["noisy"]), "target": padded(CLIPS["target"])}
    wanted, _ = plain_torch.train(
        model, arrays, plain_torch.mse, lambda weights: torch.optim.SGD(weights.values(), 0.05)
    )
    plain_torch.assert_same(job, wanted)
