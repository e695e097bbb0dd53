"""MiniLM gets a new head for the entities of WNUT 17, beside transformers' `Trainer`.

`python -m benchmarks.text tagging FOLDER`, which holds `wnut17-train.conll` and `wnut17-dev.conll`. The score is
seqeval's entity F1 on the second, which neither tool sees.
"""

import json
import random
from itertools import groupby

from benchmarks.text.race import options_of, race, report


def main():
    options = options_of(__doc__, "tagging", rows=None, peer_rate=1e-4)
    data = options.data.resolve() / "wnut17-train.conll"
    rows = sentences(data)
    if options.rows:
        rows, data = random.Random(0).sample(rows, options.rows), options.folder / "sample.conll"
        blocks = ("\n".join(map("\t".join, zip(row["words"], row["tags"], strict=True))) for row in rows)
        data.write_text("\n\n".join(blocks), encoding="utf-8")

    ours, theirs = race(data, rows, ["--new-head"], "benchmarks.text.with_transformers", options)

    import onnx
    from transformers import AutoModelForTokenClassification

    from benchmarks.text.scoring import in_onnxruntime, in_torch

    test = sentences(options.data / "wnut17-dev.conll")
    metadata = {entry.key: entry.value for entry in onnx.load(ours.path).metadata_props}
    our_score = entity_f1(in_onnxruntime(ours.path, "logits"), json.loads(metadata["onnxfit.classes"])["logits"], test)
    network = AutoModelForTokenClassification.from_pretrained(theirs.path)
    their_score = entity_f1(in_torch(network, "logits"), network.config.id2label, test)
    return report("entity F1", "transformers", (our_score, ours.cost), (their_score, theirs.cost))


def sentences(path):
    lines = [line.split("\t") if line.strip() else None for line in path.read_text(encoding="utf-8").split("\n")]
    blocks = [list(block) for has_words, block in groupby(lines, bool) if has_words]
    return [{"words": [word for word, _ in block], "tags": [tag for _, tag in block]} for block in blocks]


def entity_f1(logits_of, tags, test):
    """A word has the tag of its first token. One with no token, such as a lone control character, has `O`."""
    from seqeval.metrics import f1_score

    from benchmarks.text.scoring import batches

    guessed, rows = [], iter(test)
    for batch in batches([row["words"] for row in test], is_split_into_words=True):
        for at, classes in enumerate(logits_of(batch).argmax(axis=-1).tolist()):
            spans = [batch.word_to_tokens(at, word) for word in range(len(next(rows)["words"]))]
            guessed.append([tags[classes[span.start]] if span else "O" for span in spans])
    return f1_score([row["tags"] for row in test], guessed)
