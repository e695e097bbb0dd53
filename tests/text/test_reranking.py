"""A reranker is judged by how it orders each query's passages."""

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

from tests.jobs import predict
from tests.text import tiny
from tests.text.tiny import jsonl, plan_of, scorer

RATE = {"optimizer": {"learning_rate": 0.01}, "epochs": 1}


def judged(labels, queries=20, name="label"):
    generator = np.random.default_rng(0)
    asked = [tiny.sentence(generator) for _ in range(queries)]
    rows = [{"passage": tiny.sentence(generator), "query": query, name: label} for query in asked for label in labels]
    return [rows[at] for at in generator.permutation(len(rows))]


@pytest.mark.parametrize("batch_size", [3, 32])
@pytest.mark.parametrize(
    ("width", "labels", "name"), [(1, [0, 0, 1, 0, 1], "label"), (2, [0, 0, 1, 0], "label"), (1, [0, 3, 1, 2], "score")]
)
def test_metrics_are_means_over_the_queries(bench, width, labels, name, batch_size):
    model, rows = scorer(width), judged(labels, name=name)
    spec = {"preprocess": {"query": {"kind": "text", "pair": "passage"}}} if width == 2 else {}

    job = bench.train(model, jsonl(rows), batch_size=batch_size, **RATE, **spec)

    by_query = {}
    for row in rows:
        ids = np.array([tiny.tokenizer().encode(row["query"], row["passage"]).ids])
        logits = predict(model, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
        by_query.setdefault(row["query"], []).append((row[name], logits[-1] - logits[0] * (width - 1)))
    truth, scores = np.array(list(by_query.values())).transpose(2, 0, 1)
    is_relevant = np.take_along_axis(truth, (-scores).argsort(1), 1) > 0
    assert job.result.before.ndcg_at_10 == pytest.approx(ndcg_score(truth, scores, k=10))
    assert job.result.before.mrr == pytest.approx(np.mean(1 / (1 + is_relevant.argmax(1))))
    assert job.result.before.recall_at_1 == pytest.approx(np.mean(is_relevant[:, 0] / is_relevant.sum(1)))


def test_whole_queries_are_held_out(bench):
    rows = judged([0, 1, 0])

    plan = plan_of(bench, scorer(1), jsonl(rows), validation={"fraction": 0.25})

    trained, held = ({rows[at]["query"] for at in part.rows} for part in (plan.train, plan.validation))
    assert (len(held), len(trained)) == (5, 15)


def test_pairs_that_share_no_query_get_no_ranking(bench):
    rows = [row | {"label": at % 2} for at, row in enumerate(judged([0], queries=30))]

    assert "mrr" not in plan_of(bench, scorer(1), jsonl(rows), **RATE).reported


def test_an_encoder_that_was_tuned_on_pairs_becomes_a_reranker_of_both_texts(bench):
    rows = judged([0, 1, 0])
    tuned = bench.train(tiny.encoder(), jsonl(rows), ignore=["label"], **RATE).model

    plan = plan_of(bench, tuned, jsonl(rows), head={}, **RATE)

    assert plan.spec.preprocess["query"].pair == "passage"
    assert "mrr" in plan.reported
