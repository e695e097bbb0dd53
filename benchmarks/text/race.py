"""Lets onnxfit and then a peer fine-tune MiniLM on the same rows, and compares their scores, time and memory."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks._machine import processor
from benchmarks.text.cost import Cost, measured

AS_ONNX, AS_TORCH = "Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
ALLOWED_GAP, MOST_TIME, MOST_MEMORY = 0.01, 1.0, 1.2
_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Finisher:
    """What a tool made, and what that cost."""

    path: Path
    cost: Cost


def options_of(description, name, rows, peer_rate):
    """Read the arguments that the parts on MiniLM share. The others are this part's defaults."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder with the data's files")
    parser.add_argument("--rows", type=int, default=rows, help="train and validate on a sample of so many")
    parser.add_argument("--peer-rate", type=float, default=peer_rate, help="by default, one that suits MiniLM")
    parser.add_argument("--folder", type=Path, default=Path("out/text", name), help="keeps the data and the models")
    options = parser.parse_args()
    options.folder = options.folder.resolve()
    options.folder.mkdir(parents=True, exist_ok=True)
    return options


def onnx_folder():
    return Path(snapshot_download(AS_ONNX, allow_patterns=["*.json", "onnx/model.onnx"]))


def torch_folder():
    return Path(snapshot_download(AS_TORCH, allow_patterns=["*.json", "vocab.txt", "model.safetensors"]))


def race(data, rows, flags, peer, options):
    """Run both commands, and return a `Finisher` for onnxfit and one for the peer.

    `data` is onnxfit's file, and `rows` has the same rows as dicts. `peer` is a module that takes a recipe's path.
    """
    folder, model = options.folder, onnx_folder()
    ours, theirs = folder / "retrained.onnx", folder / "peer"
    ours.unlink(missing_ok=True)
    shutil.rmtree(theirs, ignore_errors=True)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ONNXFIT_")}
    variables |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    command = [sys.executable, "-m", "onnxfit", "train", model, data, *flags, "--json", "-o", ours]
    our_cost, job = measured(command, env=variables)
    (folder / "job.json").write_text(job)

    command = [sys.executable, "-m", "benchmarks.text.choices", folder / "job.json", model, data]
    chosen = json.loads(subprocess.check_output(command, cwd=_ROOT, env=variables))
    assert chosen.pop("rows") == len(rows), "onnxfit has read other rows than the peer would get"
    recipe = chosen | {part: [rows[row] for row in chosen[part]] for part in ("training", "validation")}
    recipe |= {"model": str(torch_folder()), "rate": options.peer_rate, "output": str(theirs)}
    (folder / "recipe.json").write_text(json.dumps(recipe))
    their_cost, _ = measured([sys.executable, "-m", peer, folder / "recipe.json"], cwd=_ROOT, env=variables)

    print(
        f"{processor()}\n{len(recipe['training'])} rows train and {len(recipe['validation'])} validate, for "
        f"{recipe['epochs']:g} epochs in batches of {recipe['batch_size']}. onnxfit's rate is "
        f"{json.loads(job)['spec']['optimizer']['learning_rate']:g}, and the peer's {recipe['rate']:g}.\n"
    )
    return Finisher(ours, our_cost), Finisher(theirs, their_cost)


def report(measure, peer, ours, theirs):
    """Print the table, from each side's score and `Cost`. Returns a text that names the missed targets, if any."""
    (our_score, our_cost), (their_score, their_cost) = ours, theirs
    print(f"| tool | {measure} | time | over the peer's | peak memory | over the peer's |\n" + "| --- " * 6 + "|")
    for tool, (score, cost) in {peer: theirs, "onnxfit": ours}.items():
        time, memory = cost.seconds / their_cost.seconds, cost.peak_mib / their_cost.peak_mib
        print(f"| {tool} | {score:.3f} | {cost.seconds:.0f} s | {time:.2f} | {cost.peak_mib:.0f} MiB | {memory:.2f} |")
    is_missed = {
        measure: our_score < their_score - ALLOWED_GAP,
        "time": our_cost.seconds > MOST_TIME * their_cost.seconds,
        "memory": our_cost.peak_mib > MOST_MEMORY * their_cost.peak_mib,
    }
    missed = [target for target, missed in is_missed.items() if missed]
    return f"Missed: {', '.join(missed)}." if missed else None
