"""Training only ResNet-18's last layer: a whole onnxfit job, against a hand-written loop with a frozen trunk.

onnxfit's time has everything in it, from reading the model to checking the result in onnxruntime. The loop's has only
its steps. They take turns, on one thread, and their losses must agree.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from _harness import run_job
from _machine import processor
from _real_models import ResNet18
from torch.nn import functional

RATE = 1e-3


def torch_loop(data, epochs):
    """Its seconds, and each epoch's mean loss. No gradient is computed for the trunk."""
    network = ResNet18().network().requires_grad_(False)
    optimizer = torch.optim.Adam(network.fc.requires_grad_().parameters(), RATE)
    images, targets = (torch.from_numpy(data[name]).split(ResNet18.batch) for name in ("image", "target"))
    start, losses = time.perf_counter(), []
    for _ in range(epochs):
        for image, target in zip(images, targets, strict=True):
            loss = functional.cross_entropy(network(image), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return time.perf_counter() - start, np.reshape(losses, (epochs, -1)).mean(axis=1)


def onnxfit_job(model, data, epochs, folder):
    spec = {
        "train": ["fc.*"],
        "losses": [{"kind": "cross_entropy"}],
        "optimizer": {"kind": "adam", "learning_rate": RATE},
        "schedule": {"kind": "constant", "warmup_steps": 0},
        "clip_norm": None,
        "shuffle": False,
    }
    run = run_job(model, data, folder, batch_size=ResNet18.batch, epochs=epochs, **spec)
    return time.perf_counter() - run.started, run.epoch_losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("batches", 16), ("epochs", 10), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    data = ResNet18().data(options.batches * ResNet18.batch, ResNet18.size)
    print(f"{processor()}, torch {torch.__version__}, one thread, {options.rounds} rounds")
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        model = ResNet18().export(Path(folder))
        for _ in range(options.rounds):
            torch.set_num_threads(1)
            theirs, expected = torch_loop(data, options.epochs)
            ours, losses = onnxfit_job(model, data, options.epochs, Path(folder))
            np.testing.assert_allclose(losses, expected, rtol=1e-3)
            seconds.append((theirs, ours))
    (theirs, ours), ratios = np.median(seconds, axis=0), np.divide(*np.transpose(seconds))
    print(
        f"{len(data['image'])} images of {ResNet18.size} px, {options.epochs} epochs: the loop {theirs:.1f} s, "
        f"onnxfit {ours:.1f} s: {np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
    )


if __name__ == "__main__":
    main()
