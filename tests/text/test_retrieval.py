"""Encoders on pairs, triples and pairs with scores, against plain torch."""

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from torch.nn import functional as F

from onnxfit.errors import InvalidSpec
from tests.jobs import Job
from tests.models import initializers
from tests.text import tiny
from tests.text.tiny import encoder, give, jsonl, plan_of

SGD = {"optimizer": {"kind": "sgd", "learning_rate": 0.02}, "epochs": 2, "shuffle": False}
POOLINGS = {
    "mean": lambda tokens: tokens.mean(0),
    "first": lambda tokens: tokens[0],
    "last": lambda tokens: tokens[-1],
    "max": lambda tokens: tokens.amax(0),
}


def table(*names, rows=24, seed=0):
    generator = np.random.default_rng(seed)
    made = [{name: tiny.sentence(generator, 6 + 7 * at) for at, name in enumerate(names)} for _ in range(rows)]
    return [row | {"score": float(generator.integers(5))} if "score" in names else row for row in made]


def embedded(weights, rows, name, pooling="mean"):
    tokens = tiny.encoded_by_torch(weights, [row[name] for row in rows])
    return F.normalize(torch.stack([POOLINGS[pooling](each) for each in tokens]))


def in_batch_loss(weights, rows, pooling="mean"):
    anchors, *others = (embedded(weights, rows, name, pooling) for name in rows[0])
    return F.cross_entropy(20 * anchors @ torch.cat(others).T, torch.arange(len(rows)))


def cosent_loss(weights, rows, pooling="mean"):
    cosines = (embedded(weights, rows, "sentence1") * embedded(weights, rows, "sentence2")).sum(1)
    pairs = [
        (low, high) for low in range(len(rows)) for high in range(len(rows)) if rows[low]["score"] < rows[high]["score"]
    ]
    return torch.log(1 + sum(torch.exp(20 * (cosines[low] - cosines[high])) for low, high in pairs))


CASES = {
    "pairs": (table("query", "passage"), in_batch_loss),
    "triples": (table("anchor", "positive", "negative"), in_batch_loss),
    "two negatives": (table("anchor", "positive", "negative_1", "negative_2"), in_batch_loss),
    "scores": (table("sentence1", "sentence2", "score"), cosent_loss),
}


@pytest.mark.parametrize("split", [{"batch_size": 8}, {"batch_size": 2, "accumulation": 4}])
@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_plain_torch_does_and_is_measured_on_all_rows_at_once(bench, mode, case, split):
    model, (rows, loss) = encoder(), CASES[case]

    job = bench.train(model, jsonl(rows), compile=mode, **SGD, **split)

    weights = tiny.torch_weights(model)
    assert job.result.before.loss == pytest.approx(loss(weights, rows).item(), rel=1e-4)
    optimizer = torch.optim.SGD(weights.values(), 0.02)
    for start in [0, 8, 16] * 2:
        optimizer.zero_grad()
        loss(weights, rows[start : start + 8]).backward()
        optimizer.step()
    for name, weight in weights.items():
        np.testing.assert_allclose(initializers(job.model)[name], weight.detach(), atol=2e-4)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_pooling_follows_the_config_and_is_kept_for_the_next_job(bench, pooling):
    words = {"mean": "mean_tokens", "first": "cls_token", "last": "lasttoken", "max": "max_tokens"}
    give(bench, pooling_config={f"pooling_mode_{word}": name == pooling for name, word in words.items()})
    model, rows = encoder(pooled="pooler_output"), table("query", "passage")

    job = bench.train(model, jsonl(rows), **SGD)

    assert job.result.before.loss == pytest.approx(
        in_batch_loss(tiny.torch_weights(model), rows, pooling).item(), rel=1e-4
    )
    del bench.files["pooling_config"]
    assert bench.check(job.model, jsonl(rows)).spec.losses[0].pooling == pooling


def test_a_graph_that_pools_is_followed(bench):
    (loss,) = bench.check(encoder(pooled="sentence_embedding"), jsonl(table("query", "passage"))).spec.losses

    assert (loss.output, loss.pooling) == ("sentence_embedding", "none")


