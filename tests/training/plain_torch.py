"""A hand-written torch loop in double precision: the oracle for what training must give."""

import numpy as np
import torch

from tests import models


def forward(weights, x):
    """`models.mlp`, without its ending."""
    for layer in range(len(weights) // 2):
        x = (x.tanh() if layer else x) @ weights[f"W{layer}"] + weights[f"b{layer}"]
    return x


def mse(weights, batch):
    return (forward(weights, batch["X"]) - batch["target"]).square().mean()


def cross_entropy(weights, batch):
    return torch.nn.functional.cross_entropy(forward(weights, batch["X"]), batch["target"])


def train(model, data, loss, optimizers, *, epochs=3, batch_size=32, penalty=None, before_step=None, after_step=None):
    """The final weights and each epoch's mean loss, with the rows in order.

    `optimizers` makes one or a list from the weights. `before_step(optimizers, epoch, step)` sees the gradients.
    """
    stored = models.initializers(model)
    weights = {
        name: torch.tensor(each).double().requires_grad_() for name, each in stored.items() if each.dtype.kind == "f"
    }
    columns = {
        name: torch.tensor(each, dtype=torch.double if each.dtype.kind == "f" else None) for name, each in data.items()
    }
    made = optimizers(weights)
    made = made if isinstance(made, list) else [made]
    rows, curve, step = len(next(iter(data.values()))), [], 0
    for epoch in range(1, epochs + 1):
        losses, sizes = [], []
        for indices in torch.arange(rows).split(batch_size):
            value = loss(weights, {name: column[indices] for name, column in columns.items()})
            (value + penalty(weights) if penalty else value).backward()
            if before_step:
                before_step(made, epoch, step)
            for optimizer in made:
                optimizer.step()
            with torch.no_grad():
                for weight in weights.values():
                    weight.grad = None
                    if after_step:
                        weight.copy_(after_step(weight))
            losses.append(value.item())
            sizes.append(len(indices))
            step += 1
        curve.append(np.average(losses, weights=sizes))
    return {name: weight.detach().numpy() for name, weight in weights.items()}, curve


def assert_same(job, wanted, curve=None, tolerance=2e-5):
    found = models.initializers(job.model)
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=tolerance, err_msg=name)
    if curve is not None:
        np.testing.assert_allclose(job.curves["train/loss"], curve, rtol=1e-4, atol=1e-6)
