"""The workloads by name, and how each is trained. Their networks and data are in `networks.py`."""

from dataclasses import replace

from benchmarks.peers.case import Recipe

_NESTEROV = {"kind": "sgd", "learning_rate": 1e-4, "momentum": 0.9, "nesterov": True}
_ADAM = {"kind": "adam", "learning_rate": 1e-3}
_ADAMW = {"kind": "adamw", "learning_rate": 2e-5}
_ADAGRAD = {"kind": "adagrad", "learning_rate": 0.1}
_RESNET = Recipe("ResNet-18, 16 x 112 px, AdamW", 16, 32, 3, "cross_entropy", _ADAMW, tolerance=1e-2)

RECIPES = {
    "mlp": Recipe("MLP 10-10-10-1, batch 10, Nesterov", 10, 1000, 10, "mse", _NESTEROV),
    "mnist": Recipe("MNIST 784-10, batch 100, Adam", 100, 60_000, 2, "cross_entropy", _ADAM),
    "minilm": Recipe("MiniLM, 16 x 64 tokens, AdamW", 16, 32, 3, "mse", _ADAMW),
    "bert": Recipe("A BERT of MiniLM's size with random weights, 16 x 64 tokens, AdamW", 16, 32, 3, "mse", _ADAMW),
    "resnet": _RESNET,
    "resnet-bf16": replace(_RESNET, title=f"{_RESNET.title}, bf16", precision="bf16", tolerance=5e-2),
    "sparse": Recipe("A table of 1,000,000 x 64, batch 256, Adagrad", 256, 102_400, 2, "mse", _ADAGRAD),
    "lstm": Recipe("LSTM 32-128, 32 x 32 time steps, Adam", 32, 640, 2, "cross_entropy", _ADAM),
    "baked": Recipe("A CNN exported for one row, 32 x 28 px, Adam", 32, 640, 2, "cross_entropy", _ADAM),
}
