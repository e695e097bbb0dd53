"""Gives a detector of one class the two of a YOLO folder, and runs the result as its callers would."""

import argparse
import json
from pathlib import Path

import numpy as np
import onnxruntime
from _service import service
from onnx import ModelProto, TensorProto, helper, numpy_helper
from PIL import Image, ImageDraw

SIZE, STRIDE = 64, 8
CELLS = (SIZE // STRIDE) ** 2
COLOURS = {"disc": (220, 70, 60), "square": (60, 90, 220)}


def write_folder(folder: Path, random: np.random.Generator) -> None:
    """Each image has a disc on its left half and a square on its right, or the other way round."""
    for part, count in (("train", 160), ("val", 32)):
        for kind in ("images", "labels"):
            (folder / kind / part).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            image = Image.fromarray(random.integers(90, 140, (SIZE, SIZE, 3), np.uint8))
            pen, lines = ImageDraw.Draw(image), []
            for label, (draw, half) in enumerate(zip((pen.ellipse, pen.rectangle), random.permutation(2), strict=True)):
                side = random.integers(14, 26)
                left, top = half * SIZE // 2 + random.integers(SIZE // 2 - side), random.integers(SIZE - side)
                draw([left, top, left + side - 1, top + side - 1], list(COLOURS.values())[label])
                x, y, size = np.array([left + side / 2, top + side / 2, side]) / SIZE
                lines.append(f"{label} {x} {y} {size} {size}\n")
            image.save(folder / "images" / part / f"{number}.png")
            (folder / "labels" / part / f"{number}.txt").write_text("".join(lines))
    (folder / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {list(COLOURS)}\n")


def detector(random: np.random.Generator) -> ModelProto:
    """An untrained network. Each cell gives its distances to a box's four edges, and a score for one class."""
    rows, columns = np.divmod(np.arange(CELLS), SIZE // STRIDE)
    tensors = {
        "points": np.float32([columns, rows, columns, rows]).T * STRIDE + STRIDE / 2,
        "directions": np.float32([-STRIDE, -STRIDE, STRIDE, STRIDE]),
        "by_box": np.array([-1, CELLS, 4]),
        "by_class": np.array([-1, CELLS, 1]),
    }
    nodes = []

    def convolution(source: str, name: str, channels: tuple[int, int], stride: int, bias: float) -> None:
        spread = (2 / (9 * channels[0])) ** 0.5 if stride > 1 else 0.01
        tensors[f"{name}.weight"] = np.float32(random.normal(0, spread, (*channels[::-1], 3, 3)))
        tensors[f"{name}.bias"] = np.float32(random.normal(bias, 0.01, channels[1]))
        inputs = [source, f"{name}.weight", f"{name}.bias"]
        nodes.append(helper.make_node("Conv", inputs, [name], pads=[1] * 4, strides=[stride] * 2))

    features = "images"
    for number, channels in enumerate([(3, 16), (16, 32), (32, 32)]):
        convolution(features, f"stage{number}", channels, stride=2, bias=0)
        nodes.append(helper.make_node("Relu", [f"stage{number}"], [features := f"features{number}"]))
    for name, width, bias, shape in (("distances", 4, 1, "by_box"), ("logits", 1, -3, "by_class")):
        convolution(features, name, (32, width), stride=1, bias=bias)
        nodes.append(helper.make_node("Transpose", [name], [f"{name}_last"], perm=[0, 2, 3, 1]))
        nodes.append(helper.make_node("Reshape", [f"{name}_last", shape], [f"{name}_by_cell"]))
    nodes.append(helper.make_node("Mul", ["distances_by_cell", "directions"], ["offsets"]))
    nodes.append(helper.make_node("Add", ["points", "offsets"], ["boxes"]))
    nodes.append(helper.make_node("Sigmoid", ["logits_by_cell"], ["scores"]))

    shapes = {"images": [3, SIZE, SIZE], "boxes": [CELLS, 4], "scores": [CELLS, 1]}
    image, *outputs = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["batch", *s]) for n, s in shapes.items())
    stored = [numpy_helper.from_array(values, name) for name, values in tensors.items()]
    graph = helper.make_graph(nodes, "detector", [image], outputs, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def show_what_it_finds(model: Path, image: Path) -> None:
    session = onnxruntime.InferenceSession(model)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["onnxfit.classes"])["scores"]
    pixels = np.asarray(Image.open(image), np.float32).transpose(2, 0, 1)[None] / 255
    (boxes,), (scores,) = session.run(["boxes", "scores"], {"images": pixels})
    print(f"The best box of each class in {image}:")
    for name, of_the_class in zip(classes, scores.T, strict=True):
        print(
            f"  a {name} at {boxes[of_the_class.argmax()].round().tolist()}, with a score of {of_the_class.max():.2f}"
        )


def main(out: Path) -> None:
    random = np.random.default_rng(0)
    write_folder(out / "shapes", random)
    (out / "model.onnx").write_bytes(detector(random).SerializeToString())

    with service() as client:
        pixels = {"image": {"kind": "image", "scale": 1 / 255}}
        fitted = client.fit(out / "model.onnx", out / "shapes", head={}, preprocess=pixels)
    fitted.save(out / "retrained.onnx")

    print("Average precision on the validation images, at an overlap of 0.5:")
    for scores in fitted.job.result.per_class:
        print(f"  {scores.name}  {scores.map50:.3f}")
    print(f"  mean  {fitted.after['map50']:.3f}")
    show_what_it_finds(out / "retrained.onnx", out / "shapes" / "images" / "val" / "0.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/detector"), help="folder (default: %(default)s)")
    main(parser.parse_args().out)
