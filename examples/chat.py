"""Teach SmolLM2 to answer as your chats do, with LoRA, and compare its answers before and after."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from _service import service
from huggingface_hub import snapshot_download

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def exported(folder: Path) -> Path:
    """Export the published model with onnxruntime-genai, unless an earlier run has."""
    if not (folder / "genai_config.json").exists():
        weights = snapshot_download(REPOSITORY, allow_patterns=["*.json", "model.safetensors"])
        options = ["-i", weights, "-o", str(folder), "-p", "fp32", "-e", "cpu", "-c", str(folder / "cache")]
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *options]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(f"The export needs the packages onnxruntime-genai and transformers. It failed:\n{done.stderr}")
    return folder


def main(options: argparse.Namespace) -> None:
    options.out.mkdir(parents=True, exist_ok=True)
    model = options.model or exported(options.out / "original")
    with service() as client:
        dataset = client.upload_dataset(options.chats)
        print(f"{dataset.rows:,} rows, with the columns {[column.name for column in dataset.columns]}")
        start = time.monotonic()
        fitted = client.fit(model, dataset, lora={}, epochs=options.epochs)
        seconds = time.monotonic() - start

    path = fitted.save(options.out / "model.onnx")
    for warning in fitted.warnings:
        print(f"Warning: {warning.detail}")
    for answer in fitted.result.answers or ():
        print(f"\n{answer.prompt}\nIn the data: {answer.reference}\nBefore: {answer.before}\nAfter: {answer.after}")
    assert fitted.before
    print(f"\nLoss on the answers  {fitted.before['loss']:.3f} to {fitted.after['loss']:.3f}, after {seconds:.0f} s")
    print(f"{path} takes the place of the ONNX file in {model}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("chats", type=Path, help="JSON Lines with `messages`, or with `prompt` and `completion`")
    parser.add_argument("--model", type=Path, help="another decoder's folder, with its tokenizer and chat template")
    parser.add_argument("--epochs", type=int, help="passes over the chats; if not given, the job chooses")
    parser.add_argument("--out", type=Path, default=Path("out/chat"), help="folder for the files")
    try:
        main(parser.parse_args())
    except OSError as error:
        sys.exit(str(error))
