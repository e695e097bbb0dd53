"""Peak resident memory of a whole onnxfit job, against training the same network in plain torch.

Each runs in a fresh process, with Adam, on the same batches and one thread. The job includes the upload's checks, both
comparisons with onnxruntime, a checkpoint and the written file. MiniLM is also trained with LoRA. Needs the `slow`
extra. Arguments name the models.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

NAMES, STEPS, RATE = ("all-MiniLM-L6-v2", "ResNet-18", "distilgpt2"), 3, 1e-5
LORA_MATRICES = {"all-MiniLM-L6-v2": ["*.query.MatMul", "*.value.MatMul"]}


def export(model, data, folder):
    model.export(folder)


def plain_torch(model, data, folder):
    import torch

    torch.set_num_threads(1)
    network = model.network()
    optimizer = torch.optim.Adam(network.parameters(), RATE)
    for step in range(STEPS):
        batch = {name: torch.from_numpy(column).split(model.batch)[step] for name, column in data.items()}
        optimizer.zero_grad()
        model.torch_loss(network, **batch).backward()
        optimizer.step()


def whole_job(model, data, folder, **more):
    from _harness import run_job

    losses, optimizer = [{"kind": model.loss, "output": model.output}], {"kind": "adam", "learning_rate": RATE}
    spec = {"epochs": 1, "batch_size": model.batch, "shuffle": False, "compile": "off", **more}
    assert run_job(folder / "model.onnx", data, folder, losses=losses, optimizer=optimizer, **spec).result


def lora_job(model, data, folder):
    whole_job(model, data, folder, lora={"match": LORA_MATRICES[model.name]})


def run_part(part, name, folder):
    from _real_models import MODELS

    model, parts = MODELS[name], {each.__name__: each for each in (export, plain_torch, whole_job, lora_job)}
    parts[part](model, model.data(STEPS * model.batch, model.size), Path(folder))


def peak_mib(part, name, folder):
    """A child's peak starts at its parent's, which is why this process imports nothing large."""
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, __file__, "--part", part.__name__, name, folder]
        child = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{part.__name__} failed on {name}:\n{log.read()}")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main(names):
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            _, peer, own = (peak_mib(part, name, folder) for part in (export, plain_torch, whole_job))
            adapted = peak_mib(lora_job, name, folder) if name in LORA_MATRICES else None
        print(f"{name:18} plain torch {peer:5.0f} MiB, onnxfit {own:5.0f} MiB: {own / peer:.2f}x", flush=True)
        if adapted:
            print(f"{name:18} with LoRA {adapted:5.0f} MiB: {adapted / own:.2f}x of full training", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--part"]:
        run_part(*sys.argv[2:])
    else:
        main(sys.argv[1:] or NAMES)
