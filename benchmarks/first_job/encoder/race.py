"""Lets onnxfit and `transformers` take turns at fine-tuning a text classifier, and compares their losses."""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks._service import serving
from benchmarks.first_job.comparison import Comparison
from onnxfit import Client
from onnxfit.planning.head.replace import fresh_rows
from onnxfit.random_streams import Stream, generator

_ROOT = Path(__file__).parents[3]
_AS_ONNX, _AS_TORCH = "Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
_RATE, _EPOCHS = 5e-5, 1
_SEED, _BATCH_SIZE, _MAX_LENGTH, _FEATURES = 0, 32, 128, 384  # the defaults of onnxfit and of the model's files
_TOLERANCE = 1e-3


def race(title, texts, folder, rounds, training_rows=1280, validation_rows=256):
    """`texts` has pairs of a text and its label, of which a random sample is used."""
    picked = [texts[row] for row in np.random.default_rng(0).permutation(len(texts))]
    assert len(picked) >= training_rows + validation_rows, f"There are only {len(picked)} rows."
    recipe = _write_files(picked[:training_rows], picked[-validation_rows:], folder)
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(_run_onnxfit(recipe, folder))
        theirs.append(_run_transformers(folder))
        for curve in ("train", "validation"):
            np.testing.assert_allclose(ours[-1][curve], theirs[-1][curve], _TOLERANCE, err_msg=f"the {curve} loss")
    losses = [run["validation"][-1] for run in (ours[-1], theirs[-1])]
    note = f"losses {losses[0]:.4f} and {losses[1]:.4f}; {_describe_padding(recipe, picked[:training_rows])}"
    times = [run["seconds"] for run in ours], [run["seconds"] for run in theirs]
    return Comparison(title, "transformers", *times, note)


def _write_files(training, validation, folder):
    """Write the tables, and the recipe that lets the peer repeat onnxfit's random choices."""
    for name, rows in (("training", training), ("validation", validation)):
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
    classes = sorted({label for _, label in training})
    hf_hub_download(_AS_TORCH, "config.json")
    orders = [generator(_SEED, Stream.EPOCH_ORDER, 1 + epoch).permutation(len(training)) for epoch in range(_EPOCHS)]
    recipe = {
        "onnx": hf_hub_download(_AS_ONNX, "onnx/model.onnx"),
        "encoder": str(Path(hf_hub_download(_AS_TORCH, "model.safetensors")).parent),
        "tokenizer": hf_hub_download(_AS_ONNX, "tokenizer.json"),
        "training": str(folder / "training.csv"),
        "validation": str(folder / "validation.csv"),
        "classes": classes,
        "head": fresh_rows(len(classes), _FEATURES, _SEED).tolist(),
        "orders": [order.tolist() for order in orders],
        "rate": _RATE,
        "batch_size": _BATCH_SIZE,
        "max_length": _MAX_LENGTH,
    }
    (folder / "recipe.json").write_text(json.dumps(recipe))
    return recipe


def _run_onnxfit(recipe, folder):
    with (
        tempfile.TemporaryDirectory(dir=folder) as name,
        serving(Path(name), cache_dir=Path(name, "cache")) as service,
        Client(f"http://127.0.0.1:{service.port}", progress=False) as client,
    ):
        os.sync()  # or the service's commits would wait for the benchmark's own files
        service.wait_until_idle()
        started = time.perf_counter()
        fitted = client.fit(
            recipe["onnx"],
            recipe["training"],
            validation_data=recipe["validation"],
            tokenizer=recipe["tokenizer"],
            target="label",
            head={},
            optimizer={"kind": "adamw", "learning_rate": _RATE},
            epochs=_EPOCHS,
        )
        seconds = time.perf_counter() - started
    # The last loss is that of the downloaded file, in onnxruntime.
    validation = [*fitted.curves["validation/loss"].value[:-1], fitted.after["loss"]]
    return {"seconds": seconds, "train": fitted.curves["train/loss"].value, "validation": validation}


def _run_transformers(folder):
    with tempfile.TemporaryDirectory(dir=folder) as name:
        command = [sys.executable, "-m", f"{__package__}.with_transformers", folder / "recipe.json", name]
        done = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def _describe_padding(recipe, training):
    tokenizer = Tokenizer.from_file(recipe["tokenizer"])
    tokenizer.no_padding()
    lengths = np.array([len(each) for each in tokenizer.encode_batch([text for text, _ in training])])
    longest = np.maximum.reduceat(lengths[recipe["orders"][0]], np.arange(0, len(lengths), _BATCH_SIZE))
    return f"a row has {lengths.mean():.0f} tokens, and the peer pads it to {longest.mean():.0f}"
