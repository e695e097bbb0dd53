"""JAX with optax: an epoch is one compiled `lax.scan`, which gathers its own batches."""

from importlib.util import find_spec

import numpy as np

from benchmarks.peers.rounds import Unable, time_epochs

if not (find_spec("jax") and find_spec("optax")):
    raise Unable("JAX or optax is not installed; `make bench-peers` installs them")

import jax
import optax
from jax import lax
from jax import numpy as jnp


def _linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def _mlp(weights, x):
    for layer in ("layers.0", "layers.2"):
        x = jax.nn.relu(_linear(weights, layer, x))
    return _linear(weights, "layers.4", x)


def _mnist(weights, x):
    return _linear(weights, "layer", x)


def _lstm(weights, x):
    def cell(state, from_input):
        hidden, memory = state
        enter, forget, new, leave = jnp.split(from_input + hidden @ weights["lstm.weight_hh_l0"].T, 4, axis=1)
        memory = jax.nn.sigmoid(forget) * memory + jax.nn.sigmoid(enter) * jnp.tanh(new)
        return (jax.nn.sigmoid(leave) * jnp.tanh(memory), memory), None

    bias = weights["lstm.bias_ih_l0"] + weights["lstm.bias_hh_l0"]
    zeros = jnp.zeros((len(x), weights["lstm.weight_hh_l0"].shape[1]))
    (hidden, _), _ = lax.scan(cell, (zeros, zeros), x.swapaxes(0, 1) @ weights["lstm.weight_ih_l0"].T + bias)
    return _linear(weights, "head", hidden)


def _cnn(weights, x):
    for layer in ("first", "second"):
        x = lax.conv(x, weights[f"{layer}.weight"], (1, 1), "SAME") + weights[f"{layer}.bias"][:, None, None]
        x = lax.reduce_window(jax.nn.relu(x), -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    return _linear(weights, "head", x.reshape(len(x), -1))


_NETWORKS = {"mlp": _mlp, "mnist": _mnist, "lstm": _lstm, "baked": _cnn}
_LOSSES = {"mse": optax.squared_error, "cross_entropy": optax.softmax_cross_entropy_with_integer_labels}
_OPTIMIZERS = {"sgd": optax.sgd, "adam": optax.adam}


def rounds(case):
    if case.name not in _NETWORKS:
        raise Unable("the benchmark has no JAX version of this workload")
    jax.config.update("jax_default_matmul_precision", "highest")  # no TF32 on a GPU
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    options = dict(case.recipe.optimizer)
    optimizer = _OPTIMIZERS[options.pop("kind")](**options)
    network, criterion = _NETWORKS[case.name], _LOSSES[case.recipe.loss]
    data = jax.block_until_ready(jax.device_put(case.data()))

    @jax.jit
    def scan_epoch(state, data, batches):
        def loss_of(weights, rows):
            return criterion(network(weights, data["x"][rows]), data["target"][rows]).mean()

        def step(state, rows):
            weights, slots = state
            loss, gradients = jax.value_and_grad(loss_of)(weights, rows)
            updates, slots = optimizer.update(gradients, slots, weights)
            return (optax.apply_updates(weights, updates), slots), loss

        state, losses = lax.scan(step, state, batches)
        return state, losses.mean()

    def train_epoch(batches):
        nonlocal state
        state, loss = scan_epoch(state, data, batches)
        return float(loss)  # waits for the device

    while True:
        weights = jax.device_put(dict(np.load(case.weights)))
        state = weights, optimizer.init(weights)
        result = time_epochs(case, train_epoch)
        result.device_bytes = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
        yield result
