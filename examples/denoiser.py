"""Trains a denoiser on made-up clips in the folders `noisy` and `clean`, and tries it on a new one."""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from _service import service
from _sounds import RATE, audio_model, whistle, write_clip
from onnx import ModelProto, helper

CLIPS = 60


def denoiser(random: np.random.Generator) -> ModelProto:
    """Two untrained convolutions, which give a sample for each one that they get."""
    nodes = [
        helper.make_node("Conv", ["waveform", "W1"], ["bands"], pads=[8, 8]),
        helper.make_node("Tanh", ["bands"], ["hidden"]),
        helper.make_node("Conv", ["hidden", "W2"], ["denoised"], pads=[8, 8]),
    ]
    weights = {"W1": random.normal(0, 0.1, (8, 1, 17)), "W2": random.normal(0, 0.1, (1, 8, 17))}
    return audio_model(nodes, weights, ["batch", 1, "samples"])


def pair(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A low whistle with a hiss, and without it."""
    clean = whistle(*random.uniform(200, 600, 2), random.integers(RATE // 10, RATE // 4))
    return clean + random.normal(0, 0.1, len(clean)), clean


def write_model_and_data(folder: Path, clips: int = CLIPS) -> None:
    random = np.random.default_rng(0)
    for number in range(clips):
        for role, samples in zip(("noisy", "clean"), pair(random), strict=True):
            write_clip(folder / "pairs" / role / f"{number}.wav", samples)
    (folder / "denoiser.onnx").write_bytes(denoiser(random).SerializeToString())


def signal_to_noise(samples: np.ndarray, clean: np.ndarray) -> float:
    return 10 * np.log10(np.sum(clean**2) / np.sum((samples - clean) ** 2))


def main(out: Path) -> None:
    write_model_and_data(out)
    print(f"Training on {CLIPS} pairs of clips.")
    with service() as client:
        preprocess = {"audio": {"kind": "audio", "rate": RATE}}
        fitted = client.fit(out / "denoiser.onnx", out / "pairs", preprocess=preprocess, batch_size=4)
    fitted.save(out / "retrained.onnx")

    noisy, clean = pair(np.random.default_rng(1))
    session = onnxruntime.InferenceSession(out / "retrained.onnx")
    (denoised,) = session.run(None, {"waveform": np.float32(noisy)[None, None]})
    print("The signal-to-noise ratio of a new clip, in dB:")
    print(f"  noisy  {signal_to_noise(noisy, clean):.1f}")
    print(f"  denoised  {signal_to_noise(denoised[0, 0], clean):.1f}")
    print(f"Wrote {out / 'retrained.onnx'}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/denoiser"), help="folder (default: %(default)s)")
    main(parser.parse_args().out)
