"""LoRA on a 4-bit decoder: its loss on unseen text, and the job's peak memory beside that of the float file's job."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.quantised import models

LORA, LAST_LAYER = {"match": ["node_linear*"]}, ["node_linear_210*"]  # which the float file ties to its table
TOKENS, ROWS, HELD_OUT = 64, 240, 32


def decoder(text, folder):
    """`text` is any file of text. Each job has a process of its own, whose peak is measured."""
    _in_a_process("prepare", text, folder)
    peaks = {
        way: _in_a_process(way, text, folder)
        for way in ("float, merged", "float, nodes", "4 bits, merged", "4 bits, nodes")
    }
    print("Peak memory: " + "; ".join(f"{way} {peak:.0f} MiB" for way, peak in peaks.items()))
    return all(peaks[f"4 bits, {lora}"] < peaks[f"float, {lora}"] for lora in ("merged", "nodes"))


def _in_a_process(part, text, folder):
    """A child's peak starts at its parent's, which is why this process loads no model."""
    child = subprocess.Popen([sys.executable, "-m", __name__, part, text, folder])
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"The part {part!r} failed.")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _job(way, text, folder):
    from tokenizers import Tokenizer

    from benchmarks._harness import run_job

    lines = text.read_text().splitlines()
    some = "\n".join(np.random.default_rng(0).permutation(lines)[:3000])
    ids = (
        Tokenizer.from_file(str(models.download(models.SmolLM2.repository, "tokenizer.json", folder))).encode(some).ids
    )
    rows = np.reshape(ids[: (ROWS + HELD_OUT) * (TOKENS + 1)], (-1, TOKENS + 1))
    data = {"input_ids": rows[:, :-1], "attention_mask": np.ones_like(rows[:, 1:]), "target": rows[:, 1:]}
    spec = {
        "lora": LORA | {"merge": way.endswith("merged")},
        "freeze": LAST_LAYER,
        "losses": [{"kind": "cross_entropy", "output": "logits"}],
        "absent_classes": "forget",
        "optimizer": {"learning_rate": 1e-3},
        "validation": {"fraction": HELD_OUT / len(rows)},
    }
    model = models.decoder(folder)[way.startswith("4 bits")]
    result = run_job(model, data, folder, threads=2, epochs=1, batch_size=4, **spec).result
    print(f"{way}: the loss on unseen text went from {result.before.loss:.3f} to {result.after.loss:.3f}", flush=True)
    if not result.improved:
        sys.exit(1)


if __name__ == "__main__":
    if sys.argv[1] == "prepare":
        models.decoder(Path(sys.argv[3]))
    else:
        _job(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
