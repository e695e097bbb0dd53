"""A job computes no padding where that changes no loss, and all of it elsewhere. Plain torch computes it all."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto

from onnxfit.graph.reference_runner import ReferenceRunner
from onnxfit.planning import findings
from onnxfit.planning.inputs import padding
from onnxfit.planning.planner import make_plan
from onnxfit.runtime.fusion import dense
from onnxfit.runtime.kernels import native
from onnxfit.runtime.reference import reference_runner_for
from onnxfit.training.evaluation.length_groups import length_groups
from onnxfit.training.evaluation.scoring import by_reference, evaluate
from onnxfit.training.objective import token_layers
from tests import models
from tests.jobs import predict
from tests.runtime.fusion.expanded_forms import nodes_of
from tests.training import plain_torch

ROWS, WIDTH, WORDS, SIZE, BATCH = 40, 40, 11, 128, 16
RANDOM = np.random.default_rng(0)
LENGTHS = np.where(np.arange(ROWS) % 8 == 3, RANDOM.integers(25, WIDTH + 1, ROWS), RANDOM.integers(2, 9, ROWS))
IS_REAL = np.arange(WIDTH) < LENGTHS[:, None]
TOKENS = {"input_ids": RANDOM.integers(1, WORDS, IS_REAL.shape) * IS_REAL, "attention_mask": IS_REAL.astype(np.int64)}
CLASSES, TAGS = np.arange(ROWS) % WORDS, RANDOM.integers(0, WORDS, IS_REAL.shape)
SPEC = {"optimizer": {"kind": "sgd", "learning_rate": 0.1}, "epochs": 2, "batch_size": BATCH, "shuffle": False}
SPEC["compile"] = "off"  # as for a large model, since a tape has fixed shapes and cannot pack

# One layer of two heads. As in GPT-2, one Gemm on all positions of all rows makes the queries, keys and values.
LAYER = """
    x = Gather(table, input_ids); kept = Cast<to=1>(attention_mask); hidden = Sub(one, kept)
    low = Mul(hidden, lowest); bias = Unsqueeze(low, middle); rows = Shape<end=2>(x)
    flat = Reshape(x, to_flat); all = Gemm(flat, W_in, b_in); to_rows = Concat<axis=0>(rows, rest)
    by_row = Reshape(all, to_rows); q, k, v = Split<axis=2>(by_row)
    q4 = Reshape(q, to_heads); k4 = Reshape(k, to_heads); v4 = Reshape(v, to_heads)
    qt = Transpose<perm=[0,2,1,3]>(q4); kt = Transpose<perm=[0,2,3,1]>(k4); vt = Transpose<perm=[0,2,1,3]>(v4)
    raw = MatMul(qt, kt); scaled = Div(raw, eight); scores = Add(scaled, bias); shares = Softmax(scores)
    mixed = MatMul(shares, vt); back = Transpose<perm=[0,2,1,3]>(mixed); joined = Reshape(back, to_features)
    out = MatMul(joined, W_out); sum = Add(out, x); normal = LayerNormalization(sum, gain); y = Tanh(normal)
"""
MASKED_MEAN = """
    weights = Unsqueeze(kept, last); shown = Mul(y, weights); total = ReduceSum<keepdims=0>(shown, first)
    count = ReduceSum<keepdims=0>(weights, first); pooled = Div(total, count); logits = MatMul(pooled, head)
