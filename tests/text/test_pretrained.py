"""A pretrained language model gets its rate and its length by rule."""

import numpy as np
import pytest

from onnxfit.planning import pretrained
from tests.jobs import Job
from tests.models import node
from tests.text import tiny
from tests.text.test_tagging import sentences
from tests.text.tiny import jsonl, plan_of

DATA = jsonl(sentences(0, 400))
HELD = {"head": {}, "validation": {"fraction": 0.2}}


@pytest.fixture(autouse=True)
def _small_counts_as_large(monkeypatch):
    monkeypatch.setattr(pretrained, "_FEWEST_WEIGHTS", 100)


def transformer():
    """The tiny encoder, with a softmax in each of two further layers."""
    model = tiny.encoder()
    model.graph.node[-1].output[0] = "first"
    model.graph.node.extend([node("Softmax", ["first"], ["second"]), node("Softmax", ["second"], ["third"])])
    model.graph.node.append(node("Add", ["first", "third"], ["last_hidden_state"]))
    return model


def test_it_needs_no_trials_and_its_head_has_a_rate_of_its_own(bench):
    plan = plan_of(bench, transformer(), DATA, **HELD)

    layers, head = plan.groups
    assert not plan.needs_trials
    assert plan.spec.clip_norm == 1
    assert plan_of(bench, transformer(), DATA, clip_norm=None, **HELD).spec.clip_norm is None
    assert layers.optimizer.learning_rate == pytest.approx(0.045 / tiny.WIDTH, rel=0.03)
    assert head.optimizer.learning_rate == 0.01
    assert (plan.spec.batch_size, plan.spec.epochs, plan.spec.keep_best, layers.schedule.kind) == (
        8,
        10,
        True,
        "cosine",
    )


def test_a_new_heads_short_job_gets_a_higher_rate(bench):
    usual, short = (plan_of(bench, transformer(), DATA, epochs=epochs, **HELD) for epochs in (12, 3))

    ratio = short.spec.optimizer.learning_rate / usual.spec.optimizer.learning_rate
    assert ratio == pytest.approx(np.sqrt(400 / 120), rel=0.05)


@pytest.mark.parametrize(
    ("model", "spec"),
    [(tiny.encoder(), {}), (transformer(), {"init": "glorot"}), (transformer(), {"optimizer": {"kind": "sgd"}})],
)
def test_any_other_job_still_has_trials(bench, model, spec):
    assert plan_of(bench, model, DATA, **HELD, **spec).needs_trials


def test_its_spec_repeats_it_and_a_job_that_resumes_it_keeps_its_rates(bench):
    job = bench.train(transformer(), DATA, epochs=2, **HELD)

    again = bench.attempt(Job(bench.check(transformer(), DATA, **job.spec.model_dump(mode="json")).spec, {}))
    longer = bench.train(transformer(), DATA, epochs=3, resume_from=bench.job_id(job), head={})

    assert again.path.read_bytes() == job.path.read_bytes()
    assert (longer.spec.optimizer, longer.spec.groups[0].optimizer) == (
        job.spec.optimizer,
        job.spec.groups[0].optimizer,
    )
