"""Teaches a model to tell low from high whistles, from made-up WAV files of different lengths in class folders."""

import argparse
from pathlib import Path

import numpy as np
from _service import service
from _sounds import RATE, audio_model, whistle, write_clip
from onnx import ModelProto, helper

CLIPS = 90
PITCHES = {"high": (1800, 3000), "low": (200, 600), "middle": (800, 1500)}


def classifier(random: np.random.Generator) -> ModelProto:
    """An untrained bank of filters, the mean of each over the clip, and a layer with two outputs."""
    nodes = [
        helper.make_node("Conv", ["waveform", "filters"], ["bands"], strides=[16]),
        helper.make_node("Abs", ["bands"], ["levels"]),
        helper.make_node("ReduceMean", ["levels"], ["features"], axes=[2], keepdims=0),
        helper.make_node("Gemm", ["features", "W", "b"], ["logits"]),
    ]
    shapes = {"filters": (16, 1, 32), "W": (16, 2), "b": (2,)}
    return audio_model(nodes, {name: random.normal(0, 0.2, size) for name, size in shapes.items()}, ["batch", 2])


def write_model_and_data(folder: Path, clips: int = CLIPS) -> None:
    random = np.random.default_rng(0)
    for number in range(clips):
        label = list(PITCHES)[number % len(PITCHES)]
        samples = whistle(*random.uniform(*PITCHES[label], 2), random.integers(RATE // 10, RATE // 2))
        write_clip(folder / "whistles" / label / f"{number}.wav", samples + random.normal(0, 0.05, len(samples)))
    (folder / "classifier.onnx").write_bytes(classifier(random).SerializeToString())


def main(out: Path) -> None:
    write_model_and_data(out)
    print(f"Training on {CLIPS} clips.")
    with service() as client:
        fitted = client.fit(
            out / "classifier.onnx",
            out / "whistles",
            head={},
            preprocess={"audio": {"kind": "audio", "rate": RATE}},
            validation={"fraction": 0.3},
            batch_size=8,
        )
    fitted.save(out / "retrained.onnx")

    print(f"  classes  {', '.join(fitted.job.spec.classes)}")
    print(f"  held-out accuracy  {fitted.after['accuracy']:.3f}")
    print(f"Wrote {out / 'retrained.onnx'}. Its metadata entry onnxfit.preprocess has its sample rate.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/clip_classifier"), help="folder (default: %(default)s)")
    main(parser.parse_args().out)
