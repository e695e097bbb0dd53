"""Trains a small CRNN on made-up images of numbers, and reads new ones at their own widths, as its callers would."""

import argparse
import random
import warnings
from itertools import groupby
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from _service import service
from PIL import Image, ImageDraw, ImageFont
from torch import nn

ALPHABET = "0123456789-."
HEIGHT = 16


class Crnn(nn.Module):
    """Convolutions make a frame of every two columns of pixels, and an LSTM reads the frames."""

    def __init__(self) -> None:
        super().__init__()
        first = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        self.columns = nn.Sequential(*first, nn.Conv2d(16, 48, (HEIGHT // 2, 3), padding=(0, 1)), nn.ReLU())
        self.reader = nn.LSTM(48, 32, bidirectional=True)
        self.scores = nn.Linear(64, 1 + len(ALPHABET))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        frames, _ = self.reader(self.columns(image).squeeze(2).permute(2, 0, 1))
        return self.scores(frames)


def write_model(folder: Path) -> None:
    """Write the untrained network, with a dictionary beside it. The blank is class 0."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "dict.txt").write_text("\n".join(ALPHABET))
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):  # only the older exporter leaves an LSTM's length free
        torch.onnx.export(
            Crnn().eval(),
            (torch.zeros(1, 1, HEIGHT, 64),),
            folder / "model.onnx",
            input_names=["image"],
            output_names=["scores"],
            dynamic_axes={"image": {0: "lines", 3: "width"}, "scores": {0: "frames", 1: "lines"}},
            dynamo=False,
        )


def draw(text: str, chance: random.Random) -> Image.Image:
    font = ImageFont.load_default(chance.randint(11, 14))
    image = Image.new("L", (int(font.getlength(text)) + 6, HEIGHT), chance.randint(200, 255))
    ImageDraw.Draw(image).text((chance.randint(1, 4), chance.randint(-1, 1)), text, chance.randint(0, 80), font)
    return image


def write_lines(folder: Path, count: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    chance, rows = random.Random(0), ["file,text"]
    for number in range(count):
        text = "".join(chance.choices(ALPHABET, k=chance.randint(2, 7)))
        draw(text, chance).save(folder / f"{number}.png")
        rows.append(f"{number}.png,{text}")
    (folder / "lines.csv").write_text("\n".join(rows))


def read(session: onnxruntime.InferenceSession, image: Image.Image) -> str:
    """Take each frame's best class, merge the repeats, and drop the blanks."""
    pixels = np.asarray(image, np.float32) / 127.5 - 1
    (scores,) = session.run(None, {"image": pixels[None, None]})
    return "".join(ALPHABET[label - 1] for label, _ in groupby(scores[:, 0].argmax(axis=1)) if label)


def main(out: Path) -> None:
    write_model(out / "crnn")
    write_lines(out / "lines", 800)
    with service() as client:
        pixels = {"kind": "image", "scale": 1 / 127.5, "mean": 1}
        fitted = client.fit(out / "crnn", out / "lines", preprocess={"*": pixels}, validation={"fraction": 0.2})
    fitted.save(out / "reader.onnx")

    print(f"cer on the held-out lines  {fitted.before['cer']:.3f} before, {fitted.after['cer']:.3f} after")
    session, chance = onnxruntime.InferenceSession(out / "reader.onnx"), random.Random(1)
    for text in ("007", "3.14159", "2031-08-26"):
        print(f"{text} is read as {read(session, draw(text, chance))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/text_lines"), help="folder (default: %(default)s)")
    main(parser.parse_args().out)