def test_texts_that_repeat_in_a_batch_are_no_negatives(bench):
    a, b, c, p, q = "w1 w2", "w3 w4", "w5", "w6 w7", "w8"
    rows = [{"anchor": anchor, "positive": positive} for anchor, positive in [(a, p), (a, q), (b, p), (c, a)]]
    model = encoder()

    job = bench.train(model, jsonl(rows), **SGD)

    weights = tiny.torch_weights(model)
    vector = {text: embedded(weights, [{"text": text}], "text")[0] for text in (a, b, c, p, q)}
    choices = [(a, [p]), (a, [q]), (b, [p, q, a]), (c, [a, p, q])]  # the right one comes first
    losses = [
        -torch.stack([20 * vector[one] @ vector[each] for each in among]).log_softmax(0)[0] for one, among in choices
    ]
    assert job.step_curves["train/loss"][0] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-4)


def test_scores_are_those_of_a_search_whatever_the_batch_size(bench):
    model, rows = encoder(), table("anchor", "positive", "negative", rows=40)

    scores = [bench.train(model, jsonl(rows), batch_size=size, **SGD).result.before.model_dump() for size in (3, 64)]

    anchors, *others = (embedded(tiny.torch_weights(model), rows, name).detach() for name in rows[0])
    cosines = anchors @ torch.cat(others).T
    ranks = (cosines >= cosines.diagonal()[:, None]).sum(1).numpy()
    assert scores[0] == pytest.approx(scores[1], rel=1e-5)
    assert scores[0]["mrr"] == pytest.approx(np.mean(1 / ranks))
    assert scores[0]["recall_at_10"] == pytest.approx(np.mean(ranks <= 10))
    assert scores[0]["ndcg_at_10"] == pytest.approx(np.mean((ranks <= 10) / np.log2(ranks + 1)))


def test_scored_pairs_report_spearmans_correlation(bench):
    model, (rows, _) = encoder(), CASES["scores"]

    job = bench.train(model, jsonl(rows), **SGD)

    first, second = (embedded(tiny.torch_weights(model), rows, name).detach() for name in ("sentence1", "sentence2"))
    expected = spearmanr((first * second).sum(1), [row["score"] for row in rows]).statistic
    assert job.result.before.spearman == pytest.approx(expected)


def translations(rows, seed=0):
    """A positive has other words than its anchor, but always the same ones for the same."""
    picks = np.random.default_rng(seed).integers(12, size=(rows, 3))
    return [{"a": " ".join(f"w{at}" for at in row), "b": " ".join(f"w{at + 12}" for at in row)} for row in picks]


def test_with_no_settings_it_learns_and_its_spec_repeats_it(bench):
    model, data = encoder(), jsonl(translations(400))

    job = bench.train(model, data)

    assert job.result.measured_on == "validation"
    assert job.result.after.recall_at_10 > 0.9 > job.result.before.recall_at_10
    again = bench.attempt(Job(bench.check(model, data, **job.spec.model_dump(mode="json")).spec, {}))
    assert again.path.read_bytes() == job.path.read_bytes()


@pytest.mark.parametrize("names", [("query", "passage"), ("sentence1", "sentence2", "score")])
def test_pairs_that_teach_nothing_give_the_model_back(bench, names):
    give(bench, pooling_config={"pooling_mode_mean_tokens": True})
    rows = table(*names, rows=200)
    for row in rows:  # the model already finds each anchor's twin, and the scores are noise
        row[names[1]] = row[names[1]] if "score" in row else " ".join(row[names[0]].split()[::-1]) + " w0"

    job = bench.train(encoder(), jsonl(rows))

    metric = "spearman" if "score" in names else "ndcg_at_10"
    assert job.result.kept_original or getattr(job.result.after, metric) >= getattr(job.result.before, metric)


@pytest.mark.parametrize(
    ("names", "texts"),
    [
        (("negative", "answer", "question"), ["question", "answer", "negative"]),
        (("query_id", "title", "query", "passage"), ["query", "passage"]),
        (("id", "english", "german"), ["english", "german"]),
        (("docId", "query", "url", "text"), ["query", "text"]),
        (("text", "query", "negatives"), ["query", "text", "negatives"]),
    ],
)
def test_columns_are_known_by_their_names_or_else_their_order(bench, names, texts):
    assert plan_of(bench, encoder(), jsonl(table(*names)), **SGD).spec.losses[0].texts == texts


