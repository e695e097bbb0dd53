"""On a published encoder, text jobs have the losses, tokens and scores of the usual libraries.

Those are imported in the tests, since only the `slow` extra has them.
"""

import itertools

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.metrics import ndcg_score

from onnxfit.planning.head.replace import fresh_rows
from onnxfit.schemas.companions import TOKENIZER
from tests.text.tiny import first_batch, jsonl, plan_of

pytestmark = pytest.mark.slow

WITHIN = 1e-3
RATE, BATCH_SIZE = 0.01, 8
SPEC = {"optimizer": {"kind": "sgd", "learning_rate": RATE}, "epochs": 1, "shuffle": False, "compile": "off"}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}  # the ONNX file has none

THINGS = ["debit card", "parcel", "password", "train ticket", "refund", "café's voucher"]
TROUBLES = {
    "I lost my {}": "What to do when a {} goes missing",
    "Why is my {} so late?": "Delays: how long a {} may take to arrive, and whom to ask if it takes longer",
    "Cancel the {}, please": "Getting rid of an unwanted {}",
    "Somebody else used my {}!": "Fraud and theft ({})",
}
SENTENCES = [
    "Zephyrine/B-PER Quastenby/I-PER flew/O to/O Ouagadougou/B-LOC ./O",
    "@nobody_42/O loves/O São/B-LOC Paulo/I-LOC :-)/O",
    "It/O 's/O Harry/B-creative-work Potter/I-creative-work ,/O isn't/O it/O ?!/O",
    "東京/B-LOC 😀/O \u200d/O e-mail/O O'Brien/B-PER",  # two tokens, an unknown one, none, and three
]


@pytest.fixture
def minilm(bench):
    """The ONNX file, whose tokenizer the bench gets."""
    from benchmarks.text.race import onnx_folder

    folder = onnx_folder()
    bench.files[TOKENIZER] = folder / "tokenizer.json"
    return folder / "onnx/model.onnx"


@pytest.fixture
def weights():
    from benchmarks.text.race import torch_folder

    return str(torch_folder())


@pytest.fixture
def encoder(weights):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(weights, device="cpu", config_kwargs=NO_DROPOUT)


def texts(*names):
    """Rows in which no text repeats. The third text is on the same thing, and the score is arbitrary."""
    rows = [
        (asked.format(thing), answer.format(thing), f"Tip {at}: a new {thing} is free")
        for at, (thing, (asked, answer)) in enumerate(itertools.product(THINGS, TROUBLES.items()))
    ]
    scores = np.random.default_rng(0).integers(4, size=len(rows)) / 3
    made = [dict(zip(names, row, strict=False)) for row in rows]
    return [row | {"score": score} for row, score in zip(made, scores, strict=True)] if "score" in names else made


