"""Trains a streaming voice detector on made-up recordings and their spans, and runs it frame by frame."""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
from _service import service
from onnx import ModelProto, TensorProto, helper, numpy_helper

RATE, FRAME, BANDS, WIDTH, RECORDINGS = 8000, 128, 16, 12, 80
Spans = list[tuple[float, float]]


def recording(random: np.random.Generator) -> tuple[np.ndarray, Spans]:
    """Two to four vowels with pauses between them, in noise. The spans say when the voice is on, in seconds."""
    pieces, spans = [], []
    for _ in range(random.integers(2, 5)):
        pieces.append(np.zeros(int(RATE * random.uniform(0.1, 0.3))))
        time, pitch = np.arange(int(RATE * random.uniform(0.15, 0.3))) / RATE, random.uniform(110, 240)
        start = sum(map(len, pieces)) / RATE
        pieces.append(0.1 * sum(np.sin(2 * np.pi * harmonic * pitch * time) / harmonic for harmonic in range(1, 8)))
        spans.append((start, start + len(time) / RATE))
    voice = np.concatenate([*pieces, np.zeros(RATE // 10)])
    return np.float32(voice + random.normal(0, random.uniform(0.03, 0.12), len(voice))), spans


def write_folder(folder: Path, count: int, random: np.random.Generator) -> None:
    """Each WAV file has its spans beside it, as Audacity saves labels."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        samples, spans = recording(random)
        soundfile.write(folder / f"{number}.wav", samples, RATE)
        (folder / f"{number}.txt").write_text("".join(f"{start}\t{end}\tspeech\n" for start, end in spans))


def detector(random: np.random.Generator) -> ModelProto:
    """A spectrum and an untrained GRU. Each call takes one frame and the state, and gives the new state too."""
    phases = 2 * np.pi * np.arange(FRAME)[:, None] * np.arange(1, BANDS + 1) / FRAME
    window = np.hanning(FRAME)[:, None]
    shapes = {
        "W": (1, 3 * WIDTH, BANDS),
        "R": (1, 3 * WIDTH, WIDTH),
        "B": (1, 6 * WIDTH),
        "head": (WIDTH, 1),
        "b": (1,),
    }
    floats = {name: random.normal(0, 0.2, shape) for name, shape in shapes.items()}
    floats |= {"cosines": window * np.cos(phases), "sines": window * np.sin(phases), "floor": np.array(0.1)}
    stored = {name: np.float32(values) for name, values in floats.items()} | {"first": np.array([0])}
    node = helper.make_node
    nodes = [
        node("MatMul", ["frame", "cosines"], ["real"]),
        node("MatMul", ["frame", "sines"], ["imaginary"]),
        node("Mul", ["real", "real"], ["real_squared"]),
        node("Mul", ["imaginary", "imaginary"], ["imaginary_squared"]),
        node("Sum", ["real_squared", "imaginary_squared", "floor"], ["power"]),
        node("Log", ["power"], ["spectrum"]),
        node("Unsqueeze", ["spectrum", "first"], ["step"]),
        node("GRU", ["step", "W", "R", "B", "", "state"], ["", "new_state"], hidden_size=WIDTH, linear_before_reset=1),
        node("Squeeze", ["new_state", "first"], ["hidden"]),
        node("Gemm", ["hidden", "head", "b"], ["logit"]),
        node("Sigmoid", ["logit"], ["speech"]),
    ]
    declared = {"frame": ["batch", FRAME], "state": [1, "batch", WIDTH]}
    declared |= {"speech": ["batch", 1], "new_state": [1, "batch", WIDTH]}
    values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in declared.items()]
    weights = [numpy_helper.from_array(np.asarray(array), name) for name, array in stored.items()]
    graph = helper.make_graph(nodes, "voice_detector", values[:2], values[2:], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def listen(model: Path, samples: np.ndarray) -> np.ndarray:
    """Tell for each frame whether it is speech, as a caller with a microphone would."""
    session, state, heard = onnxruntime.InferenceSession(model), np.zeros((1, 1, WIDTH), np.float32), []
    for frame in samples[: len(samples) // FRAME * FRAME].reshape(-1, 1, FRAME):
        speech, state = session.run(None, {"frame": frame, "state": state})
        heard.append(speech.item() > 0.5)
    return np.array(heard)


def write_model_and_data(folder: Path, recordings: int = RECORDINGS) -> None:
    random = np.random.default_rng(0)
    write_folder(folder / "recordings", recordings, random)
    (folder / "vad.onnx").write_bytes(detector(random).SerializeToString())


def main(out: Path) -> None:
    write_model_and_data(out)

    print(f"Training on {RECORDINGS} recordings with their spans.")
    with service() as client:
        frames = {"kind": "audio", "rate": RATE, "frame_step": FRAME}
        fitted = client.fit(out / "vad.onnx", out / "recordings", preprocess={"audio": frames})
    fitted.save(out / "voice_detector.onnx")

    samples, spans = recording(np.random.default_rng(1))
    heard = listen(out / "voice_detector.onnx", samples)
    middles = (np.arange(len(heard)) + 0.5) * FRAME / RATE
    truth = np.any([(start <= middles) & (middles < end) for start, end in spans], axis=0)
    print("A recording that it never heard, with a mark for each frame:")
    for title, marks in {"voice": truth, "heard": heard}.items():
        print(f"  {title}  {''.join('#' if mark else '.' for mark in marks)}")
    print(f"Share of frames right  {np.mean(heard == truth):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/voice_detector"), help="folder (default: %(default)s)")
    main(parser.parse_args().out)
