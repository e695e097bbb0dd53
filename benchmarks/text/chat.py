"""SmolLM2-135M-Instruct learns to name the intents of Banking77's questions with LoRA, beside TRL's SFTTrainer.

`python -m benchmarks.text chat FOLDER`, which holds `banking77-train.csv` and `banking77-test.csv`. The score is the
loss on the answers to test questions. The peer gets onnxfit's rows, rank, epochs, batch and rate.
"""

import argparse
import csv
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks._machine import processor
from benchmarks.text.cost import measured

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEST_ROWS, MOST = 150, {"loss": 1.02, "time": 1.0, "memory": 1.2}  # times the peer's
_ROOT = Path(__file__).parents[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the data's files")
    parser.add_argument("--rows", type=int, default=100, help="train and validate on a sample of so many")
    parser.add_argument("--repeat", type=int, default=1, help="ask each question so many times over, for long rows")
    parser.add_argument("--export", type=Path, help="a folder with model.onnx; by default, onnxruntime-genai makes one")
    parser.add_argument("--peer-rate", type=float, default=4.8e-4, help="by default, the one that onnxfit takes")
    parser.add_argument("--folder", type=Path, default=Path("out/text/chat"), help="keeps the data and the models")
    options, flags = parser.parse_known_args()  # any others are for `onnxfit train`
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ONNXFIT_")}
    variables |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    pretrained = snapshot_download(REPOSITORY, allow_patterns=["*.json", "model.safetensors"])
    model = as_a_repository(options.export or export(pretrained, folder / "export", variables), folder / "model")
    rows = chats(options.data / "banking77-train.csv", options.rows, options.repeat)
    data, ours = write_lines(folder / "chats.jsonl", rows), folder / "retrained.onnx"
    ours.unlink(missing_ok=True)
    command = [sys.executable, "-m", "onnxfit", "train", model, data, "--lora", *flags, "--json", "-o", ours]
    our_cost, job = measured(command, env=variables)
    (folder / "job.json").write_text(job)

    command = [sys.executable, "-m", "benchmarks.text.choices", folder / "job.json", model, data]
    chosen, spec = json.loads(subprocess.check_output(command, cwd=_ROOT, env=variables)), json.loads(job)["spec"]
    for part in ("training", "validation"):
        write_lines(folder / f"{part}.jsonl", [rows[row] for row in chosen[part]])
    recipe = {name: spec["lora"][name] for name in ("rank", "alpha")} | {"rate": options.peer_rate}
    recipe |= {"batch_size": spec["batch_size"], "accumulation": spec["accumulation"], "epochs": chosen["epochs"]}
    command = [sys.executable, "-m", "benchmarks.text.with_trl", pretrained, folder, json.dumps(recipe)]
    their_cost, _ = measured(command, cwd=_ROOT, env=variables)

    print(
        f"{processor()}\n{len(chosen['training'])} rows train and {len(chosen['validation'])} validate, for "
        f"{chosen['epochs']:g} epochs in steps of {chosen['batch_size']} rows. onnxfit's rate is "
        f"{spec['optimizer']['learning_rate']:g}, and the peer's {options.peer_rate:g}.\n"
    )
    test = tokenised(chats(options.data / "banking77-test.csv", TEST_ROWS // options.repeat + 1, options.repeat))
    return report((loss_of_file(ours, test), our_cost), (loss_in_torch(folder / "trl", test), their_cost))


def export(pretrained, folder, variables):
    if not (folder / "genai_config.json").exists():
        options = ["-i", pretrained, "-o", folder, "-p", "fp32", "-e", "cpu", "-c", folder.with_name("export-cache")]
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *options]
        subprocess.run(command, env=variables, check=True, capture_output=True)
    return folder


def as_a_repository(exported, folder):
    """Lay the files out as on Hugging Face. Another process joins them, since this one's pages must not count."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(exported, folder, ignore=shutil.ignore_patterns("*.onnx*"))
    (folder / "onnx").mkdir()
    joining = "import onnx, sys; onnx.save(onnx.load(sys.argv[1]), sys.argv[2])"
    subprocess.run([sys.executable, "-c", joining, exported / "model.onnx", folder / "onnx/model.onnx"], check=True)
    return folder


def chats(path, count, repeat):
    with path.open(newline="", encoding="utf-8") as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), count)
    return [
        {
            "prompt": [{"role": "user", "content": " ".join([row["text"]] * repeat)}],
            "completion": [{"role": "assistant", "content": row["category"].replace("_", " ")}],
        }
        for row in rows
    ]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tokenised(rows):
    """Each chat's tokens by transformers, with the length of its prompt."""
    from transformers import AutoTokenizer

    render = AutoTokenizer.from_pretrained(REPOSITORY).apply_chat_template
    return [
        (
            render(row["prompt"] + row["completion"])["input_ids"],
            len(render(row["prompt"], add_generation_prompt=True)["input_ids"]),
        )
        for row in rows
    ]


def loss_of_file(path, test):
    import numpy as np
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    cache = {name: np.zeros((1, 3, 0, 64), np.float32) for name in names if name.startswith("past")}

    def logits(ids):
        feeds = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "position_ids": [list(range(len(ids)))]}
        feeds = {name: np.array(values) for name, values in feeds.items() if name in names}
        return session.run(["logits"], feeds | cache)[0][0]

    return mean_loss(logits, test)


def loss_in_torch(path, test):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(path).requires_grad_(False)
    return mean_loss(lambda ids: model(torch.tensor([ids])).logits[0], test)


def mean_loss(logits, test):
    import torch

    scores = torch.cat([torch.as_tensor(logits(ids))[prompt - 1 : -1].clone() for ids, prompt in test])
    labels = torch.tensor([token for ids, prompt in test for token in ids[prompt:]])
    return torch.nn.functional.cross_entropy(scores, labels).item()


def report(ours, theirs):
    """Print the table, from each side's loss and `Cost`. Returns a text that names the missed targets, if any."""
    figures = {
        tool: {"loss": loss, "time": cost.seconds, "memory": cost.peak_mib}
        for tool, (loss, cost) in {"TRL": theirs, "onnxfit": ours}.items()
    }
    ratios = {name: figures["onnxfit"][name] / figures["TRL"][name] for name in MOST}
    print("| tool | test loss | time | peak memory |\n" + "| --- " * 4 + "|")
    for tool, each in figures.items():
        print(f"| {tool} | {each['loss']:.3f} | {each['time']:.0f} s | {each['memory']:.0f} MiB |")
    print("| onnxfit over TRL | " + " | ".join(f"{ratio:.2f}" for ratio in ratios.values()) + " |")
    missed = [name for name, ratio in ratios.items() if ratio > MOST[name]]
    return f"Missed: {', '.join(missed)}." if missed else None
