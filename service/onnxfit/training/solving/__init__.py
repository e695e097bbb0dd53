"""Solves for the weights of linear models, trees and small networks with L-BFGS, drawn towards the uploaded ones.

`parts` moves each layer by coordinates that do not depend on the data's units. `problem` gives the loss and its
gradient for several runs at once: the one on all rows, and those that hold a fold out. `descent` minimises that,
`pull` chooses how strongly the uploaded weights hold, and `solver` takes a job through its epochs.
"""
