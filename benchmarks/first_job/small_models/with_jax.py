"""JAX with optax. All steps are one `lax.scan`, so it compiles once and calls once."""

import jax
import numpy as np
import optax
from jax import lax

_LOSSES = {"mse": optax.squared_error, "cross_entropy": optax.softmax_cross_entropy_with_integer_labels}
_OPTIMIZERS = {"sgd": optax.sgd, "adam": optax.adam}

jax.config.update("jax_platforms", "cpu")
jax.devices()  # starting its backend counts as an import


def train(workload, case, result):
    recipe = workload.recipe
    options = recipe.optimizer | {"learning_rate": lambda step: workload.rate(step // recipe.steps_per_epoch + 1)}
    optimizer = _OPTIMIZERS[options.pop("kind")](**options)

    @jax.jit
    def fit(weights, data, batches):
        def loss_of(weights, rows):
            outputs = workload.outputs(weights, data["X"][rows])
            return workload.loss_weight * _LOSSES[recipe.loss](outputs, data["target"][rows]).mean()

        def step(state, rows):
            weights, slots = state
            loss, gradients = jax.value_and_grad(loss_of)(weights, rows)
            updates, slots = optimizer.update(gradients, slots, weights)
            return (optax.apply_updates(weights, updates), slots), loss

        (weights, _), losses = lax.scan(step, (weights, optimizer.init(weights)), batches)
        return weights, losses

    batches = np.concatenate([recipe.batches(epoch) for epoch in workload.epochs])
    weights, _ = fit(dict(np.load(case.weights)), case.data(), batches)
    np.savez(result / "weights.npz", **jax.device_get(weights))
