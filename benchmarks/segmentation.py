"""A small U-Net learns the membranes of the ISBI 2012 challenge: whole onnxfit jobs, against a loop in plain torch.

All start from the same random weights, train on the same 24 images with the same flips, and are scored by this script
on the other 6, which no job sees. Times are the process's CPU time, on one thread. onnxfit's has everything in it, from
reading the zip to checking the result in onnxruntime. The loop's has decoding the images, and its steps.
"""

import argparse
import io
import json
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from _harness import run_job
from _machine import processor
from PIL import Image
from torch import nn
from torch.nn import functional

SIZE, BATCH, RATE, MEAN, STD = 128, 4, 3e-3, 0.5, 0.2
SCALING = {"kind": "image", "scale": 1 / 255, "mean": MEAN, "std": STD}
IMAGES = range(30)
HELD_OUT = IMAGES[24:]  # the images are slices of one block, so neighbours look alike


def block(inputs, outputs):
    layers = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths=(8, 16, 32)):
        super().__init__()
        self.down = nn.ModuleList(block(*pair) for pair in zip((1, *widths), widths, strict=False))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
        self.last = nn.Conv2d(widths[0], 1, 1)

    def forward(self, features):
        skips = []
        for layers in self.down[:-1]:
            skips.append(layers(features))
            features = functional.max_pool2d(skips[-1], 2)
        features = self.down[-1](features)
        for widen, layers in zip(self.widen, self.up, strict=True):
            features = layers(torch.cat([skips.pop(), widen(features)], 1))
        return self.last(features)


def network(seed):
    torch.manual_seed(seed)
    return UNet()


def read(archive, numbers):
    """These images as the model takes them, and their masks."""

    def resized(folder, how):
        files = (io.BytesIO(archive.read(f"{folder}/{number}.png")) for number in numbers)
        return np.stack([Image.open(file).convert("L").resize((SIZE, SIZE), how) for file in files])[:, None]

    images = np.float32((resized("image", Image.BILINEAR) / 255 - MEAN) / STD)
    return images, resized("label", Image.NEAREST) > 127


def torch_loop(archive, epochs, seed):
    """Train with the usual sum of cross-entropy and the batch's Dice, and return a function that gives logits."""
    images, masks = (torch.from_numpy(each).float() for each in read(archive, IMAGES[: HELD_OUT[0]]))
    model = network(seed)
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    for _ in range(epochs):
        pairs = torch.cat([images, masks], 1)[torch.randperm(len(images))]
        for axis in (2, 3):
            pairs = torch.where(torch.rand(len(pairs), 1, 1, 1) < 0.5, pairs.flip(axis), pairs)
        for batch in pairs.split(BATCH):
            logits, mask = model(batch[:, :1]), batch[:, 1:]
            found = logits.sigmoid()
            dice = 2 * (found * mask).sum() / (found.sum() + mask.sum())
            loss = functional.binary_cross_entropy_with_logits(logits, mask) + 1 - dice
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return lambda held: model(torch.from_numpy(held)).detach().numpy()


def write_files(archive, seed, folder):
    """Write the model and the zip of the training images."""
    torch.onnx.export(
        network(seed).eval(),
        (torch.zeros(2, 1, SIZE, SIZE),),
        folder / "unet.onnx",
        input_names=["image"],
        dynamic_shapes=({0: "batch"},),
        external_data=False,
        verbose=False,
    )
    with zipfile.ZipFile(folder / "train.zip", "w") as training:
        for name in (f"{kind}/{number}.png" for kind in ("image", "label") for number in IMAGES[: HELD_OUT[0]]):
            training.writestr(name, archive.read(name))


def onnxfit_job(folder, **spec):
    """Train, and return a function that gives logits."""
    run = run_job(folder / "unet.onnx", folder / "train.zip", folder, checked=True, **spec)
    if run.spec:
        rate, epochs, size = run.spec.optimizer.learning_rate, run.spec.epochs, run.spec.batch_size
        print(f"  chose a rate of {rate}, {epochs} epochs, and batches of {size}")
    session = onnxruntime.InferenceSession(run.model)
    return lambda held: session.run(None, {"image": held})[0]


def dice(found, true):
    return 2 * (found & true).sum() / (found.sum() + true.sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "membranes", type=Path, nargs="?", help="a zip with image/0.png to 29.png, and the same in label/"
    )
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["torch", "rate", "auto"], action="append", help="may be repeated")
    parser.add_argument("--spec", type=json.loads, default={}, help="JSON with settings for the job that has none")
    options = parser.parse_args()
    if options.membranes is None:  # as under `make bench`
        print("Not run: name the zip of the membranes, which is not included. See docs/segmentation.md.")
        return
    torch.set_num_threads(1)
    print(f"{processor()}, torch {torch.__version__}, one thread, seed {options.seed}")

    like_the_loop = {
        "preprocess": {"image": SCALING | {"flip": "both"}},
        "optimizer": {"kind": "adam", "learning_rate": RATE},
        "schedule": {"kind": "constant", "warmup_steps": 0},
        "batch_size": BATCH,
        "epochs": options.epochs,
    }
    with zipfile.ZipFile(options.membranes) as archive, tempfile.TemporaryDirectory() as name:
        folder, seed = Path(name), options.seed
        write_files(archive, seed, folder)
        images, masks = read(archive, HELD_OUT)
        runs = {
            "torch": lambda: torch_loop(archive, options.epochs, seed),
            "rate": lambda: onnxfit_job(folder, seed=seed, **like_the_loop),
            "auto": lambda: onnxfit_job(folder, seed=seed, **{"preprocess": {"image": SCALING}} | options.spec),
        }
        seconds = {}
        for run in options.only or runs:
            started = time.process_time()
            logits_of = runs[run]()
            seconds[run] = time.process_time() - started
            found = logits_of(images) > 0
            scores = f"Dice {dice(found, masks):.3f} on the cells, {dice(~found, ~masks):.3f} on the membranes"
            ratio = f", {seconds[run] / seconds['torch']:.2f} of torch's" if "torch" in seconds else ""
            print(f"{run:6}{scores}, {seconds[run]:.0f} s{ratio}", flush=True)


if __name__ == "__main__":
    main()
