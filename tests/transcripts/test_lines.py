"""Images of lines of text, against a reading of each line by itself in onnxruntime."""

import io
import zipfile

import jiwer
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from onnxfit.errors import InvalidSpec
from onnxfit.planning.planner import make_plan
from tests.jobs import predict
from tests.models import node, value
from tests.training import plain_torch
from tests.transcripts import tiny
from tests.transcripts.tiny import CLASSES, evaluate

LINES = tiny.texts(24)


def scaled(**settings):
    return {"classes": CLASSES, "preprocess": {"*": {"kind": "image", "scale": 1 / 255, **settings}}}


def alone(model, line, width=0, keras=False):
    """The scores for one line, padded with white up to `width`."""
    pixels = tiny.picture(line) / np.float32(255)
    pixels = np.pad(pixels, [(0, 0), (0, max(0, width - pixels.shape[1]))], constant_values=1)
    return predict(model, {"image": pixels.T[None, ..., None] if keras else pixels[None, None]})


def mean_loss(scores, lines=LINES):
    return np.mean([tiny.ctc(each, tiny.labels_of([line])) for each, line in zip(scores, lines, strict=True)])


@pytest.mark.parametrize(("width", "keras"), [("W", False), (48, False), ("W", True), (48, True)])
def test_each_line_keeps_its_shape(bench, width, keras):
    model = tiny.line_reader(width, keras=keras)

    found = evaluate(bench, model, tiny.pictures(LINES, scale=3), **scaled(interpolation="nearest"))

    scores = [alone(model, line, 0 if width == "W" else width, keras) for line in LINES]
    assert found.scores.loss == pytest.approx(mean_loss(scores), rel=1e-4)
    assert found.scores.model_dump()["cer"] == pytest.approx(jiwer.cer(LINES, [tiny.read(each[0]) for each in scores]))


def test_a_line_that_is_too_wide_is_narrowed_and_not_cut(bench):
    model, lines = tiny.line_reader(16), ["ab c", "a"]

    found = evaluate(bench, model, tiny.pictures(lines), **scaled(interpolation="nearest"))

    narrowed = predict(model, {"image": tiny.picture(lines[0])[None, None, :, 1::2] / np.float32(255)})
    assert found.scores.loss == pytest.approx(mean_loss([narrowed, alone(model, "a", 16)], lines), rel=1e-4)


def test_paddleocrs_models_need_no_settings(bench):
    model = tiny.line_reader(channels=3)
    model.metadata_props.add(key="character", value="a\nb\nc")
    lines = ["ab", "c a", "abc " * 11 + "b"]

    found = evaluate(bench, model, tiny.pictures(lines, "path,writer,transcription"))

    normalised = [tiny.picture(line) / np.float32(127.5) - 1 for line in lines]
    padded = [np.pad(pixels, [(0, 0), (0, max(0, 320 - pixels.shape[1]))]) for pixels in normalised]
    scores = [predict(model, {"image": np.tile(pixels, (1, 3, 1, 1))}) for pixels in padded]
    assert found.scores.loss == pytest.approx(mean_loss(scores, lines), rel=1e-4)


def test_it_learns_to_read_wider_lines_than_it_saw(bench):
    adam = {"optimizer": {"learning_rate": 0.2}, "epochs": 30, "batch_size": 16}
    job = bench.train(tiny.line_reader(), tiny.pictures(tiny.texts(32)), **adam, **scaled())

    wider = [f"{line} {line}" for line in tiny.texts(20, seed=1)]
    assert jiwer.cer(wider, [tiny.read(alone(job.model, line)[0]) for line in wider]) < 0.02
    assert make_plan(job.spec, bench.files, bench.scratch()).spec == job.spec
    again = evaluate(bench, job.model, tiny.pictures(wider))
    assert again.scores.loss == pytest.approx(mean_loss([alone(job.model, line) for line in wider], wider), rel=1e-3)


