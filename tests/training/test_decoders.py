"""A decoder trains with no `inputs`, in any exporter's form, and ends where plain torch does."""

import json

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from torch.nn import functional

from onnxfit.errors import InvalidSpec
from onnxfit.graph.reference_runner import ReferenceRunner
from onnxfit.schemas.tasks import Predict
from onnxfit.training.objective.labelled_tokens import LabelledTokens
from tests.decoders import (
    CACHE,
    FORMS,
    HEADS,
    LAYERS,
    WIDTH,
    decoder,
    logits_token_by_token,
    padded_rows,
    torch_logits,
    weights,
)
from tests.jobs import without_numbers
from tests.models import initializers

SPEC = {"optimizer": {"kind": "sgd", "learning_rate": 0.05}, "epochs": 2, "batch_size": 8, "shuffle": False}
EMPTY_CACHE = (1, HEADS, 0, WIDTH // HEADS)


def loss_of(stored, ids, labels, row_weights):
    losses = functional.cross_entropy(torch_logits(stored, ids)[:, :-1].mT, labels[:, 1:], reduction="none")
    return (losses.sum(1) * row_weights).sum() / ((labels[:, 1:] != -100).sum(1) * row_weights).sum()


def plain_training(start, data):
    """Returns the first loss on all rows, and the last weights."""
    stored = {name: torch.tensor(values, requires_grad=True) for name, values in start.items()}
    row_weights = data.get("worth", np.ones(len(data["labels"])))
    columns = [torch.tensor(each) for each in (data["input_ids"], data["labels"], row_weights)]
    first, optimizer = loss_of(stored, *columns).item(), torch.optim.SGD(stored.values(), 0.05)
    for batch in list(zip(*(column.split(8) for column in columns), strict=True)) * 2:
        optimizer.zero_grad()
        loss_of(stored, *batch).backward()
        optimizer.step()
    return first, {name: values.detach() for name, values in stored.items()}


def assert_as_plain_torch(job, start, data):
    first, wanted = plain_training(start, data)
    assert job.result.before.loss == pytest.approx(first, rel=1e-5)
    for name, values in wanted.items():
        np.testing.assert_allclose(initializers(job.model)[name], values, atol=1e-5, err_msg=name)
    return wanted


@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_on_padded_rows_and_then_runs_with_its_cache(bench, form):
    model, data = decoder(form), padded_rows()
    job = bench.train(model, data, **SPEC)

    trained = assert_as_plain_torch(job, weights(), data)
    assert without_numbers(job.model) == without_numbers(model)
    if form != "no cache":
        ids = [3, 1, 4, 1, 5, 9]
        found = logits_token_by_token(job.path, ids, EMPTY_CACHE)
        np.testing.assert_allclose(found, torch_logits(trained, torch.tensor([ids]))[0], atol=1e-4)


def test_a_merged_decoder_whose_branches_have_their_own_copies_of_a_weight_is_refused(bench):
    model = decoder("merged")
    with_cache = next(each.g for each in model.graph.node[0].attribute if each.name == "then_branch")
    with_cache.initializer.append(numpy_helper.from_array(weights()["wide"], "copy"))
    next(each for each in with_cache.node if "wide" in each.input).input[1] = "copy"

    with pytest.raises(InvalidSpec, match="do not share the weights 'wide'"):
        bench.check(model, padded_rows(), **SPEC)
    assert "wide" not in bench.train(model, padded_rows(), freeze=["wide"], **SPEC).result.trained_weights


@pytest.mark.parametrize("uses_cache", [False, True])
def test_a_prediction_takes_the_branch_that_it_asks_for(bench, tmp_path, uses_cache):
    stored, ids = {name: torch.tensor(values) for name, values in weights().items()}, torch.tensor([[3, 1, 4]])
    inputs = {"input_ids": ids.tolist(), "attention_mask": [[1, 1, 1]]}
    if uses_cache:
        x = stored["tokens"][ids[:, :2]] + stored["places"][:2]
        past = {name: (x @ stored[name.split(".")[-1]]).unflatten(2, (HEADS, -1)).transpose(1, 2) for name in CACHE}
        inputs |= {name: values.tolist() for name, values in past.items()}
        inputs |= {"input_ids": [[4]], "position_ids": [[2]], "use_cache_branch": [True]}
    (request := tmp_path / "request.json").write_text(json.dumps({"inputs": inputs}))

    answer = Predict(bench.inspect(decoder("merged")).path, request, 10**6, bench.scratch()).run()
    found = json.loads(answer.read_text())["outputs"]["logits"][0][-1]
    np.testing.assert_allclose(found, torch_logits(stored, ids)[0, -1], atol=1e-4)


@pytest.mark.parametrize("batches", [{}, {"batch_size": 1, "accumulation": 8}])
def test_a_large_vocabulary_is_scored_only_where_there_is_a_label(bench, monkeypatch, batches):
    start, data = weights(vocabulary=5000), padded_rows(vocabulary=5000)
    data["labels"][3] = -100
    data["worth"] = np.linspace(0.5, 2, 24)
    calls, value = [], LabelledTokens.value
    monkeypatch.setattr(LabelledTokens, "value", lambda *arguments: calls.append(1) or value(*arguments))
    job = bench.train(decoder("cache", start), data, sample_weight="worth", compile="off", **SPEC | batches)

    assert len(calls) >= 6
    assert_as_plain_torch(job, start, data)


@pytest.mark.parametrize("form", ["cache", "merged"])
@pytest.mark.parametrize("inner", [24, 4096], ids=["as wide as the vocabulary", "large"])
def test_lora_takes_every_linear_layer_but_the_last_and_its_spec_repeats_the_job(bench, form, inner):
    model, data = decoder(form, weights(inner=inner)), padded_rows()
    job = bench.train(model, data, lora={}, **SPEC | {"optimizer": {"kind": "adam", "learning_rate": 1e-3}})

    assert job.result.trained_weights == LAYERS
    assert job.result.after.loss < job.result.before.loss
    assert job.spec.lora.match is None
    again = bench.train(model, data, **job.spec.model_dump(mode="json", exclude={"model_id", "dataset_id"}))
    assert again.path.read_bytes() == job.path.read_bytes()


@pytest.mark.parametrize(
    ("width", "given", "chosen"),
    [
        (19, {}, (8, 1)),
        (40, {}, (4, 2)),
        (40, {"accumulation": 5}, (4, 5)),
        (40, {"batch_size": 16}, (16, 1)),
    ],
)
def test_long_rows_of_a_large_decoder_go_through_it_a_few_at_a_time(bench, monkeypatch, width, given, chosen):
    monkeypatch.setattr("onnxfit.planning.length._LARGE_DECODER", 1)
    monkeypatch.setattr("onnxfit.planning.length._NUMBERS_KEPT", 60_000)  # a token takes about 340
    spec = bench.check(decoder(), padded_rows(width=width), **given).spec
    assert (spec.batch_size, spec.accumulation) == chosen


def test_a_small_decoder_keeps_the_usual_batch(bench):
    assert bench.check(decoder(), padded_rows()).spec.batch_size == 32


@pytest.mark.parametrize("form", ["no cache", "merged"])
def test_one_long_row_costs_the_submission_a_single_pass_of_that_length(bench, monkeypatch, form):
    start = weights() | {"places": np.resize(weights()["places"], (400, WIDTH))}
    data = {name: np.pad(values, ((0, 0), (0, 381))) for name, values in padded_rows().items()}
    data["labels"][:, 19:], data["attention_mask"][5] = -100, 1
    shapes, run = [], ReferenceRunner.run
    monkeypatch.setattr(
        ReferenceRunner, "run", lambda self, feeds: shapes.append(feeds["input_ids"].shape) or run(self, feeds)
    )
    bench.check(decoder(form, start), data, **SPEC)

    assert [shape for shape in shapes if shape[1] > 200] == [(1, 400)]
    assert_as_plain_torch(bench.train(decoder(form, start), data, **SPEC), start, data)
