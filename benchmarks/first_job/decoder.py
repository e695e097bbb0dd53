"""The time to the first step of GPT-2 (500 MB) with LoRA and a given rate, beside a PEFT script.

onnxfit's time runs from the first byte of the upload, on a ready service with an empty cache, until it reports the
step. The peer's runs from the start of its process until it prints that step's loss. Both begin with the raw text of
the same rows. Needs the `slow` extra.
"""

import csv
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

from benchmarks._service import serving
from benchmarks.first_job.comparison import Comparison

ROWS, FEWEST_WORDS = 500, 20
SETTINGS = {"batch_size": 8, "max_length": 128, "rank": 8, "alpha": 16, "rate": 2e-4}
SPEC = {
    "preprocess": {"text": {"kind": "text", "max_length": SETTINGS["max_length"]}},
    "lora": {"match": ["*.c_attn.weight"], "rank": SETTINGS["rank"], "alpha": SETTINGS["alpha"]},
    "optimizer": {"kind": "adamw", "learning_rate": SETTINGS["rate"]},
    "batch_size": SETTINGS["batch_size"],
    "epochs": 1,
    "shuffle": False,  # so that the first batch is the peer's
}
POLL_SECONDS = 0.05


def comparisons(folder, rounds):
    if not (folder / "text.csv").exists():
        prepare(folder)
    seconds, peer_seconds = [], []
    for _ in range(rounds):
        took, loss = first_step(folder)
        peer_took, peer_loss = first_step_of_peft(folder)
        assert math.isclose(loss, peer_loss, rel_tol=1e-4), f"The first losses differ: {loss} and {peer_loss}."
        seconds.append(took)
        peer_seconds.append(peer_took)
    work = "GPT-2 with LoRA, to the end of the first step"
    yield Comparison(work, "a PEFT script", seconds, peer_seconds, f"losses {loss:.5f} and {peer_loss:.5f}")


def prepare(folder):
    """Write the model in both forms, and rows of real text: paragraphs of Python's language reference."""
    import onnx
    from huggingface_hub import snapshot_download

    from benchmarks._real_models import GPT2

    wanted = ["config.json", "tokenizer*.json", "model.safetensors"]
    snapshot_download(GPT2.repository, allow_patterns=wanted, local_dir=folder / "pretrained")
    with TemporaryDirectory(dir=folder) as exported:
        onnx.save(onnx.load(GPT2().export(Path(exported))), folder / "model.onnx")  # as one file, like published ones
    paragraphs = (paragraph.split() for topic in topics.values() for paragraph in topic.split("\n\n"))
    texts = dict.fromkeys(" ".join(words) for words in paragraphs if len(words) >= FEWEST_WORDS)
    with (folder / "text.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([text] for text in ["text", *list(texts)[:ROWS]])


def first_step(folder):
    """Post the job to a new service. Returns the seconds until its first step is reported, and that step's loss."""
    with TemporaryDirectory(dir=folder) as own, serving(Path(own)) as service:
        service.wait_until_idle()
        started = time.perf_counter()
        with (folder / "model.onnx").open("rb") as model:
            files = {
                "model": ("model.onnx", model),
                "tokenizer": ("tokenizer.json", (folder / "pretrained" / "tokenizer.json").read_bytes()),
                "dataset": ("text.csv", (folder / "text.csv").read_bytes()),
            }
            answer = service.http.post("/jobs", data={"spec": json.dumps(SPEC)}, files=files)
        assert answer.is_success, answer.text
        job = answer.json()
        while not job["progress"]["step"]:
            assert job["status"] in ("queued", "running"), job["error"]
            time.sleep(POLL_SECONDS)
            job = service.job(job["id"])
        seconds = time.perf_counter() - started
        service.http.post(f"/jobs/{job['id']}/cancel").raise_for_status()
        curves = service.http.get(f"/jobs/{job['id']}/curves", params={"format": "csv", "per": "step"})
        first = next(csv.DictReader(curves.raise_for_status().text.splitlines()))
        return seconds, float(first["train/loss"])


def first_step_of_peft(folder):
    """Run the peer in a fresh process. Returns the seconds until it prints the first step's loss, and that loss."""
    script = Path(__file__).with_name("peft_script.py")
    command = [sys.executable, "-P", script, folder / "pretrained", folder / "text.csv", json.dumps(SETTINGS)]
    variables = os.environ | {"HF_HUB_OFFLINE": "1"}
    with (folder / "peer.log").open("w") as log:
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=variables) as peer:
            loss = peer.stdout.readline()
            seconds = time.perf_counter() - started
    assert peer.returncode == 0, (folder / "peer.log").read_text()
    return seconds, float(loss)