def test_the_names_of_class_folders_are_the_texts(bench):
    lines = ["ab", "c a", "ab", "cc"]
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for row, line in enumerate(lines):
            with archive.open(f"{line}/{row}.png", "w") as file:
                Image.fromarray(tiny.picture(line)).save(file, "png")

    found = evaluate(bench, tiny.line_reader(), buffer.getvalue(), **scaled())

    wanted = mean_loss([alone(tiny.line_reader(), line) for line in lines], lines)
    assert found.scores.loss == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{"flip": "horizontal"}, {"random_shift": 0.1}, {"random_scale": [1, 2]}, {"resize": [8, 48], "crop": [8, 32]}],
)
def test_settings_that_would_change_the_text_are_refused(bench, settings):
    with pytest.raises(InvalidSpec, match="mirror or cut off"):
        bench.check(tiny.line_reader(), tiny.pictures(LINES), **scaled(**settings))


def test_a_text_that_is_too_long_for_its_own_line_is_named(bench):
    with zipfile.ZipFile(io.BytesIO(tiny.pictures(["abc abc", "a"]))) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if name.endswith(".png")}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in (files | {"lines.csv": "file,text\n0.png,abc abc\n1.png,abcab"}).items():
            archive.writestr(name, content)

    with pytest.raises(InvalidSpec, match=r"row 2: 'abcab' is too long. It needs 5 frames, but the model gives 4"):
        bench.check(tiny.line_reader(), buffer.getvalue(), **scaled())


def with_a_mean_over_the_width(order):
    """A reader whose scores any padding would change."""
    model = tiny.line_reader()
    del model.graph.node[-1]
    model.graph.node.extend(
        [
            node("ReduceMean", ["columns"], ["mean"], axes=[2]),
            node("Sub", ["columns", "mean"], ["centred"]),
            node("Transpose", ["centred"], ["scores"], perm=order),
        ]
    )
    model.graph.output[0].CopyFrom(value("scores", [["N", 5, "T"][axis] for axis in order]))
    return model


@pytest.mark.parametrize("order", [[0, 2, 1], [2, 0, 1], [0, 1, 2]])
def test_lines_are_scored_alone_and_train_padded_to_the_widest_of_their_batch(bench, order):
    model, lines = with_a_mean_over_the_width(order), ["a", "bc", "c", "ab c", "b", "aa"]
    sgd = {"optimizer": {"kind": "sgd", "learning_rate": 0.1}, "epochs": 3, "batch_size": 2, "shuffle": False}

    job = bench.train(model, tiny.pictures(lines), **scaled(), **sgd)

    def loss(weights, batch):
        texts = [lines[row] for row in batch["row"]]
        widest = 8 * max(map(len, texts))
        pixels = [np.pad(tiny.picture(text), [(0, 0), (0, widest - 8 * len(text))], "edge") for text in texts]
        columns = F.conv2d(torch.tensor(np.stack(pixels) / 255)[:, None], weights["W"], weights["b"], (1, 2))[:, :, 0]
        scores = (columns - columns.mean(2, keepdim=True)).mT
        return tiny.ctc(scores, tiny.labels_of(texts), frames=[4 * len(text) for text in texts])

    wanted, curve = plain_torch.train(
        model, {"row": np.arange(6)}, loss, lambda w: torch.optim.SGD(w.values(), 0.1), batch_size=2
    )
    plain_torch.assert_same(job, wanted, curve)
    to_rows_first = np.argsort(order)[[0, 2, 1]]
    scores = [alone(job.model, line).transpose(to_rows_first) for line in lines]
    assert job.result.after.loss == pytest.approx(mean_loss(scores, lines), rel=1e-4)


def test_a_recogniser_that_comes_with_no_alphabet_is_asked_for_it(bench):
    with pytest.raises(InvalidSpec, match="nothing names the alphabet"):
        bench.check(tiny.line_reader(), tiny.pictures(LINES), preprocess=scaled()["preprocess"])
