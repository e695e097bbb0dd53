"""Makes MiniLM a reranker, from a made-up table that says which passages answer each query."""

import argparse
import csv
import itertools
from pathlib import Path

from _service import service
from huggingface_hub import snapshot_download

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
THINGS = ["kettle", "printer", "bicycle", "lamp", "oven", "phone", "sofa", "camera", "watch", "tent", "drill", "piano"]
QUERIES_BY_PASSAGE = {
    "Refunds for a {}": ["return my {}", "money back for the {}", "I do not want this {}"],
    "Repairs of a {}": ["my {} is broken", "fix the {}", "this {} does not work"],
    "Delivery of a {}": ["where is my {}", "track the {}", "the {} has not arrived"],
}


def write_judgements(path: Path) -> None:
    """Each query has a row for every passage on its thing, and one of them answers it."""
    rows = [
        (query.format(thing), passage.format(thing), int(passage == answer))
        for thing, (answer, queries), passage in itertools.product(
            THINGS, QUERIES_BY_PASSAGE.items(), QUERIES_BY_PASSAGE
        )
        for query in queries
    ]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("query", "passage", "label"), *rows])


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    write_judgements(out / "judgements.csv")
    folder = snapshot_download(REPOSITORY, allow_patterns=["*.json", "onnx/model.onnx"])

    with service() as client:
        fitted = client.fit(
            folder,
            out / "judgements.csv",
            # A model that is a reranker already, with one score for a pair, needs neither of the next two.
            head={},
            preprocess={"query": {"kind": "text", "pair": "passage"}},
            optimizer={"learning_rate": 1e-4},
            batch_size=16,
            epochs=4,
            validation={"fraction": 0.2},
        )
    fitted.save(out / "reranker.onnx")

    print(
        "How it orders the passages of held-out queries. By chance, the right one would be first for a third of them."
    )
    for metric in ("recall_at_1", "mrr", "ndcg_at_10"):
        print(f"  {metric}  {fitted.after[metric]:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/reranker"), help="folder (default: %(default)s)")
    main(parser.parse_args().out)
