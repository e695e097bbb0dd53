"""Fits linear models, trees and small networks with L-BFGS, regularised towards the uploaded weights.

The solver moves coordinates: changes from the starting weights, scaled so that they do not depend on the data's units.
A run is one fit. The run on all rows and those that hold out a fold are solved together. The `pull` is the strength of
the regularisation.

`parts` turns coordinates into each layer's weights, and `model` into the whole model's outputs. `problem` gives the
loss and its gradient, `descent` minimises that, `pull` chooses the regularisation, and `solver` takes a job through its
epochs.
"""