def losses_of_steps(network, loss_of, rows):
    """Each later loss also shows whether the gradients before it were right."""
    optimizer, losses = torch.optim.SGD(network.parameters(), RATE), []
    for start in range(0, len(rows), BATCH_SIZE):
        loss = loss_of(rows[start : start + BATCH_SIZE])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("names", "their_loss", "accumulation"),
    [
        (("anchor", "positive"), "MultipleNegativesRankingLoss", 1),
        (("anchor", "positive", "negative"), "MultipleNegativesRankingLoss", 1),
        (("anchor", "positive", "negative"), "MultipleNegativesRankingLoss", 4),
        (("sentence1", "sentence2", "score"), "CoSENTLoss", 1),
        (("sentence1", "sentence2", "score"), "CoSENTLoss", 2),
    ],
)
def test_an_encoders_losses_are_those_of_sentence_transformers(bench, minilm, encoder, names, their_loss, accumulation):
    from sentence_transformers.sentence_transformer import losses

    rows = texts(*names)
    job = bench.train(minilm, jsonl(rows), batch_size=BATCH_SIZE // accumulation, accumulation=accumulation, **SPEC)

    def loss_of(batch):
        features = [encoder.preprocess([row[name] for row in batch]) for name in names if name != "score"]
        return getattr(losses, their_loss)(encoder)(features, torch.tensor([row.get("score", 0.0) for row in batch]))

    assert job.step_curves["train/loss"] == pytest.approx(losses_of_steps(encoder, loss_of, rows), rel=WITHIN)


def test_ranking_scores_are_those_of_the_retrieval_evaluator(bench, minilm, encoder):
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    rows = texts("anchor", "positive", "negative")
    # Some questions get a second answer, which is about another thing and so ranks low.
    rows += [row | {"positive": other["positive"]} for row, other in zip(rows[:8], rows[9:], strict=False)]
    names = ["recall_at_1", "recall_at_10", "ndcg_at_3", "ndcg_at_10", "mrr"]
    ours = bench.train(minilm, jsonl(rows), metrics=names, batch_size=5, max_steps=1, **SPEC).result.before

    relevant = {row["anchor"]: {each["positive"] for each in rows if each["anchor"] == row["anchor"]} for row in rows}
    corpus = {row[name]: row[name] for row in rows for name in ("positive", "negative")}
    cut_offs = {"precision_recall_at_k": [1, 10], "ndcg_at_k": [3, 10], "mrr_at_k": [len(corpus)]}
    theirs = InformationRetrievalEvaluator({text: text for text in relevant}, corpus, relevant, **cut_offs)(encoder)
    for name in names:
        their_name = f"mrr@{len(corpus)}" if name == "mrr" else name.replace("_at_", "@")
        assert 0 < ours[name] < 1
        assert ours[name] == pytest.approx(theirs[f"cosine_{their_name}"]), name

    cosines = encoder.similarity(encoder.encode(list(relevant)), encoder.encode(list(corpus)))
    truth = [[text in answers for text in corpus] for answers in relevant.values()]
    assert ours["ndcg_at_10"] == pytest.approx(ndcg_score(truth, cosines, k=10))


def test_spearmans_correlation_is_that_of_their_cosines(bench, minilm, encoder):
    rows = texts("sentence1", "sentence2", "score")

    ours = bench.train(minilm, jsonl(rows), batch_size=5, max_steps=1, **SPEC).result.before

    first, second = (encoder.encode([row[name] for row in rows]) for name in ("sentence1", "sentence2"))
    theirs = spearmanr(encoder.similarity_pairwise(first, second), [row["score"] for row in rows])
    assert ours["spearman"] == pytest.approx(theirs.statistic)


def tagged():
    """Each sentence alone, and joined to each of them."""
    lines = [*SENTENCES, *map(" ".join, itertools.product(SENTENCES, repeat=2))]
    columns = (zip(*(word.rsplit("/", 1) for word in line.split(" ")), strict=True) for line in lines)
    return [{"words": list(words), "tags": list(tags)} for words, tags in columns]


def collated(rows, weights, classes):
    """The batch that `Trainer` would get, with each word's tag on its first token."""
    from transformers import AutoTokenizer, DataCollatorForTokenClassification

    from benchmarks.text.with_transformers import labelled

    tokenizer = AutoTokenizer.from_pretrained(weights)
    return DataCollatorForTokenClassification(tokenizer)([labelled(row, tokenizer, classes) for row in rows])


def test_a_taggers_tokens_and_labels_are_those_of_transformers(bench, minilm, weights):
    plan = plan_of(bench, minilm, jsonl(tagged()), head={}, **SPEC)

    batch = first_batch(plan)
    theirs = collated(tagged(), weights, plan.spec.classes)
    np.testing.assert_equal(batch.inputs | {"labels": batch.targets[0]}, {k: v.numpy() for k, v in theirs.items()})


def test_a_taggers_losses_are_those_of_transformers(bench, minilm, weights):
    from transformers import AutoModelForTokenClassification

    job = bench.train(minilm, jsonl(tagged()), head={}, batch_size=BATCH_SIZE, **SPEC)

    classes = job.spec.classes
    network = AutoModelForTokenClassification.from_pretrained(weights, num_labels=len(classes), **NO_DROPOUT)
    head = torch.tensor(fresh_rows(len(classes), network.config.hidden_size, job.spec.seed))
    network.classifier.load_state_dict({"weight": head, "bias": torch.zeros(len(classes))})
    theirs = losses_of_steps(network, lambda rows: network(**collated(rows, weights, classes)).loss, tagged())
    assert job.step_curves["train/loss"] == pytest.approx(theirs, rel=WITHIN)