def test_a_few_held_out_pairs_prove_nothing(bench):
    job = bench.train(encoder(), jsonl(translations(25)))

    assert job.result.kept_original


def test_categories_are_no_texts_and_a_guess_by_order_is_warned_of(bench):
    checked = bench.check(encoder(), jsonl({"source": "web"} | row for row in table("title", "body")))

    assert checked.spec.losses[0].texts == ["title", "body"]
    assert "texts_guessed" in [each.code for each in checked.warnings]


def test_a_pair_is_held_out_with_its_mirror_image_and_its_anchors_other_pairs(bench):
    rows = []
    for one, other in zip(tiny.WORDS[:12], tiny.WORDS[12:], strict=True):
        rows += [{"a": one, "b": other}, {"a": other, "b": one}, {"a": one, "b": f"{other} w0"}]

    plan = plan_of(bench, encoder(), jsonl(rows), validation={"fraction": 0.25})

    assert {at // 3 for at in plan.train.rows}.isdisjoint(plan.validation.rows // 3)


def test_a_classifier_does_not_inherit_the_length_of_an_encoders_queries(bench):
    short = {"query": {"kind": "text", "max_length": 4}}
    tuned = bench.train(encoder(), jsonl(table("query", "passage")), preprocess=short, **SGD).model

    plan = plan_of(bench, tuned, jsonl(row | {"label": at % 2} for at, row in enumerate(table("text"))), head={}, **SGD)

    assert plan.spec.preprocess["text"].max_length is None


def test_each_text_may_have_its_own_length_and_a_validation_dataset_follows(bench):
    lengths = {"query": {"kind": "text", "max_length": 4}, "passage": {"kind": "text", "max_length": 9}}
    held = {"dataset_id": bench.dataset_id(jsonl(table("passage", "query", "note", seed=1)))}

    plan = plan_of(bench, encoder(), jsonl(table("query", "passage")), preprocess=lengths, validation=held, **SGD)

    batch = plan.validation.batch(plan.validation.take(plan.validation.rows))
    assert [each["attention_mask"].sum(1).max() for each in (batch.inputs, batch.views[0][0])] == [4, 8]


@pytest.mark.parametrize(
    ("model", "rows", "spec", "said"),
    [
        (tiny.scorer(3), table("text", "category"), {}, "all hold text"),
        (encoder(), table("text"), {"losses": [{"kind": "contrastive"}]}, "compares two columns"),
        (encoder(), table("a", "b", "score"), {"losses": [{"kind": "contrastive"}]}, "seems to score them"),
        (encoder(), [row | {"label": at % 3} for at, row in enumerate(table("a", "b"))], {}, "three classes"),
        (encoder(), [row | {"label": 1} for row in table("a", "b")], {}, "the same score"),
        (encoder(), [row | {"label": at % 4 - 1} for at, row in enumerate(table("a", "b"))], {}, "three classes"),
        (encoder(), [row | {"same": at % 2} for at, row in enumerate(table("a", "b"))], {}, "which pairs match"),
        (encoder(), [row | {"gold_label": "neutral"} for row in table("a", "b")], {}, "which pairs match"),
        (encoder(), [row | {"topic": "cards"} for row in table("text")], {}, "all hold text"),
        (encoder(), table("question", "context", "answer"), {}, "all hold text"),
        (encoder(), [row | {"neg": ["w1", "w2"]} for row in table("query", "pos")], {}, "'neg' holds lists"),
        (encoder(), table("a", "b"), {"validation": {"folds": 2}}, "no `folds`"),
        (encoder(), [*table("a", "b"), {"a": "w1"}], {}, "'b', row 25: a value is missing"),
    ],
)
def test_what_is_in_doubt_is_refused(bench, model, rows, spec, said):
    with pytest.raises(InvalidSpec, match=said):
        bench.check(model, jsonl(rows), **spec)
