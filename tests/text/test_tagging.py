"""Words with tags: where the labels go, which classes they are, and how entities are scored."""

import json

import numpy as np
import pytest
from onnx import helper
from tokenizers import Tokenizer, models, pre_tokenizers

from onnxfit.data.tokens import Tokenizer as StoredTokenizer
from onnxfit.errors import InvalidSpec
from onnxfit.training.evaluation.entities import entities
from tests.jobs import predict
from tests.text import tiny
from tests.text.tiny import encoder, first_batch, give, jsonl, plan_of, scorer

ROWS = [
    {"tokens": ["w1xx", "w2", "w3x"], "ner_tags": ["B-PER", "I-PER", "O"]},
    {"tokens": ["w4", "w5"], "ner_tags": ["O", "B-LOC"]},
]
RATE = {"optimizer": {"learning_rate": 0.05}, "epochs": 1}
_ = -100


def named(model, classes):
    helper.set_model_props(model, {"onnxfit.classes": json.dumps({"logits": classes})})
    return model


def test_each_words_first_token_gets_its_tag(bench):
    plan = plan_of(bench, encoder(), jsonl(ROWS), head={}, **RATE)

    assert plan.spec.classes == ["B-LOC", "B-PER", "I-PER", "O"]
    assert first_batch(plan).targets[0].tolist() == [[_, 1, _, _, 2, 3, _, _], [_, 3, 0, _, _, _, _, _]]


@pytest.mark.parametrize("tags", [[["B-PER", "I-PER", "O"], ["O", "B-LOC"]], [[1, 2, 0], [0, 3]]])
def test_a_tagger_keeps_the_order_of_its_own_classes(bench, tags):
    model = named(scorer(4, per_token=True), ["O", "B-PER", "I-PER", "B-LOC"])
    rows = [row | {"ner_tags": each} for row, each in zip(ROWS, tags, strict=True)]

    plan = plan_of(bench, model, jsonl(rows), **RATE)

    assert first_batch(plan).targets[0].tolist() == [[_, 1, _, _, 2, 0, _, _], [_, 0, 3, _, _, _, _, _]]
    assert "entity_f1" in plan.reported


def test_a_validation_dataset_with_fewer_tags_has_the_same_classes(bench):
    held = {"dataset_id": bench.dataset_id(jsonl(ROWS[1:] * 2))}

    validation = plan_of(bench, encoder(), jsonl(ROWS), head={}, validation=held, **RATE).validation

    assert validation.batch(validation.take(np.array([0]))).targets[0].tolist() == [[_, 3, 0, _]]


def test_a_byte_level_tokenizer_gets_the_space_before_each_word(tmp_path):
    made = Tokenizer(models.WordLevel({"?": 0, "a": 1, "Ġa": 2}, unk_token="?"))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.save(str(tmp_path / "tokenizer.json"))

    ((encoding, _),) = StoredTokenizer(tmp_path / "tokenizer.json").of_words([["a", "a"]], None)

    assert encoding.ids == [2, 2]


def sentences(seed, count):
    """The words w0 to w3 are people, and two in a row are one."""
    generator = np.random.default_rng(seed)
    for _ in range(count):
        words = tiny.sentence(generator).split()
        tags = ["B-PER" if word in tiny.WORDS[:4] else "I-PER" if word in tiny.WORDS[4:7] else "O" for word in words]
        yield {"words": words, "tags": tags}


def test_the_reported_f1_is_that_of_the_returned_file(bench):
    rows = list(sentences(0, 60))
    job = bench.train(encoder(), jsonl(rows), head={}, **RATE | {"epochs": 6})

    right = total = 0
    for row in rows:
        ids = np.array([tiny.tokenizer().encode(" ".join(row["words"])).ids])
        scores = predict(job.model, {"input_ids": ids, "attention_mask": np.ones_like(ids)}, "logits")[0, 1:-1]
        true, found = entities(row["tags"]), entities([job.spec.classes[at] for at in scores.argmax(1)])
        right, total = right + len(true & found), total + len(true) + len(found)
    assert 0 < 2 * right / total < 1
    assert job.result.after.entity_f1 == pytest.approx(2 * right / total)
    assert "'last_hidden_state'" in job.warnings["outputs_change"]


def test_with_no_settings_it_learns_and_the_result_retrains_as_it_is(bench):
    job = bench.train(encoder(), jsonl(sentences(0, 300)), head={})

    again = bench.train(job.model, jsonl(sentences(1, 50)), **RATE)

    assert again.result.before.entity_f1 > 0.95


def test_a_frozen_encoder_keeps_its_output_and_is_not_warned_of(bench):
    checked = bench.check(encoder(), jsonl(ROWS), head={}, freeze=["*"], **RATE)

    assert "outputs_change" not in [each.code for each in checked.warnings]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-A I-A O B-A B-A", {("A", 0, 2), ("A", 3, 4), ("A", 4, 5)}),
        ("I-A I-B O I-A B-A I-A", {("A", 0, 1), ("B", 1, 2), ("A", 3, 4), ("A", 4, 6)}),
        ("S-A B-a-b E-a-b I-a-b", {("A", 0, 1), ("a-b", 1, 3), ("a-b", 3, 4)}),
    ],
)
def test_entities_are_read_by_conlls_rules(tags, expected):
    assert entities(tags.split()) == expected


def test_words_past_the_cut_are_counted(bench):
    entry = {"tokens": {"kind": "words", "tags": "ner_tags", "max_length": 5}}

    warnings = {
        each.code: each.detail for each in bench.check(encoder(), jsonl(ROWS), head={}, preprocess=entry).warnings
    }

    assert warnings["words_dropped"].startswith("2 words are neither learned nor scored, the first in row 1.")


@pytest.mark.parametrize(
    ("model", "row", "spec", "said"),
    [
        (encoder(), {"tokens": ["w1"], "ner_tags": ["O", "O"]}, {"head": {}}, "row 3: there are 2 tags for 1 words"),
        (encoder(), {"tokens": ["w1"], "ner_tags": [None]}, {"head": {}}, "row 3: the tag None"),
        (encoder(), ROWS[0], {}, "Give it a new head"),
        (scorer(4, per_token=True), ROWS[0], {}, "does not name its classes"),
        (named(scorer(3, per_token=True), ["O", "B-PER", "I-PER"]), ROWS[0], {}, "row 2: the tag 'B-LOC' is not among"),
    ],
)
def test_what_cannot_be_tagged_is_refused_with_the_cause(bench, model, row, spec, said):
    with pytest.raises(InvalidSpec, match=said):
        bench.check(model, jsonl([*ROWS, row]), **spec)


def test_the_length_that_the_models_config_gives_comes_first(bench):
    give(bench, tokenizer_config={"model_max_length": 6})

    assert plan_of(bench, encoder(), jsonl(ROWS), head={}, **RATE).spec.preprocess["tokens"].max_length == 6
