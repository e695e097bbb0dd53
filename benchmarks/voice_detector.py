"""Silero VAD learns to find spoken digits in noise, from WAV files and spans, and is scored on another speaker.

Each recording has a few digits of one speaker, with pauses, coloured noise and hum. The job gets no settings but the
rate and the frames. This script scores both files itself, by streaming each recording through onnxruntime. Times are
the process's CPU time, on one thread.
"""

import argparse
import io
import json
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import soundfile
import soxr
import torch
from _harness import run_job
from _machine import processor
from sklearn.metrics import log_loss, roc_auc_score

RATE, STEP, CONTEXT = 16000, 512, 64
FRAMES = {"kind": "audio", "rate": RATE, "frame_length": CONTEXT + STEP, "frame_step": STEP}
DIGITS_IN_A_RECORDING = (3, 4, 5, 6, 7)


def clips_by_speaker(path):
    """Each speaker's digits, at the model's rate and without the silence at their ends."""
    speakers = {}
    with zipfile.ZipFile(path) as archive:
        for name in sorted(name for name in archive.namelist() if name.endswith(".wav")):
            samples, rate = soundfile.read(io.BytesIO(archive.read(name)), dtype="float32")
            samples = soxr.resample(samples, rate, RATE)
            loud = np.flatnonzero(np.abs(samples) > 0.05 * np.abs(samples).max())
            speakers.setdefault(Path(name).stem.split("_")[1], []).append(samples[loud[0] : loud[-1] + 1])
    return speakers


def noise(count, random):
    """Noise between white and brown, with hum, at a standard deviation of 1."""
    spectrum = np.fft.rfft(random.standard_normal(count))
    hiss = np.fft.irfft(spectrum / (np.fft.rfftfreq(count, 1 / RATE) + 50) ** random.uniform(0, 1), count)
    phase = 2 * np.pi * random.uniform(50, 200) * np.arange(count) / RATE
    hum = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 6))
    mixed = hiss / hiss.std() + random.uniform(0, 1) * hum
    return mixed / mixed.std()


def recordings(clips, random):
    """Yield samples and their spans of speech in seconds, until each clip has been used once."""
    order = list(random.permutation(len(clips)))
    while order:
        pieces, spans = [], []
        for _ in range(min(len(order), random.choice(DIGITS_IN_A_RECORDING))):
            clip = clips[order.pop()]
            pieces.append(np.zeros(int(RATE * random.uniform(0.2, 0.8))))
            start = sum(map(len, pieces))
            pieces.append(0.05 * clip / clip.std())
            spans.append((start / RATE, (start + len(clip)) / RATE))
        speech = np.concatenate([*pieces, np.zeros(RATE // 3)])
        decibels = random.uniform(-5, 15)  # of the speech over the noise
        mixed = speech + 0.05 * 10 ** (-decibels / 20) * noise(len(speech), random)
        yield np.float32(mixed * random.uniform(0.3, 1.2)).clip(-1, 1), spans


def write_upload(path, made):
    """Save each recording as a WAV file, beside its spans as Audacity writes them."""
    with zipfile.ZipFile(path, "w") as archive:
        for number, (samples, spans) in enumerate(made):
            content = io.BytesIO()
            soundfile.write(content, samples, RATE, "PCM_16", format="WAV")
            archive.writestr(f"{number}.wav", content.getvalue())
            archive.writestr(f"{number}.txt", "".join(f"{start:.4f}\t{end:.4f}\tspeech\n" for start, end in spans))


def probabilities(session, samples):
    """Stream a recording through either of Silero's files, as its package does."""
    padded = np.pad(samples, (CONTEXT, -len(samples) % STEP))
    frames = np.lib.stride_tricks.sliding_window_view(padded, CONTEXT + STEP)[::STEP].copy()
    if "h" in {each.name for each in session.get_inputs()}:
        zeros = np.zeros((1, 1, 128), np.float32)
        return session.run(["speech_probs"], {"input": frames, "h": zeros, "c": zeros})[0]
    state, found = np.zeros((2, 1, 128), np.float32), []
    for frame in frames:
        output, state = session.run(None, {"input": frame[None], "state": state, "sr": np.array(RATE)})
        found.append(output.item())
    return np.array(found)


def scores(model, made):
    """A frame is speech if the middle of its new samples lies in a span."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, found, truth = onnxruntime.InferenceSession(model, options), [], []
    for samples, spans in made:
        found.append(probabilities(session, samples))
        middles = (np.arange(len(found[-1])) + 0.5) * STEP / RATE
        truth.append(np.any([(start <= middles) & (middles < end) for start, end in spans], axis=0))
    found, truth = np.concatenate(found).astype(np.float64), np.concatenate(truth)
    right = np.mean((found > 0.5) == truth)
    return f"loss {log_loss(truth, found):.3f}, accuracy {right:.3f}, AUC {roc_auc_score(truth, found):.3f}"


def fourier_bases(model):
    return [each.raw_data for each in tensors_in(onnx.load_from_string(model).graph) if "basis" in each.name]


def tensors_in(graph):
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from tensors_in(attribute.g)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path, nargs="?", help="a zip of the Free Spoken Digit Dataset's WAV files")
    parser.add_argument("models", type=Path, nargs="*", help="ONNX files of the package silero-vad")
    parser.add_argument("--speaker", default="yweweler", help="the one to hold out (default: %(default)s)")
    parser.add_argument("--spec", type=json.loads, default={}, help="JSON with further settings for the job")
    options = parser.parse_args()
    if not options.models:  # as under `make bench`
        print("Not run: name the digits and a model, which are not included. See docs/streaming.md.")
        return
    torch.set_num_threads(1)
    speakers, random = clips_by_speaker(options.digits), np.random.default_rng(0)
    held_out = list(recordings(speakers.pop(options.speaker), random))
    training = [each for clips in speakers.values() for each in recordings(clips, random)]
    minutes = sum(len(samples) for samples, _ in training) / RATE / 60
    print(f"{processor()}, one thread. {len(training)} recordings of {minutes:.0f} minutes, without {options.speaker}")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_upload(folder / "recordings.zip", training)
        for path in options.models:
            started = time.process_time()
            spec = {"preprocess": {"audio": FRAMES}} | options.spec
            run = run_job(path, folder / "recordings.zip", folder, checked=True, **spec)
            seconds, uploaded = time.process_time() - started, path.read_bytes()
            bases = fourier_bases(uploaded)
            kept = "unchanged" if bases and bases == fourier_bases(run.model) else "CHANGED or not found"
            print(f"{path.name}: {seconds:.0f} s, Fourier basis {kept}")
            print(f"  before  {scores(uploaded, held_out)}\n  after   {scores(run.model, held_out)}", flush=True)


if __name__ == "__main__":
    main()
