"""TensorFlow's XLA tutorial: one dense layer on MNIST's raw pixels, with the whole step compiled as one function."""

import argparse
import sys

import numpy as np
from _digits import LAYOUTS, NoDigits, is_mnist, load
from _models import SEED, SEED_NOTE, onnx_file, tensor
from _service import service
from onnx import TensorProto, helper

STEPS, BATCH_SIZE = 1001, 100
SPEC = {
    "optimizer": {"kind": "adam", "learning_rate": 1e-3},
    "init": "glorot",
    "batch_size": BATCH_SIZE,
    "epochs": STEPS,  # enough for data of any size
    "max_steps": STEPS,
    "seed": SEED,
    "compile": "on",
}
LINES_SHOWN = 20


def dense_layer() -> bytes:
    nodes = [
        helper.make_node("Cast", ["image"], ["pixels"], to=TensorProto.FLOAT),
        helper.make_node("Flatten", ["pixels"], ["row"]),
        helper.make_node("Gemm", ["row", "kernel", "bias"], ["logits"]),
    ]
    weights = {"kernel": np.zeros((784, 10), np.float32), "bias": np.zeros(10, np.float32)}
    return onnx_file(nodes, [tensor("image", np.uint8, 28, 28)], [tensor("logits", np.float32, 10)], weights)


def main(source: str) -> None:
    train, test = load(source)
    with service() as client:
        print(f"Training on {len(train['label']):,} images.")
        job = client.wait(client.submit(dense_layer(), train, validation_data=test, **SPEC))
        step = client.graph(job, "step.txt").decode().splitlines()

    print(f"\nThe start of step.txt, which has {len(step)} lines:")
    print(*(f"  {line}" for line in step[:LINES_SHOWN]), sep="\n")

    progress, accuracy = job.progress, job.result.after.accuracy
    print(f"\nAfter {progress.step:,} {'compiled' if progress.compiled else 'eager'} steps:")
    if is_mnist(train, test):
        print(f"  MNIST test accuracy  {accuracy:.4f}   published: 0.8773\n{SEED_NOTE}")
    else:
        print(f"  accuracy on these test images  {accuracy:.4f}")
        print("They are not MNIST, so this does not compare with the published 0.8773.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help=f"a folder or URL with {LAYOUTS}")
    try:
        main(parser.parse_args().source)
    except NoDigits as error:
        sys.exit(str(error))
