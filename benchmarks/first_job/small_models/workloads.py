"""The two small jobs, and how their results are measured. Needs only NumPy, so that every peer can import it."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from benchmarks.peers.case import SEED, Case, Recipe

_NESTEROV = {"kind": "sgd", "learning_rate": 1e-4, "momentum": 0.9, "nesterov": True}
_ADAM = {"kind": "adam", "learning_rate": 1e-3}


@dataclass(frozen=True)
class Workload:
    """A network of dense layers with ReLUs between them, and its training. Its weights are W0, b0, W1 and so on."""

    name: str
    sizes: tuple[int, ...]
    recipe: Recipe
    loss_weight: float = 1.0
    power: float = 0.0  # epoch e, from 1, has the rate over e ** power
    takes_bytes: bool = False  # if so, the model first divides them by 255
    more_spec: dict = field(default_factory=dict)

    @property
    def layers(self):
        return [(f"W{index}", f"b{index}") for index, _ in enumerate(pairwise(self.sizes))]

    @property
    def epochs(self):
        return range(1, self.recipe.epochs + 1)

    def case(self, folder):
        return Case(self.name, self.recipe, folder, "cpu", threads=0)

    def rate(self, epoch):
        return self.recipe.optimizer["learning_rate"] / epoch**self.power

    def spec(self):
        return {"optimizer": self.recipe.optimizer, "batch_size": self.recipe.batch_size, "seed": SEED} | self.more_spec

    def outputs(self, weights, x):
        """Run the network on NumPy's arrays or on JAX's."""
        if self.takes_bytes:
            x = x.astype(np.float32) * np.float32(1 / 255)
        for index, (matrix, bias) in enumerate(self.layers):
            if index:
                x = x * (x > 0)
            x = x @ weights[matrix] + weights[bias]
        return x

    def loss(self, weights, data):
        outputs, target = self.outputs(weights, data["X"]).astype(np.float64), data["target"]
        if self.recipe.loss == "mse":
            return self.loss_weight * np.mean((outputs - target) ** 2)
        return self.loss_weight * np.mean(
            np.logaddexp.reduce(outputs, axis=1) - outputs[np.arange(len(target)), target]
        )


# onnxcustom's forward-backward tutorial, as in examples/nesterov.py.
TUTORIAL = Workload(
    "tutorial",
    (10, 10, 10, 1),
    Recipe("The tutorial MLP, 10,000 steps", 10, 1000, 100, "mse", _NESTEROV, tolerance=1e-2),
    loss_weight=0.5,
    power=0.25,
    more_spec={
        "losses": [{"kind": "mse", "weight": 0.5}],
        "schedule": {"kind": "inverse_scaling"},
        "init": "normal",
        "epochs": 100,
    },
)
# Ten epochs are a job's default. MNIST is published as bytes, which are 47 MB; as floats it is 188 MB to upload.
_MNIST = Recipe("MNIST 784-10, 6,000 steps", 100, 60_000, 10, "cross_entropy", _ADAM)
MNIST = Workload("mnist", (784, 10), _MNIST, takes_bytes=True)
MNIST_AS_FLOATS = Workload("floats", (784, 10), replace(_MNIST, title="The same, from floats"))
WORKLOADS = {workload.name: workload for workload in (TUTORIAL, MNIST, MNIST_AS_FLOATS)}