"""
ENDINGS = {
    "masked mean": (MASKED_MEAN, lambda y, kept: (y * kept).sum(1) / kept.sum(1)),
    "plain mean": (
        "pooled = ReduceMean<axes=[1], keepdims=0>(y); logits = MatMul(pooled, head)",
        lambda y, _: y.mean(1),
    ),
    "tags": ("logits = MatMul(y, head)", lambda y, _: y),
}


def transformer(ending, width="T", head_scale=0.1):
    shapes = {"W_in": (SIZE, 3 * SIZE), "b_in": (3 * SIZE,), "W_out": (SIZE, SIZE)}
    stored = {name: models.random(seed, *shape, scale=0.1) for seed, (name, shape) in enumerate(shapes.items())}
    stored |= {"table": models.random(4, WORDS, SIZE), "gain": 1 + models.random(5, SIZE, scale=0.1)}
    stored["head"] = models.random(6, SIZE, WORDS, scale=head_scale)
    stored |= {name: np.float32(number) for name, number in {"one": 1, "eight": 8, "lowest": -1e30}.items()}
    sizes = {"middle": [1, 2], "last": [2], "first": [1], "rest": [-1], "to_flat": [-1, SIZE]}
    sizes |= {"to_heads": [0, 0, 2, -1], "to_features": [0, 0, -1]}
    nodes = nodes_of(LAYER + ENDINGS[ending][0])
    stored |= {name: np.array(each) for name, each in sizes.items() if any(name in node.input for node in nodes)}
    inputs = [models.value(name, ["N", width], TensorProto.INT64) for name in TOKENS]
    return models.model_of(nodes, inputs, {"logits": ["N", width, WORDS] if ending == "tags" else ["N", WORDS]}, stored)


def logits(ending, w, batch):
    x, kept = w["table"][batch["input_ids"]], batch["attention_mask"][..., None].double()
    query, key, value = (x @ w["W_in"] + w["b_in"]).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    shares = (query @ key.mT / 8 - 1e30 * (1 - kept.mT[:, None])).softmax(-1)
    y = F.layer_norm((shares @ value).transpose(1, 2).flatten(2) @ w["W_out"] + x, [SIZE], w["gain"]).tanh()
    return ENDINGS[ending][1](y, kept) @ w["head"]


def assert_as_plain_torch(job, model, data, ending):
    def loss(w, batch):
        return F.cross_entropy(logits(ending, w, batch).flatten(end_dim=-2), batch["target"].flatten())

    weights, _ = plain_torch.train(
        model, data, loss, lambda w: torch.optim.SGD(w.values(), 0.1), epochs=2, batch_size=BATCH
    )
    plain_torch.assert_same(job, weights)
    as_tensors = [{name: torch.tensor(each) for name, each in part.items()} for part in (weights, data)]
    assert job.result.after.loss == pytest.approx(float(loss(*as_tensors)), rel=1e-4)


@pytest.fixture
def trained_tokens(monkeypatch):
    """How many tokens the dense layer after attention computed in each step."""
    counts, linear = [], dense.linear

    def counting(x, matrix, *bias):
        is_the_check_at_submission = x.ndim == 3 and len(x) == 2
        if matrix.shape == (SIZE, SIZE) and torch.is_grad_enabled() and not is_the_check_at_submission:
            counts.append(x.numel() // SIZE)
        return linear(x, matrix, *bias)

    monkeypatch.setattr(dense, "linear", counting)
    monkeypatch.setattr(token_layers, "FEWEST_WEIGHTS", 0)
    return counts


def assert_only_real_tokens(counts):
    real = np.tile(np.add.reduceat(LENGTHS, np.arange(0, ROWS, BATCH)), 2)
    assert ((real <= counts) & (counts < real + 12)).all()


@pytest.mark.parametrize("width", ["T", WIDTH])
@pytest.mark.parametrize(("ending", "target"), [("masked mean", CLASSES), ("tags", np.where(IS_REAL, TAGS, -100))])
def test_only_real_tokens_are_computed(bench, trained_tokens, ending, target, width):
    model, data = transformer(ending, width), TOKENS | {"target": target}

    job = bench.train(model, data, **SPEC)

    assert_as_plain_torch(job, model, data, ending)
    assert_only_real_tokens(trained_tokens)


def test_the_next_token_is_learned_from_real_tokens_with_no_kernels(bench, trained_tokens, monkeypatch):
    monkeypatch.setattr(native, "PANEL", 0)
    model = transformer("tags")
    following = np.where(np.roll(IS_REAL, -1, 1) & IS_REAL, np.roll(TOKENS["input_ids"], -1, 1), -100)
    following[:, -1] = -100

    job = bench.train(model, TOKENS, losses=[{"kind": "next_token"}], **SPEC)

    assert_as_plain_torch(job, model, TOKENS | {"target": following}, "tags")
    assert_only_real_tokens(trained_tokens)


def test_lora_trains_the_same_on_real_tokens(bench, trained_tokens, monkeypatch):
    model, data = transformer("masked mean"), TOKENS | {"target": CLASSES}
    spec = SPEC | {"lora": {"rank": 2, "match": ["W_out"]}}
    packed = bench.train(model, data, **spec)
    assert_only_real_tokens(trained_tokens)
    monkeypatch.setattr(token_layers, "FEWEST_WEIGHTS", np.inf)

    plain_torch.assert_same(packed, models.initializers(bench.train(model, data, **spec).model))


@pytest.mark.parametrize(
    ("ending", "target", "head_scale"),
    [
        ("plain mean", CLASSES, 0.1),
        ("plain mean", CLASSES, 0),  # at the start, no output shows that the padding counts
        ("tags", np.where(IS_REAL | (np.arange(ROWS) == 37)[:, None], TAGS, -100), 0.1),
    ],
    ids=["pooled", "pooled behind zeros", "labelled in one row"],
)
def test_padding_that_counts_is_computed(bench, trained_tokens, ending, target, head_scale):
    model, data = transformer(ending, head_scale=head_scale), TOKENS | {"target": target}

    job = bench.train(model, data, **SPEC)

    assert_as_plain_torch(job, model, data, ending)
    assert sum(trained_tokens) == 2 * ROWS * WIDTH


def test_an_interrupted_job_gives_the_same_bytes(bench, trained_tokens):
    model, data = transformer("masked mean"), TOKENS | {"target": CLASSES}
    whole, job = bench.train(model, data, **SPEC), bench.train(model, data, stop_at=2, **SPEC)
    job.stop_at = None

    np.testing.assert_equal(models.initializers(bench.attempt(job).model), models.initializers(whole.model))


@pytest.mark.parametrize("batch_norm", ["update", "fixed"])
def test_batch_statistics_keep_their_padding(bench, batch_norm):
    """Also when they are fixed: trials may fix them, and a later attempt plans with their choice."""
    nodes = nodes_of(
        "x = Gather(table, input_ids); kept = Cast<to=1>(attention_mask); t = Transpose<perm=[0,2,1]>(x);"
        "n = BatchNormalization(t, gain, shift, mean, spread); y = Transpose<perm=[0,2,1]>(n);" + MASKED_MEAN
    )
    stored = {name: 1 + models.random(at, 6, scale=0.1) for at, name in enumerate(("gain", "shift", "mean", "spread"))}
    stored |= {"table": models.random(4, WORDS, 6), "head": models.random(5, 6, WORDS), "last": [2], "first": [1]}
    inputs = [models.value(name, ["N", "T"], TensorProto.INT64) for name in TOKENS]
    model = models.model_of(nodes, inputs, {"logits": ["N", WORDS]}, stored)
    spec = bench.check(model, TOKENS | {"target": CLASSES}, batch_norm=batch_norm, **SPEC).spec

    assert not make_plan(spec, bench.files, bench.scratch()).train.padding


EMBEDDED = "x = Gather(table, input_ids); kept = Cast<to=1>(attention_mask); h = MatMul(x, W);"
HIDDEN_DEPENDENCE = {
    "a convolution sees the first of it": (
        "t = Transpose<perm=[0,2,1]>(h); c = Conv<pads=[1,1]>(t, filters); y = Transpose<perm=[0,2,1]>(c);"
        + MASKED_MEAN
    ),
    "a sure Softmax hides it": (
        "pooled = ReduceMean<axes=[1], keepdims=0>(h); z = MatMul(pooled, head); sure = Add(z, bias);"
        "logits = Softmax(sure)"
    ),
    "masked logits hide it": (
        "g = ReduceMean<axes=[1]>(h); q = Mul(h, g); z = MatMul(q, vector); hidden = Sub(one, kept);"
        "low = Mul(hidden, lowest); logits = Add(z, low)"
    ),
    "it belongs to another sequence": (
        "o = Gather(table, other_ids); oh = MatMul(o, W); ok = Cast<to=1>(other_mask); ow = Unsqueeze(ok, last);"
        "shown_too = Mul(oh, ow); other = ReduceSum(shown_too, first); y = Add(h, other);" + MASKED_MEAN
    ),
}


@pytest.mark.parametrize("case", HIDDEN_DEPENDENCE)
def test_padding_that_counts_unseen_gives_the_weights_and_scores_of_whole_rows(bench, monkeypatch, case):
    nodes = nodes_of(EMBEDDED + HIDDEN_DEPENDENCE[case])
    shapes = {
        "table": (WORDS, SIZE),
        "W": (SIZE, SIZE),
        "head": (SIZE, WORDS),
        "filters": (SIZE, SIZE, 3),
        "vector": (SIZE,),
    }
    stored = {name: models.random(at, *shape, scale=0.1) for at, (name, shape) in enumerate(shapes.items())}
    stored |= {"bias": np.float32(20 * np.eye(WORDS)[0]), "one": np.float32(1), "lowest": np.float32(-1e9)}
    stored |= {"last": np.array([2]), "first": np.array([1])}
    read = {name for node in nodes for name in node.input}
    is_other = np.arange(WIDTH) < np.where(np.arange(ROWS) == 38, 30, 1)[:, None]
    data = TOKENS | {"other_ids": 3 * is_other, "other_mask": 1 * is_other}
    inputs = [models.value(name, ["N", "T"], TensorProto.INT64) for name in data if name in read]
    output = {"logits": ["N", "T" if "vector" in read else WORDS]}
    model = models.model_of(nodes, inputs, output, {name: each for name, each in stored.items() if name in read})
    data = {name: each for name, each in data.items() if name in read} | {"target": CLASSES % 2}
    spec = SPEC | {"losses": [{"kind": "cross_entropy"}], "absent_classes": "forget"}

    monkeypatch.setattr(token_layers, "FEWEST_WEIGHTS", 0)
    job = bench.train(model, data, **spec)
    monkeypatch.setattr(token_layers, "FEWEST_WEIGHTS", np.inf)
    monkeypatch.setattr(findings, "needless_padding", lambda *_: None)
    whole = bench.train(model, data, **spec)

    plain_torch.assert_same(job, models.initializers(whole.model), tolerance=1e-6)
    assert job.result.before.loss == pytest.approx(whole.result.before.loss, rel=1e-6)


def test_short_rows_are_found_at_the_end_of_sorted_data(bench):
    is_real = np.arange(WIDTH) < np.where(np.arange(400) < 390, WIDTH, 3)[:, None]
    data = {"input_ids": is_real * 1, "attention_mask": is_real * 1, "target": np.arange(400) % WORDS}
    spec = bench.check(transformer("masked mean"), data, **SPEC).spec

    assert make_plan(spec, bench.files, bench.scratch()).train.padding


@pytest.mark.parametrize(("ending", "target"), [("masked mean", CLASSES), ("tags", np.where(IS_REAL, TAGS, -100))])
def test_rows_are_scored_by_length_and_reported_in_their_order(bench, monkeypatch, ending, target):
    monkeypatch.setattr(padding, "_MULTIPLICATIONS_FOR_A_CALL", 0)
    model, data = transformer(ending), TOKENS | {"target": target}
    plan = make_plan(bench.check(model, data, **SPEC).spec, bench.files, bench.scratch())
    runner, sizes, run = reference_runner_for(plan.model, plan.readings), [], ReferenceRunner.run
    monkeypatch.setattr(ReferenceRunner, "run", lambda self, fed: sizes.append(fed["input_ids"].size) or run(self, fed))

    measured = evaluate(plan.spec, plan.reported, by_reference(runner, plan.train), plan.train)

    scores = torch.tensor(predict(model, TOKENS, "logits")).movedim(-1, 1)
    losses = F.cross_entropy(scores, torch.tensor(target), reduction="none").reshape(ROWS, -1).sum(1)
    np.testing.assert_allclose(measured.row_losses, losses / (target >= 0).sum(), rtol=1e-4)
    np.testing.assert_equal(measured.row_hits, (scores.argmax(1).numpy() == target).reshape(ROWS, -1).sum(1))
    assert sum(sizes) < 1.1 * LENGTHS.clip(8).sum()


@pytest.mark.parametrize(("cost", "groups"), [(1, [[1, 3], [2], [0]]), (20, [[1, 3, 2], [0]]), (999, [[1, 3, 2, 0]])])
def test_a_further_group_must_save_more_than_it_costs(cost, groups):
    assert [each.tolist() for each in length_groups(np.array([64, 8, 16, 8]), cost)] == groups
