"""Spans of time and clean clips as targets. The oracle runs each clip alone in onnxruntime."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from onnxfit.errors import InvalidSpec
from tests.audio.sounds import AT_ITS_RATE, RATE, as_files, classifier, denoiser, frame_classifier, scores, tone, train
from tests.data.images.pictures import zipped
from tests.jobs import predict
from tests.models import initializers, model_of, node, random


def beeps(rows=10):
    """Noise with a low and then a high beep. The last clip has neither. Spans are in samples."""
    clips, spans = {}, {}
    for row, length in enumerate(np.random.default_rng(0).integers(600, 1000, rows)):
        name = f"{row:02}.wav"
        clips[name] = random(row, length, scale=0.02)
        spans[name] = [(43 + 20 * (row % 5), 263, "low"), (343, 503 + 20 * (row % 5), "high")] if row < rows - 1 else []
        for start, end, label in spans[name]:
            clips[name][start:end] += tone(400 if label == "low" else 1600, end - start)
    return clips, spans


CLIPS, SPANS = beeps()
TABLE = "".join(f"{name},{start / RATE},{end / RATE},{label}\n" for name in SPANS for start, end, label in SPANS[name])
DATA = zipped(as_files(CLIPS) | {"spans.csv": f"file,start,end,label\n{TABLE}"})


def labels_at(middles, name):
    """0 between the spans, 1 for `high` and 2 for `low`."""
    labels = np.zeros(len(middles), np.int64)
    for start, end, label in SPANS[name]:
        labels[(start <= middles) & (middles < end)] = 1 + (label == "low")
    return labels


def frames_and_labels(model):
    outputs = {name: predict(model, {"audio": samples[None]})[0] for name, samples in CLIPS.items()}
    labels = [labels_at(20 + 20 * np.arange(len(output)), name) for name, output in outputs.items()]
    return torch.tensor(np.concatenate(list(outputs.values()))), torch.tensor(np.concatenate(labels))


@pytest.mark.parametrize("batch_size", [1, 4])
def test_one_score_for_each_frame_is_compared_with_whether_a_span_covers_it(bench, batch_size):
    model = frame_classifier(1, "Sigmoid")
    output, labels = frames_and_labels(model)
    found = scores(bench, model, DATA, batch_size=batch_size)

    assert found["loss"] == pytest.approx(float(F.binary_cross_entropy(output[:, 0], (labels > 0).float())), rel=1e-4)
    assert found["accuracy"] == pytest.approx(float(((output[:, 0] > 0.5) == (labels > 0)).float().mean()))


def test_class_weights_count_only_real_frames(bench):
    output, labels = frames_and_labels(frame_classifier())
    losses = F.binary_cross_entropy_with_logits(output[:, 0], (labels > 0).float(), reduction="none")
    wanted = (losses[labels > 0].mean() + losses[labels == 0].mean()) / 2
    found = scores(bench, frame_classifier(), DATA, losses=[{"class_weights": "balanced"}])

    assert found["loss"] == pytest.approx(float(wanted), rel=1e-5)


def test_an_output_with_a_class_to_spare_has_it_for_the_time_between_spans(bench):
    output, labels = frames_and_labels(frame_classifier(3))
    job = train(bench, frame_classifier(3), DATA, optimizer={"learning_rate": 0.03}, epochs=20, validation=None)

    assert job.spec.classes == ["background", "high", "low"]
    assert job.result.before.loss == pytest.approx(float(F.cross_entropy(output, labels)), rel=1e-5)
    assert job.result.after["accuracy"] > 0.9


def test_classes_give_the_order_and_a_label_that_they_lack_is_named(bench):
    output, labels = frames_and_labels(frame_classifier(3))
    found = scores(bench, frame_classifier(3), DATA, classes=["low", "high", "silence"])

    assert found["loss"] == pytest.approx(float(F.cross_entropy(output, 2 - labels)), rel=1e-5)
    with pytest.raises(InvalidSpec, match="the label 'low', which is not among"):
        scores(bench, frame_classifier(3), DATA, classes=["background", "high", "other"])


def test_an_output_with_a_sigmoid_for_each_label_gets_a_target_for_each(bench):
    output, labels = frames_and_labels(frame_classifier(2, "Sigmoid"))
    wanted = F.binary_cross_entropy(output, F.one_hot(labels)[:, 1:].float())
    job = train(bench, frame_classifier(2, "Sigmoid"), DATA, optimizer={"learning_rate": 0.03}, validation=None)

    assert job.result.before.loss == pytest.approx(float(wanted), rel=1e-4)
    assert job.result.improved


def test_the_frames_that_pad_a_clip_to_a_fixed_length_do_not_count(bench):
    model = frame_classifier(shape=("N", 1020))
    outputs, labels = [], []
    for name, samples in CLIPS.items():
        real = int(np.ceil(len(samples) / 20.4))
        outputs.append(predict(model, {"audio": [np.pad(samples, (0, 1020 - len(samples)))]})[0, :real, 0])
        labels.append(labels_at(20.4 * (np.arange(real) + 0.5), name) > 0)
    wanted = F.binary_cross_entropy_with_logits(
        *(torch.tensor(np.float32(np.hstack(each))) for each in (outputs, labels))
    )

    assert scores(bench, model, DATA)["loss"] == pytest.approx(float(wanted), rel=1e-5)


def streaming(has_state, rows="N"):
    """It takes a frame of 24 samples for each 16."""
    nodes = [node("MatMul", ["frame", "W"], ["bands"]), node("Abs", ["bands"], ["energy"])]
    nodes.append(node("Mean", ["energy", "h"], ["hn"]) if has_state else node("Identity", ["energy"], ["hn"]))
    nodes.append(node("Gemm", ["hn", "V", "b"], ["logits"]))
    inputs, outputs = {"frame": [rows, 24]}, {"logits": [rows, 1]}
    if has_state:
        inputs["h"] = outputs["hn"] = ["N", 4]
    return model_of(nodes, inputs, outputs, {"W": random(0, 24, 4), "V": random(1, 4, 1), "b": random(2, 1)})


def streamed_loss(model):
    session, logits, labels = onnxruntime.InferenceSession(model.SerializeToString()), [], []
    for name, samples in CLIPS.items():
        padded, state = (
            np.pad(samples, (8, 16)),
            dict.fromkeys(["h"][: len(model.graph.input) - 1], np.zeros((1, 4), "f")),
        )
        for start in range(0, len(samples), 16):
            logit, *new = session.run(None, {"frame": padded[None, start : start + 24], **state})
            state = dict(zip(state, new, strict=True))
            logits.append(logit.item())
            labels.append(float(labels_at(np.array([start + 8]), name)[0] > 0))
    return float(F.binary_cross_entropy_with_logits(torch.tensor(logits), torch.tensor(labels)))


@pytest.mark.parametrize(("has_state", "rows"), [(True, "N"), (False, "N"), (False, 1)])
def test_a_streaming_model_gets_frames_that_end_with_their_step(bench, has_state, rows):
    preprocess = {"audio": AT_ITS_RATE["audio"] | {"frame_step": 16}}
    spec = {"optimizer": {"learning_rate": 0.03}, "epochs": 2, "batch_size": 4, "validation": None}
    job = train(bench, streaming(has_state, rows), DATA, preprocess=preprocess, **spec)

    assert job.result.before.loss == pytest.approx(streamed_loss(streaming(has_state)), rel=1e-5)
    assert job.result.after.loss == pytest.approx(streamed_loss(job.model), rel=1e-5)
    assert job.result.improved
    assert bench.check(job.model, DATA).spec.preprocess == job.spec.preprocess


def test_a_streaming_model_is_refused_until_its_step_is_stated(bench):
    with pytest.raises(InvalidSpec, match=r"takes 24 samples at a time\. Give the `frame_step`"):
        scores(bench, streaming(True), DATA)


def test_spans_are_refused_for_a_model_with_one_answer_for_a_clip(bench):
    with pytest.raises(InvalidSpec, match="needs an output with scores for each frame"):
        scores(bench, classifier(), DATA)


CLEAN = {f"{row}.wav": tone(200 + 30 * row, 300 + 40 * row) for row in range(8)}
NOISY = {name: samples + random(len(samples), len(samples), scale=0.1) for name, samples in CLEAN.items()}
PAIRS = {f"noisy/{name}": NOISY[name] for name in NOISY} | {f"clean/{name}": CLEAN[name] for name in CLEAN}


def errors(model, length=None, channels=1):
    found = []
    for name, samples in NOISY.items():
        fitted = np.pad(samples, (0, length))[:length] if length else samples
        output = predict(model, {"audio": np.tile(fitted, (1, channels, 1))})[0, :, : len(samples)]
        found.append((output - CLEAN[name][:length]).ravel())
    return np.concatenate(found)


@pytest.mark.parametrize(("length", "channels"), [(None, 1), (450, 1), (None, 2)])
def test_a_denoisers_scores_are_those_of_the_real_samples(bench, length, channels):
    model = denoiser(length or "samples", channels)
    wanted = errors(model, length, channels)

    for size in (1, 3):
        found = scores(bench, model, zipped(as_files(PAIRS)), batch_size=size)
        assert (found["loss"], found["mae"]) == pytest.approx((np.mean(wanted**2), np.abs(wanted).mean()), rel=1e-5)


def test_a_denoiser_learns_from_a_table_of_pairs(bench):
    table = "before,after\n" + "".join(f"noisy/{name},clean/{name}\n" for name in NOISY)
    data = zipped(as_files(PAIRS) | {"pairs.csv": table})
    spec = {"optimizer": {"learning_rate": 0.02}, "epochs": 20, "batch_size": 4, "losses": [{"kind": "mae"}]}
    job = train(bench, denoiser(), data, target="after", validation=None, **spec)

    assert job.result.after.loss == pytest.approx(np.abs(errors(job.model)).mean(), rel=1e-5)
    assert job.result.after.loss < 0.3 * job.result.before.loss
    with pytest.raises(InvalidSpec, match="Say which to predict with `target`"):
        train(bench, denoiser(), data)


def test_padding_stays_out_of_a_compiled_step(bench):
    spec = {"optimizer": {"kind": "sgd", "learning_rate": 0.02}, "epochs": 3, "batch_size": 4, "validation": None}
    eager, compiled = (train(bench, denoiser(450), zipped(as_files(PAIRS)), compile=on, **spec) for on in ("off", "on"))

    assert compiled.progress.compiled
    assert compiled.result.after.loss == pytest.approx(eager.result.after.loss, rel=1e-4)


def u_net():
    """Its skip connection fits only a multiple of 12 samples."""
    nodes = [
        node("Conv", ["audio", "down"], ["coarse"], strides=[12]),
        node("ConvTranspose", ["coarse", "up"], ["fine"], strides=[12]),
        node("Add", ["audio", "fine"], ["denoised"]),
    ]
    shape = ["N", 1, "samples"]
    return model_of(
        nodes, {"audio": shape}, {"denoised": shape}, {"down": random(0, 2, 1, 12), "up": random(1, 2, 1, 12)}
    )


def test_a_u_net_gets_each_clip_padded_to_a_length_that_it_runs_on(bench):
    wanted = []
    for name, samples in NOISY.items():
        output = predict(u_net(), {"audio": np.pad(samples, (0, -len(samples) % 12))[None, None]})
        wanted.append(output[0, 0, : len(samples)] - CLEAN[name])
    job = train(bench, u_net(), zipped(as_files(PAIRS)), optimizer={"learning_rate": 0.01}, epochs=1, validation=None)

    assert job.spec.preprocess["noisy"].multiple == 12
    assert job.result.before.loss == pytest.approx(np.mean(np.hstack(wanted) ** 2), rel=1e-5)


def test_a_new_head_gets_a_class_for_each_label_of_the_spans(bench):
    job = train(
        bench, frame_classifier(5), DATA, head={}, optimizer={"learning_rate": 0.03}, epochs=20, validation=None
    )
    output, labels = frames_and_labels(job.model)

    assert job.spec.classes == ["background", "high", "low"]
    assert (output.argmax(1) == labels).float().mean() > 0.9


def test_padding_for_shared_calls_is_in_no_loss_of_training_and_in_no_score(bench):
    weights = [torch.tensor(each, requires_grad=True) for each in initializers(denoiser()).values()]
    squares = []
    for name, samples in NOISY.items():
        length = next(each for each in (300, 420, 580) if each >= len(samples))  # each within 30% of its clips
        padded = torch.tensor(np.pad(samples, (0, length - len(samples))))[None]
        output = F.conv1d(F.conv1d(padded, *weights[:2], padding=4).tanh(), *weights[2:], padding=4)
        squares.append((output[0, : len(samples)] - torch.tensor(CLEAN[name])).square())
    torch.cat(squares).mean().backward()

    preprocess = {"audio": AT_ITS_RATE["audio"] | {"padding": 0.3}}
    spec = {"optimizer": {"kind": "sgd", "learning_rate": 0.01}, "epochs": 1, "validation": None}
    job = train(bench, denoiser(), zipped(as_files(PAIRS)), preprocess=preprocess, **spec)

    for weight, found in zip(weights, initializers(job.model).values(), strict=True):
        np.testing.assert_allclose(found, (weight - 0.01 * weight.grad).detach(), atol=1e-6)
    assert job.result.after.loss == pytest.approx(np.mean(errors(job.model) ** 2), rel=1e-5)


def test_only_an_automatic_job_pads_its_clips_unasked(bench):
    for rate, padding in {"auto": 0.3, 0.01: 0}.items():
        spec = {"preprocess": AT_ITS_RATE, "optimizer": {"learning_rate": rate}}
        assert bench.check(denoiser(), zipped(as_files(PAIRS)), **spec).spec.preprocess["noisy"].padding == padding


def test_a_streaming_denoiser_is_scored_on_the_samples_that_its_frames_make(bench):
    nodes = [node("Gemm", ["x", "W", "h"], ["sum"]), node("Tanh", ["sum"], ["hn"]), node("MatMul", ["hn", "V"], ["y"])]
    stored = {"W": random(0, 16, 8), "V": random(1, 8, 16)}
    model = model_of(nodes, {"x": [1, 16], "h": [1, 8]}, {"y": [1, 16], "hn": [1, 8]}, stored)
    wanted = []
    for name, samples in NOISY.items():
        state, outputs = np.zeros(8), []
        for frame in np.pad(samples, (0, -len(samples) % 16)).reshape(-1, 16):
            state = np.tanh(frame @ stored["W"] + state)
            outputs.append(state @ stored["V"])
        wanted.append(np.hstack(outputs)[: len(samples)] - CLEAN[name])
    preprocess = {"audio": AT_ITS_RATE["audio"] | {"frame_step": 16}}

    found = scores(bench, model, zipped(as_files(PAIRS)), preprocess=preprocess)

    assert found["loss"] == pytest.approx(np.mean(np.hstack(wanted) ** 2), rel=1e-4)


@pytest.mark.slow
def test_two_replicas_end_where_one_does(bench, forking):
    spec = {"optimizer": {"kind": "sgd", "learning_rate": 0.01}, "epochs": 2, "batch_size": 4, "validation": None}
    one, two = (train(bench, denoiser(), zipped(as_files(PAIRS)), replicas=count, **spec) for count in (1, 2))

    assert two.result.after.loss == pytest.approx(one.result.after.loss, rel=1e-5)
