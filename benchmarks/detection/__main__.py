"""A YOLO11n file learns the blood cells, beside Ultralytics training the weights that it was exported from.

`python -m benchmarks.detection BCCD_ZIP ULTRALYTICS_PYTHON`. The second is the interpreter of an environment that has
Ultralytics. Both tools train for as many epochs, with no other settings, and both results are scored as ONNX files on
the test images. It fails if onnxfit's mAP50 is more than 0.03 below the peer's.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.detection.cells import scores_on_the_test_part, write_for_yolo
from benchmarks.detection.scenes import write_scenes

ALLOWED_GAP = 0.03
PRETRAINING_SIDE, PRETRAINING_EPOCHS = 224, 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", type=Path)
    parser.add_argument("python", type=Path)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--side", type=int, default=320)
    parser.add_argument("--folder", type=Path, default=Path("out/detection"), help="keeps the pretrained weights")
    options = parser.parse_args()
    folder = options.folder.resolve()

    def peer(start, data, side, epochs, name):
        """Returns the seconds of the whole command."""
        command = [options.python, Path(__file__).with_name("peer.py"), start, data, side, epochs, folder / name]
        return timed(command)

    pretrained = folder / "pretrained" / "model.pt"
    if not pretrained.exists():
        scenes = write_scenes(folder / "scenes", PRETRAINING_SIDE, training=1600, validation=64)
        peer("yolo11n.yaml", scenes, PRETRAINING_SIDE, PRETRAINING_EPOCHS, "pretrained")
    cells = write_for_yolo(options.cells, folder / "cells")
    peer(pretrained, cells, options.side, 0, "exported")

    results = {"Ultralytics": folder / "peer" / "model.onnx", "onnxfit": folder / "retrained.onnx"}
    results["onnxfit"].unlink(missing_ok=True)
    ours = [sys.executable, "-m", "onnxfit", "train", folder / "exported" / "model.onnx", options.cells]
    seconds = {
        "Ultralytics": peer(pretrained, cells, options.side, options.epochs, "peer"),
        "onnxfit": timed([*ours, "--new-head", "--epochs", options.epochs, "-o", results["onnxfit"]]),
    }
    scores = {tool: scores_on_the_test_part(path, options.cells, options.side) for tool, path in results.items()}
    print("| tool | mAP50 | mAP | time | over the peer's |\n| --- | --- | --- | --- | --- |")
    for tool, (loose, strict) in scores.items():
        ratio = seconds[tool] / seconds["Ultralytics"]
        print(f"| {tool} | {loose:.3f} | {strict:.3f} | {seconds[tool]:.0f} s | {ratio:.2f} |")
    return scores["onnxfit"][0] < scores["Ultralytics"][0] - ALLOWED_GAP


def timed(command):
    began = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    return time.perf_counter() - began


if __name__ == "__main__":
    sys.exit(main())
