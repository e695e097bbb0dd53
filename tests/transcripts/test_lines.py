"""Images of lines of text, against a reading of each line by itself in onnxruntime."""

import io
import zipfile

import jiwer
import numpy as np
import pytest
from PIL import Image

from onnxfit.errors import InvalidSpec
from onnxfit.planning.planner import make_plan
from tests.jobs import predict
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
    job = bench.train(tiny.line_reader(), tiny.pictures(tiny.texts(100)), epochs=25, **scaled())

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
