"""Make MiniLM a classifier, from a table of raw text and labels."""

import argparse
import sys
import time
from pathlib import Path

from _service import service
from huggingface_hub import hf_hub_download

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def published(name: str) -> bytes:
    return Path(hf_hub_download(REPOSITORY, name)).read_bytes()


def main(options: argparse.Namespace) -> None:
    encoder, tokenizer = published("onnx/model.onnx"), published("tokenizer.json")
    with service() as client:
        dataset = client.upload_dataset(options.table)
        print(f"{dataset.rows:,} rows, with the columns {[column.name for column in dataset.columns]}")
        model, start = client.upload_model(encoder, tokenizer=tokenizer), time.monotonic()
        fitted = client.fit(
            model,
            dataset,
            preprocess={options.text: {"kind": "text", "max_length": options.max_length}},
            target=options.label,
            head={},
            optimizer={"learning_rate": options.rate},
            schedule={"kind": "linear"},
            epochs=options.epochs,
            validation={"fraction": 0.2},
            compile=options.compile,
        )
        seconds = time.monotonic() - start

    options.out.mkdir(parents=True, exist_ok=True)
    fitted.save(options.out / "classifier.onnx")
    (options.out / "tokenizer.json").write_bytes(tokenizer)
    for warning in fitted.warnings:
        print(f"Warning: {warning.detail}")
    print(f"Validation accuracy  {fitted.after['accuracy']:.4f}, after {seconds:.0f} s")
    print(f"The output `logits` of {options.out / 'classifier.onnx'} scores the classes {fitted.job.spec.classes}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("table", type=Path, help="CSV, TSV, Parquet, a workbook or JSON Lines")
    parser.add_argument("--text", default="text", help="the column of text")
    parser.add_argument("--label", default="label", help="the column of labels")
    parser.add_argument("--max-length", type=int, default=48, help="in tokens; longer rows are cut")
    parser.add_argument("--rate", type=float, default=1e-4, help="the learning rate at the start")
    parser.add_argument("--epochs", type=int, default=1, help="passes over the table")
    parser.add_argument("--compile", choices=["auto", "on", "off"], default="auto", help="whether to compile the step")
    parser.add_argument("--out", type=Path, default=Path("out/text_classifier"), help="folder for the files")
    try:
        main(parser.parse_args())
    except OSError as error:
        sys.exit(str(error))
