"""A workload as files in a folder. Needs only NumPy, so that every contestant's environment can read it."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SEED = 0


@dataclass(frozen=True)
class Recipe:
    """How a model is trained."""

    title: str
    batch_size: int
    rows: int  # a multiple of the batch size
    epochs: int  # the losses of this epoch are compared
    loss: str
    optimizer: dict  # as in a job's spec, which has torch's names for the options
    precision: str = "fp32"
    tolerance: float = 1e-3  # of the loss, relative to the eager loop's

    @property
    def steps_per_epoch(self):
        return self.rows // self.batch_size

    def batches(self, epoch):
        """Row numbers as [steps, batch], in the order that onnxfit draws for this epoch (from 1)."""
        return np.random.default_rng([SEED, 0, epoch]).permutation(self.rows).reshape(-1, self.batch_size)


@dataclass(frozen=True)
class Case:
    name: str
    recipe: Recipe
    folder: Path  # the whole run's
    device: str
    threads: int
    seconds: float = 0.0  # a round is timed for at least this long

    @property
    def files(self):
        return self.folder / self.name

    @property
    def model(self):
        return self.files / "model.onnx"

    @property
    def dataset(self):
        return self.files / "data.npz"

    @property
    def weights(self):
        return self.files / "weights.npz"

    def data(self):
        return dict(np.load(self.dataset))

    def is_enough(self, epochs, seconds):
        """Whether a round may end, after so many epochs and so long a time since the first of them."""
        return epochs >= self.recipe.epochs and seconds >= self.seconds

    def spec(self, compile):
        """The job's spec, less its ids. It is stopped when it has been timed for long enough."""
        return {
            "losses": [{"kind": self.recipe.loss}],
            "optimizer": self.recipe.optimizer,
            "batch_size": self.recipe.batch_size,
            "precision": self.recipe.precision,
            "absent_classes": "forget",  # the peers take a softmax over all classes, whichever the few rows have
            "epochs": 100_000,
            "seed": SEED,
            "compile": compile,
        }

    def flops(self):
        return json.loads((self.files / "facts.json").read_text())["flops"]
