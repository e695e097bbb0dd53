"""MiniLM learns from pairs of Banking77's questions with the same intent, beside sentence-transformers' trainer.

`python -m benchmarks.text retrieval FOLDER`, which holds `banking77-train.csv` and `banking77-test.csv`. The first
three test questions of each intent are known. The score is how often each other one's nearest known one has its intent.
"""

import csv
import random
from collections import defaultdict

from benchmarks.text.race import onnx_folder, options_of, race, report

_KNOWN_OF_EACH = 3


def main():
    options = options_of(__doc__, "retrieval", rows=2000, peer_rate=6.8e-5)
    pairs = random.Random(0).sample(paired(by_intent(options.data / "banking77-train.csv")), options.rows)
    data = options.folder / "pairs.csv"
    with data.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("anchor", "positive"), *(pair.values() for pair in pairs)])

    ours, theirs = race(data, pairs, [], "benchmarks.text.with_sentence_transformers", options)

    from transformers import AutoModel

    from benchmarks.text.scoring import in_onnxruntime, in_torch

    test, output = by_intent(options.data / "banking77-test.csv"), "last_hidden_state"
    print(
        f"The published model scores {accuracy(in_onnxruntime(onnx_folder() / 'onnx/model.onnx', output), test):.3f}.\n"
    )
    our_score = accuracy(in_onnxruntime(ours.path, output), test)
    their_score = accuracy(in_torch(AutoModel.from_pretrained(theirs.path), output), test)
    return report("accuracy", "sentence-transformers", (our_score, ours.cost), (their_score, theirs.cost))


def by_intent(path):
    questions = defaultdict(list)
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            questions[row["category"]].append(row["text"])
    return list(questions.values())


def paired(groups):
    """Pair each question with the one before it in its group."""
    return [{"anchor": text, "positive": texts[at - 1]} for texts in groups for at, text in enumerate(texts)]


def accuracy(encode, groups):
    """`encode` gives a vector for each token of a batch."""
    import numpy as np

    from benchmarks.text.scoring import batches

    texts = sorted({text for group in groups for text in group}, key=len)  # so that batches need little padding
    sums = np.concatenate([np.einsum("rtf,rt->rf", encode(each), each["attention_mask"]) for each in batches(texts)])
    vector_of = dict(zip(texts, sums / np.linalg.norm(sums, axis=1, keepdims=True), strict=True))
    vectors = np.stack([vector_of[text] for group in groups for text in group])
    intents = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    is_known = np.concatenate([np.arange(len(group)) < _KNOWN_OF_EACH for group in groups])
    nearest = (vectors[~is_known] @ vectors[is_known].T).argmax(axis=1)
    return float(np.mean(intents[is_known][nearest] == intents[~is_known]))
