"""A loss whose rows affect each other sees the rows of all replicas."""

import numpy as np
import pytest

from tests import jobs, models
from tests.text import tiny
from tests.training import coupled, plain_torch
from tests.training.coupled import SPEC

pytestmark = pytest.mark.usefixtures("forking")


@pytest.fixture(autouse=True)
def loss(monkeypatch):
    monkeypatch.setattr(jobs, "Replicate", coupled.ReplicasWithTheLoss)
    with coupled.with_the_loss():
        yield


@pytest.mark.parametrize("make_case", coupled.CASES)
def test_uneven_shares_of_accumulated_batches_take_the_step_of_one_large_batch(bench, make_case):
    case = make_case()

    job = bench.train(case.model, case.data, replicas=3, batch_size=4, accumulation=5, **SPEC | case.spec)

    case.assert_trained(job, rows_per_step=20)  # the last batch has one row, so two replicas run a stand-in
    assert "replicas_differ" not in job.warnings


@pytest.mark.parametrize(("batch_size", "accumulation"), [(20, 1), (5, 4)])
def test_compiled_replicas_share_their_rows_and_their_statistics(bench, batch_size, accumulation):
    case = coupled.with_state(batch_size, rows=49)

    job = bench.train(case.model, case.data, replicas=2, accumulation=accumulation, compile="on", **SPEC | case.spec)

    case.assert_trained(job, rows_per_step=20)
    assert job.progress.compiled, job.warnings


def test_each_replica_repeats_its_own_dropout(bench):
    case = coupled.with_state(batch_size=5, replicas=2, dropout=0.25)

    job = bench.train(case.model, case.data, replicas=2, accumulation=4, **SPEC | case.spec)

    case.assert_trained(job, rows_per_step=20)


@pytest.mark.parametrize("names", [("anchor", "positive", "negative"), ("sentence1", "sentence2", "score")])
def test_replicas_of_an_encoder_take_the_steps_of_one_process_with_one_batch(bench, names):
    """Texts repeat, also across replicas, and each replica cuts its texts to a length of its own."""
    random = np.random.default_rng(0)
    pool = [tiny.sentence(random, 20) for _ in range(40)]
    rows = [{name: random.random() if name == "score" else random.choice(pool) for name in names} for _ in range(33)]
    tiny.give(bench, tokenizer=tiny.tokenizer().to_str())
    spec = {"optimizer": {"kind": "sgd", "learning_rate": 0.01}, "epochs": 2}

    alone = bench.train(tiny.encoder(), tiny.jsonl(rows), batch_size=12, **spec)
    job = bench.train(tiny.encoder(), tiny.jsonl(rows), replicas=3, batch_size=4, accumulation=3, **spec)

    plain_torch.assert_same(job, models.initializers(alone.model))
    assert job.step_curves["train/loss"] == pytest.approx(alone.step_curves["train/loss"], rel=1e-4)
    assert "replicas_differ" not in job.warnings
