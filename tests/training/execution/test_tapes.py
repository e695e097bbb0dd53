"""The compiled step on the CPU, in whole jobs. The tests that take the fixture `mode` run each kind of step with it."""

import numpy as np
import pytest
import torch
from onnx import TensorProto

from onnxfit.errors import TrainingFailed
from onnxfit.runtime.tape.player import BoundTape
from onnxfit.training import torch_setup
from onnxfit.training.execution.tapes import StepArguments
from onnxfit.training.step.step import Step
from tests import models
from tests.jobs import Job
from tests.models import model_of, node, random, value
from tests.training import plain_torch
from tests.training.cuda import samples

IN_ORDER = {"optimizer": {"learning_rate": 0.01}, "epochs": 3, "shuffle": False}


def adam(weights):
    return torch.optim.Adam(weights.values(), 0.01)


@pytest.fixture
def recorded(monkeypatch):
    """The shape of the first input, for each tape that is recorded."""
    shapes, record = [], StepArguments.record
    monkeypatch.setattr(StepArguments, "record", lambda self: shapes.append(self.batch[0].shape) or record(self))
    return shapes


@pytest.fixture
def no_eager_step(monkeypatch):
    monkeypatch.setattr(Step, "eager", lambda *_: pytest.fail("a step ran eagerly"))


@pytest.mark.usefixtures("no_eager_step")
def test_a_small_job_is_compiled_unasked_and_a_new_model_needs_no_compiler(bench, monkeypatch, recorded):
    model, data = models.mlp(), models.regression(100)
    job = bench.train(model, data, compile="auto", **IN_ORDER)

    assert (job.progress.compiled, job.spec.compile) == (True, "on")
    assert recorded == [(32, 10), (4, 10)]
    plain_torch.assert_same(job, *plain_torch.train(model, data, plain_torch.mse, adam))

    monkeypatch.setenv("CXX", "no-such-compiler")
    model, data = models.mlp((10, 7, 1)), models.regression(70, seed=1)
    job = bench.train(model, data, compile="auto", **IN_ORDER)
    plain_torch.assert_same(job, *plain_torch.train(model, data, plain_torch.mse, adam))


@pytest.mark.usefixtures("no_eager_step")
def test_trials_and_folds_share_the_jobs_tapes_and_its_bytes_repeat(bench, recorded):
    model, data = models.mlp(), models.regression(100)
    job = bench.train(model, data, compile="auto")

    assert job.result.measured_on == "cross_validation"
    assert len(recorded) == len(set(recorded)) <= 4
    assert bench.train(model, data, compile="auto").path.read_bytes() == job.path.read_bytes()
    assert bench.attempt(Job(job.spec, {})).path.read_bytes() == job.path.read_bytes()


def test_trials_on_shared_tapes_choose_as_eager_ones_do(bench):
    """They differ in `batch_norm`, and each has its own copy of the weights to pull towards."""
    model, data = samples.noisy(300)
    spec = {"epochs": 3, "preserve": {"weights": 0.1, "outputs": 0.1}}

    eager, job = (bench.train(model, data, compile=mode, **spec) for mode in ("off", "on"))

    assert job.spec.model_copy(update={"compile": "off"}).optimizer == eager.spec.optimizer
    assert job.spec.batch_norm == eager.spec.batch_norm
    np.testing.assert_allclose(job.curves["train/loss"], eager.curves["train/loss"], rtol=1e-3)


@pytest.mark.usefixtures("no_eager_step")
def test_padded_text_has_a_tape_for_each_length(bench, recorded):
    model, data = samples.padded(np.tile(np.repeat([3, 35, 20, 45], 4), 3))

    bench.train(model, data, compile="on", batch_size=4, **IN_ORDER)

    assert sorted(length for _, length in recorded) == [8, 24, 40, 48]


def test_auto_leaves_a_large_step_eager(bench, monkeypatch, recorded):
    monkeypatch.setattr(torch_setup, "_MOST_NUMBERS_TAPED", 2000)
    small, large = (
        bench.train(models.mlp(), models.regression(), compile="auto", batch_size=size, **IN_ORDER) for size in (10, 50)
    )

    assert (small.spec.compile, large.spec.compile) == ("on", "off")
    assert recorded == [(10, 10)]


