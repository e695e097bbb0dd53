"""scikit-learn's `MLPRegressor.fit`. It has no options for a given start, order or schedule, so hooks set them."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor, _multilayer_perceptron
from sklearn.neural_network._stochastic_optimizers import SGDOptimizer


def train(workload, case, result):
    recipe, start, data = workload.recipe, dict(np.load(case.weights)), case.data()
    layers, epochs = iter(workload.layers), iter(workload.epochs)

    def set_rate(optimizer, rows_seen):
        rate = workload.rate(rows_seen // recipe.rows + 1)
        # Its velocity includes the rate, where torch's does not.
        optimizer.velocities = [each * (rate / optimizer.learning_rate) for each in optimizer.velocities]
        optimizer.learning_rate = rate

    MLPRegressor._init_coef = lambda *_: [start[name] for name in next(layers)]
    _multilayer_perceptron.shuffle = lambda *_, **__: recipe.batches(next(epochs)).ravel()
    SGDOptimizer.iteration_ends = set_rate
    network = MLPRegressor(  # by default it has Nesterov momentum of 0.9, and half the squared error
        hidden_layer_sizes=workload.sizes[1:-1],
        solver="sgd",
        learning_rate_init=workload.rate(1),
        alpha=0,
        batch_size=recipe.batch_size,
        max_iter=recipe.epochs,
        n_iter_no_change=recipe.epochs,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        network.fit(data["X"], data["target"].ravel())
    weights = {}
    for (matrix, bias), coefficients, intercepts in zip(
        workload.layers, network.coefs_, network.intercepts_, strict=True
    ):
        weights |= {matrix: coefficients, bias: intercepts}
    np.savez(result / "weights.npz", **weights)
