"""wav2vec2 is retrained on spoken digits and their words, with no settings, and scored on a held-out speaker.

`python -m benchmarks.wav2vec2 ZIP`, which holds the Free Spoken Digit Dataset's files, such as `3_theo_12.wav`. The
scores are jiwer's, with each clip run alone in onnxruntime and prepared and decoded by transformers.
"""

import argparse
import io
import runpy
import sys
import zipfile
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import jiwer
import onnxruntime
import soundfile
import soxr
from transformers import Wav2Vec2Processor

import onnxfit

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def clips_in(path):
    """Each clip's content, by its digit, its speaker and its take."""
    with zipfile.ZipFile(path) as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".wav"))
        return {tuple(PurePosixPath(name).stem.split("_")): archive.read(name) for name in names}


def write_by_word(clips, path):
    with zipfile.ZipFile(path, "w") as archive:
        for (digit, speaker, take), content in clips.items():
            archive.writestr(f"{WORDS[int(digit)]}/{speaker}_{take}.wav", content)


def error_rates(model, processor, clips):
    session, rate = onnxruntime.InferenceSession(model), processor.feature_extractor.sampling_rate
    heard = []
    for content in clips.values():
        samples = soxr.resample(*soundfile.read(io.BytesIO(content), dtype="float32"), rate)
        inputs = processor(samples, sampling_rate=rate, return_tensors="np").input_values
        heard += processor.batch_decode(session.run(None, {"input_values": inputs})[0].argmax(-1))
    said = [WORDS[int(digit)].upper() for digit, _, _ in clips]
    return jiwer.cer(said, heard), jiwer.wer(said, heard)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path)
    parser.add_argument("--speaker", default="nicolas", help="who is held out (default: %(default)s)")
    parser.add_argument("--takes", type=int, default=6, help="of each digit by each other speaker (default: 6)")
    parser.add_argument("--model", type=Path, help="the folder of an earlier export")
    options = parser.parse_args()
    sys.path.insert(0, str(EXAMPLES))
    example = runpy.run_path(str(EXAMPLES / "speech.py"))
    clips = clips_in(options.digits)
    held_out = {key: clip for key, clip in clips.items() if key[1] == options.speaker}
    others = {key: clip for key, clip in clips.items() if key not in held_out and int(key[2]) < options.takes}

    with TemporaryDirectory() as name:
        folder = Path(name)
        model = options.model or folder / "wav2vec2"
        if not options.model:
            example["export"](model)
        write_by_word(others, folder / "words.zip")
        onnxfit.fit(model, folder / "words.zip").save(folder / "retrained.onnx")
        processor = Wav2Vec2Processor.from_pretrained(example["REPOSITORY"])
        before, after = (
            error_rates(path, processor, held_out) for path in (model / "model.onnx", folder / "retrained.onnx")
        )

    print(f"Trained from {len(others)} clips, and scored on the {len(held_out)} of {options.speaker}")
    for metric, old, new in zip(("cer", "wer"), before, after, strict=True):
        print(f"{metric}  {old:.3f} before, {new:.3f} after")
    return not after[0] < before[0]


if __name__ == "__main__":
    sys.exit(main())
