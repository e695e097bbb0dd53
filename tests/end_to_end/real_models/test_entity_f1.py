"""A job's `entity_f1` is seqeval's, on tags in any order, well formed or not."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.models import model_of, node, value
from tests.text import tiny

pytestmark = pytest.mark.slow  # only that extra has seqeval

SCHEMES = {
    "IOB2": ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"],
    "IOB1": ["O", "I-PER", "I-LOC", "B-PER"],
    "IOBES": ["O", *(f"{mark}-{kind}" for mark in "BIES" for kind in ("PER", "LOC"))],
    "untyped": ["O", "B", "I"],
    "hyphenated": ["O", "B-creative-work", "I-creative-work", "B-creative-mind", "I-creative-mind", "I-work"],
}


def tagger(tags):
    """It gives the word `w3` the tag at position 3, so the words decide what it finds."""
    table = np.zeros((len(tiny.VOCABULARY), len(tags)), np.float32)
    table[[tiny.IDS[word] for word in tiny.WORDS[: len(tags)]], range(len(tags))] = 1
    inputs = [value(name, ["batch", "tokens"], TensorProto.INT64) for name in ("input_ids", "attention_mask")]
    nodes = [node("Gather", ["table", "input_ids"], ["logits"])]
    model = model_of(nodes, inputs, {"logits": ["batch", "tokens", len(tags)]}, {"table": table})
    helper.set_model_props(model, {"onnxfit.classes": json.dumps({"logits": tags})})
    return model


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("scheme", SCHEMES)
def test_entity_f1_is_seqevals_on_random_tags(bench, scheme, seed):
    from seqeval.metrics import f1_score

    tags, random = SCHEMES[scheme], np.random.default_rng(seed)
    true = [random.integers(len(tags), size=length) for length in random.integers(1, 12, size=300)]
    found = [np.where(random.random(len(row)) < 0.3, random.integers(len(tags), size=len(row)), row) for row in true]
    # An `x` adds a token to its word, whose scores must not count.
    words = [[f"w{at}" + "x" * random.integers(3) for at in row] for row in found]
    true, found = ([[tags[at] for at in row] for row in rows] for rows in (true, found))
    tiny.give(bench, tokenizer=tiny.tokenizer().to_str())

    data = tiny.jsonl({"words": each, "tags": its_tags} for each, its_tags in zip(words, true, strict=True))
    job = bench.train(tagger(tags), data, optimizer={"learning_rate": 0.01}, max_steps=1)

    assert job.result.before["entity_f1"] == pytest.approx(f1_score(true, found), rel=1e-9)
