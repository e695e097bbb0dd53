"""The real compiler. `test_steps.py` runs each kind of step through it too, in the slow suite."""

import numpy as np
import pytest
import torch

from onnxfit.training.compiling.replay import Replay
from tests import models
from tests.training import plain_torch


def adam(weights):
    return torch.optim.Adam(weights.values(), 0.01)


@pytest.fixture
def own_cache(bench, tmp_path):
    bench.cache_dir = tmp_path / "cache"


def test_a_compiled_step_equals_torch_and_serves_other_weights_data_and_rates(bench, monkeypatch):
    spec = {"epochs": 3, "shuffle": False, "compile": "on"}
    model, data = models.mlp(), models.regression(100)
    job = bench.train(model, data, optimizer={"learning_rate": 0.01}, **spec)
    assert job.progress.compiled
    plain_torch.assert_same(job, *plain_torch.train(model, data, plain_torch.mse, adam))

    monkeypatch.setenv("CXX", "no-such-compiler")  # so the rest can only come from the cache
    model, data = models.mlp(seed=1), models.regression(70, seed=1)
    job = bench.train(model, data, optimizer={"learning_rate": 0.02}, **spec)
    assert job.progress.compiled
    wanted = plain_torch.train(model, data, plain_torch.mse, lambda weights: torch.optim.Adam(weights.values(), 0.02))
    plain_torch.assert_same(job, *wanted)

    job = bench.train(model, data, compile="auto", epochs=4000, batch_size=32, optimizer={"learning_rate": 1e-4})
    assert job.progress.compiled
    assert job.spec.compile == "on"


@pytest.mark.usefixtures("own_cache")
@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-compiler", "no C++ compiler"), ("false", "compiler failed")]
)
def test_without_a_working_compiler_the_job_runs_eagerly_and_says_why(bench, monkeypatch, compiler, reason):
    monkeypatch.setenv("CXX", compiler)
    model, data = models.mlp(), models.regression()
    job = bench.train(model, data, optimizer={"learning_rate": 0.01}, epochs=3, shuffle=False, compile="on")

    assert reason in job.warnings["not_compiled"]
    assert not job.progress.compiled
    plain_torch.assert_same(job, *plain_torch.train(model, data, plain_torch.mse, adam))


@pytest.mark.usefixtures("own_cache")
def test_auto_leaves_a_short_job_eager(bench):
    job = bench.train(models.mlp(), models.regression(), compile="auto", epochs=2)

    assert job.spec.compile == "off"
    assert not bench.cache_dir.exists()


@pytest.mark.slow
@pytest.mark.usefixtures("own_cache")
def test_auto_trains_while_it_compiles_and_then_switches(bench):
    job = bench.train(models.mlp(), models.regression(6400), compile="auto", epochs=2500)

    assert job.progress.compiled
    assert np.all(np.isfinite(job.curves["train/loss"]))
    assert job.result.after.loss < job.result.before.loss / 100


@pytest.mark.slow
def test_replayed_steps_on_shuffled_rows_equal_eager_ones_and_resume_to_the_same_bytes(bench, monkeypatch):
    replayed, run = [], Replay.run
    monkeypatch.setattr(Replay, "run", lambda self, *given: replayed.append(len(given[1])) or run(self, *given))
    model, data = models.mlp((10, 40, 1)), models.regression(1000)
    data["weight"] = (np.arange(1000) % 50 == 0).astype(np.float32)  # so that some batches are skipped
    spec = {"epochs": 6, "sample_weight": "weight", "optimizer": {"learning_rate": 0.01}}
    eager, job = (bench.train(model, data, compile=mode, **spec) for mode in ("off", "on"))

    assert max(replayed) > 8
    plain_torch.assert_same(job, models.initializers(eager.model), eager.curves["train/loss"])
    stopped = bench.train(model, data, stop_at=40, compile="on", **spec)
    stopped.stop_at = None
    assert bench.attempt(stopped).path.read_bytes() == job.path.read_bytes()
