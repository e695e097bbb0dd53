"""Teaches wav2vec2 the voices in a folder of clips and their words, and transcribes a clip as its callers would."""

import argparse
import json
import shutil
from itertools import groupby
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import soxr
import torch
from _service import service
from huggingface_hub import hf_hub_download
from transformers import Wav2Vec2ForCTC

REPOSITORY = "facebook/wav2vec2-base-960h"
RATE = 16000


def export(folder: Path) -> None:
    """Write the model's folder. Its three JSON files give the alphabet, the blank, the rate and the normalisation."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("vocab.json", "config.json", "preprocessor_config.json"):
        shutil.copyfile(hf_hub_download(REPOSITORY, name), folder / name)
    free = torch.export.Dim.DYNAMIC
    torch.onnx.export(
        Wav2Vec2ForCTC.from_pretrained(REPOSITORY).eval(),
        (torch.zeros(2, RATE),),
        folder / "model.onnx",
        input_names=["input_values"],
        output_names=["logits"],
        dynamic_shapes=({0: free, 1: free},),
        external_data=False,
        verbose=False,
    )


def transcribe(model: Path, clip: Path) -> str:
    """Take each frame's best symbol, merge the repeats, and drop the blanks."""
    session = onnxruntime.InferenceSession(model)
    metadata = session.get_modelmeta().custom_metadata_map
    alphabet = json.loads(metadata["onnxfit.classes"])["logits"]
    (blank,) = json.loads(metadata["onnxfit.blank"])["logits"]
    channels, rate = soundfile.read(clip, dtype="float32", always_2d=True)
    samples = soxr.resample(channels.mean(axis=1), rate, RATE)
    samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
    ((logits,),) = session.run(["logits"], {"input_values": samples[None]})
    symbols = [alphabet[label] for label, _ in groupby(logits.argmax(axis=1)) if label != blank]
    return "".join(symbols).replace("|", " ").strip()


def main(clips: Path, out: Path) -> None:
    export(out / "wav2vec2")
    with service() as client:
        fitted = client.fit(out / "wav2vec2", clips)
    fitted.save(out / "retrained.onnx")

    for score in ("loss", "cer", "wer"):
        print(f"{score} on the held-out clips  {fitted.before[score]:.3f} before, {fitted.after[score]:.3f} after")
    clip = min(clips.rglob("*.wav"))
    print(f"{clip.relative_to(clips)} says: {transcribe(out / 'retrained.onnx', clip)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, help="WAV files with a table of their texts, or in a folder for each word")
    parser.add_argument("--out", type=Path, default=Path("out/speech"), help="folder (default: %(default)s)")
    arguments = parser.parse_args()
    main(arguments.clips, arguments.out)
