"""SameDiff's TrainingSession: two inputs, two targets, some weights left alone, two optimizers, and a listener."""

from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from _models import SEED, onnx_file, tensor, weights_of
from _service import service
from onnx import helper

ROWS = 640
SHAPES = {"trunk_size": (4, 16), "trunk_place": (2, 16), "head_price": (16, 1), "head_kind": (16, 3)}
SPEC = {
    "losses": [
        {"name": "price", "kind": "mse", "output": "price", "target": "paid", "weight": 0.5},
        {"name": "kind", "kind": "cross_entropy", "output": "kind", "target": "category"},
    ],
    "train": ["trunk_size", "head_*"],
    "groups": [
        {"match": ["trunk_*"], "optimizer": {"kind": "sgd", "learning_rate": 0.05}, "penalty": {"l1": 1e-3}},
        {"match": ["head_*"], "optimizer": {"kind": "adam", "learning_rate": 0.02}, "penalty": {"l2": 1e-3}},
    ],
    "epochs": 8,
    "batch_size": 32,
    "seed": SEED,
}
CURVES = ("loss", "loss/price", "loss/kind", "penalty/l1", "penalty/l2")


def two_heads(weights: dict[str, np.ndarray]) -> bytes:
    nodes = [
        helper.make_node("MatMul", ["size", "trunk_size"], ["of_size"]),
        helper.make_node("MatMul", ["place", "trunk_place"], ["of_place"]),
        helper.make_node("Add", ["of_size", "of_place"], ["of_both"]),
        helper.make_node("Tanh", ["of_both"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "head_price"], ["price"]),
        helper.make_node("MatMul", ["hidden", "head_kind"], ["kind"]),
    ]
    inputs = [tensor("size", np.float32, 4), tensor("place", np.float32, 2)]
    return onnx_file(nodes, inputs, [tensor("price", np.float32, 1), tensor("kind", np.float32, 3)], weights)


def on_epoch(event: dict[str, Any]) -> None:
    values = (f"{event['values'][f'train/{name}']:12.4f}" for name in CURVES)
    print(f"{event['epoch']:5}{event['step']:6}", *values, sep="")


def main() -> None:
    random = np.random.default_rng(SEED)
    start = {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in SHAPES.items()}
    size, place = (random.standard_normal((ROWS, width), np.float32) for width in (4, 2))
    columns = {"size": size, "place": place, "paid": size.mean(1) + place[:, 0], "category": size[:, :3].argmax(1)}

    with service() as client:
        job = client.submit(two_heads(start), columns, **SPEC)
        print("epoch  step", *(f"{name:>12}" for name in CURVES), sep="")
        for name, event in client.events(job):
            if name == "epoch":
                on_epoch(event)
        with TemporaryDirectory() as folder:
            weights = weights_of(onnx.load(client.download(client.wait(job), f"{folder}/model.onnx")))

    print("\nHow far each weight moved:")
    for name, values in start.items():
        print(f"  {name:13}{np.linalg.norm(weights[name] - values):.3f}")
    print("\nPublished: these abilities, and no figures.")


if __name__ == "__main__":
    main()
