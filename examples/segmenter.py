"""Gives a segmenter of one class a second one, from a folder of made-up images and their masks."""

import argparse
from pathlib import Path

import numpy as np
from _service import service
from onnx import ModelProto, TensorProto, helper, numpy_helper
from PIL import Image, ImageDraw

SIZE, IMAGES = 32, 96
CLASSES = ["background", "disc", "square"]


def write_folder(folder: Path, random: np.random.Generator) -> None:
    """Each image has a reddish disc and a bluish square on noise. Its mask has the class number of each pixel."""
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    colours = np.array([[110, 110, 110], [170, 100, 90], [90, 100, 170]])
    for number in range(IMAGES):
        mask = Image.new("L", (SIZE, SIZE))
        pen = ImageDraw.Draw(mask)
        for label, draw in enumerate((pen.ellipse, pen.rectangle), start=1):
            left, top = random.integers(SIZE - 8, size=2)
            draw([left, top, left + 8, top + 8], fill=label)
        pixels = colours[np.asarray(mask)] + random.normal(scale=25, size=(SIZE, SIZE, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / "images" / f"{number}.png")
        mask.save(folder / "masks" / f"{number}.png")


def segmenter(random: np.random.Generator) -> ModelProto:
    """Two untrained convolutions, which give one probability for each pixel."""
    shapes = {"W1": (8, 3, 3, 3), "b1": (8,), "W2": (1, 8, 3, 3), "b2": (1,)}
    weights = [numpy_helper.from_array(np.float32(random.normal(0, 0.2, size)), name) for name, size in shapes.items()]
    nodes = [
        helper.make_node("Conv", ["image", "W1", "b1"], ["hidden"], pads=[1] * 4),
        helper.make_node("Relu", ["hidden"], ["features"]),
        helper.make_node("Conv", ["features", "W2", "b2"], ["logits"], pads=[1] * 4),
        helper.make_node("Sigmoid", ["logits"], ["probabilities"]),
    ]
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, SIZE, SIZE])
    output = helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 1, SIZE, SIZE])
    graph = helper.make_graph(nodes, "segmenter", [image], [output], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def main(out: Path) -> None:
    random = np.random.default_rng(0)
    write_folder(out / "shapes", random)
    (out / "model.onnx").write_bytes(segmenter(random).SerializeToString())

    print(f"Training on {IMAGES} images with their masks.")
    with service() as client:
        fitted = client.fit(
            out / "model.onnx",
            out / "shapes",
            head={"classes": CLASSES},
            preprocess={"image": {"kind": "image", "scale": 1 / 255, "mean": 0.5, "std": 0.25, "flip": "both"}},
            validation={"fraction": 0.25},
            batch_size=4,
            epochs=12,
        )
    fitted.save(out / "retrained.onnx")

    print("Dice on held-out images:")
    for scores in fitted.job.result.per_class:
        print(f"  {scores.name}  {scores.dice:.3f}")
    print(f"  mean  {fitted.after['dice']:.3f}")
    print(f"Wrote {out / 'retrained.onnx'}. It has a channel for each class, and a Softmax in place of the Sigmoid.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/segmenter"), help="folder (default: %(default)s)")
    main(parser.parse_args().out)
