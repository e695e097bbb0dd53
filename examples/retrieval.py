"""Teaches MiniLM a shop's own names for its products, from made-up pairs of a question and the page that answers it."""

import argparse
import csv
import itertools
from pathlib import Path

from _service import service
from huggingface_hub import snapshot_download

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
PRODUCTS = {
    "Juno": "kettle",
    "Orca": "vacuum",
    "Maple": "printer",
    "Comet": "bicycle",
    "Tango": "lamp",
    "Delta": "oven",
}
TOPICS = {"clean": "Cleaning", "return": "Refunds", "fix": "Repairs", "set up": "First steps", "store": "Storage"}
QUESTIONS = ["How do I {} my {}?", "Can I {} the {}?", "help me {} a {}", "I want to {} this {}", "{} {}"]


def write_pairs(path: Path) -> None:
    """The other pages in its batch are each question's negatives, so the table needs none."""
    rows = [
        (question.format(action, name), f"{topic}: your {product}")
        for question, (name, product), (action, topic) in itertools.product(QUESTIONS, PRODUCTS.items(), TOPICS.items())
    ]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("query", "passage"), *rows])


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    write_pairs(out / "pairs.csv")
    folder = snapshot_download(REPOSITORY, allow_patterns=["*.json", "onnx/model.onnx"])

    with service() as client:
        fitted = client.fit(
            folder,
            out / "pairs.csv",
            losses=[{"pooling": "mean"}],  # as its callers do; this folder has no config that says so
            optimizer={"learning_rate": 1e-4},
            epochs=4,
            validation={"fraction": 0.2},
        )
    fitted.save(out / "encoder.onnx")

    print("How the held-out questions find their pages, before and after:")
    for metric in ("recall_at_1", "mrr", "ndcg_at_10"):
        print(f"  {metric}  {fitted.before[metric]:.3f} {fitted.after[metric]:.3f}")
    print(f"{out / 'encoder.onnx'} has the same inputs and outputs as the published file.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/retrieval"), help="folder (default: %(default)s)")
    main(parser.parse_args().out)