@pytest.mark.parametrize(("epochs", "compile"), [(2, "off"), (16, "on")])
def test_auto_records_a_long_loop_only_for_a_job_that_repays_it(bench, epochs, compile):
    nodes = [
        node("Transpose", ["X"], ["steps"], perm=[1, 0, 2]),
        node("GRU", ["steps", "W", "R"], ["", "last"], hidden_size=2),
    ]
    nodes += [node("Squeeze", ["last", "first"], ["Y"])]
    stored = {"W": random(0, 1, 6, 3), "R": random(1, 1, 6, 2), "first": [0]}
    model = model_of(nodes, {"X": ["N", 40, 3]}, {"Y": ["N", 2]}, stored)

    job = bench.train(model, {"X": random(2, 64, 40, 3), "target": random(3, 64, 2)}, **IN_ORDER | {"epochs": epochs})

    assert job.spec.compile == compile


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-compiler", "no C++ compiler"), ("false", "compiler failed")]
)
def test_without_a_working_compiler_the_job_runs_eagerly_and_says_why(bench, tmp_path, monkeypatch, compiler, reason):
    bench.cache_dir = tmp_path / "cache"
    monkeypatch.setenv("CXX", compiler)
    model, data = models.mlp(), models.regression()
    job = bench.train(model, data, compile="on", **IN_ORDER)

    assert reason in job.warnings["not_compiled"]
    assert not job.progress.compiled
    plain_torch.assert_same(job, *plain_torch.train(model, data, plain_torch.mse, adam))
    unasked = bench.train(model, data, compile="auto", **IN_ORDER)
    assert (unasked.spec.compile, reason in unasked.warnings["not_compiled"]) == ("off", True)


def test_a_graph_that_reads_its_batch_is_worth_a_warning_only_in_a_long_job(bench):
    nodes = [node("MatMul", ["X", "W"], ["scores"]), node("NonZero", ["X"], ["places"], "search")]
    nodes += [node("Size", ["places"], ["size"]), node("CastLike", ["size", "X"], ["count"])]
    nodes += [node("Min", ["scores", "count"], ["Y"])]
    model = model_of(nodes, {"X": ["N", 10]}, {"Y": ["N", 1]}, {"W": random(0, 10, 1)})
    spec = IN_ORDER | {"compile": "auto", "batch_size": 1}

    short, long = (bench.train(model, models.regression(100), **spec | {"epochs": epochs}) for epochs in (1, 10))

    assert (short.spec.compile, long.spec.compile) == ("off", "off")
    assert "not_compiled" not in short.warnings
    assert "'search' (NonZero) needs the values" in long.warnings["not_compiled"]


def test_runs_of_shuffled_steps_equal_eager_ones_and_resume_to_the_same_bytes(bench, monkeypatch):
    played, play = [], BoundTape.play
    monkeypatch.setattr(BoundTape, "play", lambda self, *given: played.append(len(given[1])) or play(self, *given))
    model, data = models.mlp((10, 40, 1)), models.regression(1000)
    data["weight"] = (np.arange(1000) % 50 == 0).astype(np.float32)  # so that some batches are skipped
    spec = {"epochs": 6, "sample_weight": "weight", "optimizer": {"learning_rate": 0.01}}
    eager, job = (bench.train(model, data, compile=mode, **spec) for mode in ("off", "auto"))

    assert max(played) > 8
    plain_torch.assert_same(job, models.initializers(eager.model), eager.curves["train/loss"])
    stopped = bench.train(model, data, stop_at=40, compile="auto", **spec)
    assert stopped.result is None
    stopped.stop_at = None
    assert bench.attempt(stopped).path.read_bytes() == job.path.read_bytes()


def test_a_bad_index_in_a_late_batch_is_traced_to_its_node(bench):
    nodes = [node("Mul", ["ids", "ids"], ["places"]), node("Gather", ["table", "places"], ["Y"], "lookup")]
    model = model_of(nodes, [value("ids", ["N"], TensorProto.INT64)], {"Y": ["N", 2]}, {"table": random(0, 10, 2)})
    data = {"ids": np.arange(200) % 3, "target": random(1, 200, 2)}
    held_out = {"dataset_id": bench.dataset_id(data)}
    data["ids"][150] = 4

    with pytest.raises(TrainingFailed, match=r"'lookup' \(Gather\)"):
        bench.train(model, data, compile="on", validation=held_out, **IN_ORDER)
