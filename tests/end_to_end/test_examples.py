"""The five reference workloads, run as a user runs them."""

import gzip
import re
import runpy
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

from tests.service import environment

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(service):
    def output_of(example, *arguments):
        variables = environment(url=service.url)
        command = [sys.executable, EXAMPLES / example, *arguments]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return output_of


def figures(output, label):
    """The numbers on the line that starts with `label`."""
    (rest,) = re.findall(rf"^ *{re.escape(label)}  (.*)", output, re.MULTILINE)
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,.]*", rest)]


def stand_in(rows, seed):
    """Noise, with a bright bar whose place is the label."""
    image, label = np.random.default_rng(seed).integers(100, size=(rows, 28, 28), dtype=np.uint8), np.arange(rows) % 10
    image[np.arange(rows), 4 + 2 * label] = 255
    return {"image": image, "label": label}


@pytest.mark.slow
def test_nesterov_example_ends_near_the_published_losses_and_plots_them(run, tmp_path):
    output = run("nesterov.py", "--out", tmp_path)

    for label, published in {"plain": [3399, 0.088], "elastic penalty": [3121, 0.101]}.items():
        first, last, *beside = figures(output, label)
        assert first > 500
        assert last < 0.25
        assert beside == published
    assert len(re.findall(r"^  (coefficient|intercepts)", output, re.MULTILINE)) == 6
    assert "shape_tensor" not in output
    assert "seed 0" in output
    plot = (tmp_path / "losses.svg").read_text()
    assert all(text in plot for text in ("scikit-learn", "onnxfit, plain", "onnxfit, elastic penalty", "log scale"))


@pytest.mark.slow
def test_training_graph_example_ends_near_the_published_loss_which_is_the_mse(run):
    output = run("training_graph.py")

    first, last, *beside = figures(output, "plain SGD")
    assert first > 500
    assert last < 0.25
    assert beside == [10357, 0.065]
    assert figures(output, "the graph's loss") == pytest.approx(figures(output, "scikit-learn's MSE"), rel=1e-3)


@pytest.mark.slow
def test_mnist_example_shows_its_compiled_step_and_takes_no_stand_in_for_mnist(run, tmp_path):
    np.savez(tmp_path / "train.npz", **stand_in(5000, seed=0))
    np.savez(tmp_path / "test.npz", **stand_in(200, seed=1))

    output = run("mnist_compiled.py", tmp_path)

    assert re.search(r"step\.txt, which has \d{2,} lines:\n  \S", output)
    assert "After 1,001 compiled steps" in output
    assert figures(output, "accuracy on these test images")[0] > 0.9
    assert "not MNIST" in output
    assert "MNIST test accuracy" not in output


@pytest.mark.parametrize("layout", ["two archives", "keras", "idx", "gzipped idx"])
def test_digits_are_read_in_each_layout_from_a_folder_and_a_url(layout, tmp_path, monkeypatch):
    digits, sets = runpy.run_path(EXAMPLES / "_digits.py"), (stand_in(12, seed=0), stand_in(5, seed=1))
    with pytest.raises(digits["NoDigits"], match="It must hold"):
        digits["load"](str(tmp_path))
    write_digits(tmp_path, layout, *sets)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for folder in (str(tmp_path), f"http://127.0.0.1:{server.server_port}"):
            for source in [folder, f"{folder}/mnist.npz"] if layout == "keras" else [folder]:
                np.testing.assert_equal(digits["load"](source), sets)
        server.shutdown()


def write_digits(folder, layout, train, test):
    if layout == "two archives":
        np.savez(folder / "train.npz", **train)
        np.savez(folder / "test.npz", **test)
    elif layout == "keras":
        arrays = {"x_train": train["image"], "y_train": train["label"], "x_test": test["image"]}
        np.savez(folder / "mnist.npz", y_test=test["label"], **arrays)
    else:
        for part, columns in {"train": train, "t10k": test}.items():
            for name, array in columns.items():
                content = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes() + array.astype("u1").tobytes()
                suffix, content = ("", content) if layout == "idx" else (".gz", gzip.compress(content))
                (folder / f"{part}-{name}s-idx{array.ndim}-ubyte{suffix}").write_bytes(content)


def test_sparse_adagrad_example_equals_the_formula_to_each_precision(run):
    rows = [line.split() for line in run("sparse_adagrad.py").splitlines() if line.startswith("float")]

    assert [row[0] for row in rows] == ["float16", "float32", "float64", "float32"]
    for dtype, _, _, moved, error, untouched in rows:
        assert float(moved) > 0.1
        assert float(error) < 10 * np.finfo(dtype).eps
        assert untouched == "unchanged"


def test_training_session_example_is_told_each_loss_and_trains_only_its_subset(run):
    output = run("training_session.py")

    rows = np.array([line.split() for line in output.splitlines() if re.match(r" +\d+ +\d+ ", line)], float)
    epoch, step, loss, price, kind, l1, l2 = rows.T
    assert (epoch.tolist(), step.tolist()) == (list(range(1, 9)), list(range(20, 161, 20)))
    assert loss == pytest.approx(0.5 * price + kind, abs=2e-4)
    assert loss[-1] < loss[0] / 3
    assert min(*l1, *l2) > 0
    assert figures(output, "trunk_place") == [0]
    assert all(figures(output, name)[0] > 0 for name in ("trunk_size", "head_price", "head_kind"))


@pytest.mark.slow
def test_detector_example_finds_both_shapes(run, tmp_path):
    output = run("detector.py", "--out", tmp_path)

    assert all(figures(output, name)[0] > 0.9 for name in ("disc", "square", "mean"))


@pytest.mark.slow
def test_segmenter_example_finds_both_shapes(run, tmp_path):
    output = run("segmenter.py", "--out", tmp_path)

    assert all(figures(output, name)[0] > 0.9 for name in ("disc", "square", "mean"))


@pytest.mark.slow
def test_retrieval_example_learns_the_products_names(run, tmp_path):
    before, after = figures(run("retrieval.py", "--out", tmp_path), "recall_at_1")

    assert before < 0.6
    assert after > 0.9


@pytest.mark.slow
def test_tagger_example_tags_names_that_it_never_saw(run, tmp_path):
    output = run("tagger.py", "--out", tmp_path)

    assert figures(output, "Entity F1 on the held-out sentences")[0] > 0.9
    assert "Maria/B-PER Kowalski/I-PER flew/O to/O Helsinki/B-LOC" in output


@pytest.mark.slow
def test_reranker_example_puts_the_answer_first(run, tmp_path):
    assert figures(run("reranker.py", "--out", tmp_path), "recall_at_1")[0] > 0.9


@pytest.mark.slow
def test_forecaster_example_beats_the_last_value(run, tmp_path):
    output = run("forecaster.py", "--out", tmp_path)

    assert figures(output, "after")[0] < 0.5 * figures(output, "repeating the last value")[0]


@pytest.mark.slow
def test_clip_classifier_example_tells_the_three_pitches_apart(run, tmp_path):
    assert figures(run("clip_classifier.py", "--out", tmp_path), "held-out accuracy")[0] > 0.9


@pytest.mark.slow
def test_denoiser_example_cleans_a_new_clip(run, tmp_path):
    output = run("denoiser.py", "--out", tmp_path)

    assert figures(output, "denoised")[0] > figures(output, "noisy")[0] + 5


@pytest.mark.slow
def test_voice_detector_example_hears_the_voice_in_a_new_recording(run, tmp_path):
    assert figures(run("voice_detector.py", "--out", tmp_path), "Share of frames right")[0] > 0.9
