"""The first page: from files to a job."""

import json
import re

import numpy as np
import onnx
from playwright.sync_api import expect

from tests import models
from tests.api.dashboard.browsing import (
    QUICK,
    button,
    card,
    downloaded,
    drop,
    edit_json,
    link,
    opened_job,
    rows_of,
    visit,
)
from tests.planning.inputs import tiny

KINDS = ["fern", "moss", "vine"]


def plants():
    """A table with an id, a missing value, and no column that is called like a target."""
    data = models.classification(rows=101, features=2)
    rows = [f"{id},{a:.3f},{b:.3f},{KINDS[kind]}" for id, ((a, b), kind) in enumerate(zip(*data.values(), strict=True))]
    return "\n".join(["id,height,width,kind", "0,,1.5,fern", *rows[1:]]).encode()


def test_dropped_model_and_table_come_back_as_a_better_model(page, service):
    visit(page, "/")
    plan = card(page, "Plan")
    expect(button(page, "Train")).to_be_disabled()

    drop(page.locator("h1"), {"net.onnx": models.mlp((2, 8, 3)), "plants.csv": plants()})
    expect(card(page, "Model")).to_contain_text("X float32[N, 2]")
    expect(card(page, "Data")).to_contain_text("fern, moss, vine")
    expect(plan).to_contain_text("Pick the column to predict")
    page.get_by_label("Use id").uncheck()
    page.get_by_label("Column to predict").select_option("kind")
    expect(plan.get_by_role("alert")).to_contain_text("height")
    expect(button(page, "Train")).to_be_disabled()
    button(page, "Leave those rows out").click()
    expect(page.get_by_label("Leave out rows with missing values")).to_be_checked()
    page.get_by_label("Epochs").fill("12")
    edit_json(page, compile="off")
    for choice in ("X ← height, width", "cross entropy", "12 epochs in 48 steps", "4 folds", "Rows dropped"):
        expect(plan).to_contain_text(choice)
    button(page, "Train").click()

    job = service.wait(opened_job(page))
    assert job["result"]["improved"]
    assert (job["spec"]["validation"]["folds"], job["spec"]["ignore"]) == (4, ["id"])
    expect(page.locator("h1")).to_have_text("net on plants")
    accuracy = card(page, "Before and after").locator(".tile", has_text="Accuracy")
    before, after = (job["result"][when]["accuracy"] for when in ("before", "after"))
    expect(accuracy).to_have_text(f"Accuracy{after:.0%}was {before:.0%}better")
    counts = zip(KINDS, job["result"]["confusion"], strict=True)
    assert rows_of(card(page, "Confusion matrix")) == [[kind, *map(str, row)] for kind, row in counts]
    name, content = downloaded(page, link(page, "Download model"))
    assert (name, content) == ("net-retrained.onnx", service.http.get(f"/v1/jobs/{job['id']}/model").content)


def test_external_data_and_a_tokenizer_may_follow_the_model(page, project, tmp_path):
    path = tmp_path / "text.onnx"
    onnx.save(tiny.language_model(), path, save_as_external_data=True, location="weights", size_threshold=100)
    (tmp_path / "tokenizer.json").write_text(tiny.tokenizer().to_str())
    visit(page, "/")

    page.get_by_label("Upload a model").set_input_files(path)
    expect(card(page, "Model").get_by_role("alert")).to_contain_text("keeps weights in 'weights'")
    page.get_by_label("Upload a model").set_input_files([tmp_path / "weights", tmp_path / "tokenizer.json"])
    expect(card(page, "Model")).to_contain_text("Tokenizer")
    page.get_by_label("new last layer").check()
    drop(card(page, "Data"), {"reviews": tiny.reviews()})

    expect(card(page, "Plan")).to_contain_text(re.compile("Tokenised.*text.*Classes.*bad, good"))
    [model] = project.get("/v1/models")["items"]
    assert model["tokenizer_sha256"]


def test_ambiguous_table_is_read_again_with_an_option(page, project):
    visit(page, "/")
    data = card(page, "Data")

    drop(data, {"prices.csv": b"size;price\n1;1,234\n2;2,345\n"})
    expect(data.get_by_role("alert")).to_contain_text("decimal")
    data.get_by_label("decimal").select_option("comma")
    button(page, "Read again").click()

    expect(data).to_contain_text("1.234 to 2.345")


def test_model_that_cannot_be_trained_says_why(page, project):
    visit(page, "/")
    drop(card(page, "Model"), {"broken.onnx": b"no model"})
    expect(card(page, "Model").get_by_role("alert")).to_contain_text("Invalid model")

    weightless = models.model_of([models.node("Relu", ["X"], ["Y"])], {"X": ["N", 10]}, {"Y": ["N", 10]})
    drop(card(page, "Model"), {"relu.onnx": weightless, "data.npz": models.regression()})

    expect(card(page, "Data")).to_contain_text("100 rows")
    expect(card(page, "Plan")).to_contain_text("cannot be trained")
    [model] = project.get("/v1/models")["items"]
    expect(card(page, "Model")).to_contain_text(model["problems"][0]["detail"].replace("`", ""))
    expect(button(page, "Train")).to_be_disabled()


def test_fields_and_json_follow_each_other(page, project):
    model, dataset = project.upload_model(models.mlp()), project.upload_dataset(models.regression())
    visit(page, f"/?model={model['id']}&dataset={dataset['id']}")
    editor, plan = page.get_by_label("The spec as JSON"), card(page, "Plan")

    edit_json(page, epoch=3)
    expect(plan.get_by_role("alert")).to_contain_text("did you mean 'epochs'")
    editor.fill('{"epochs": ')
    expect(plan.get_by_role("alert")).to_contain_text("JSON")
    expect(button(page, "Train")).to_be_disabled()
    editor.fill('{"epochs": 3, "seed": 7, "validation": {"fraction": 0.07}, "optimizer": {"kind": "sgd"}}')
    expect(page.get_by_label("Rows held out")).to_have_value("7")
    expect(page.get_by_label("Optimizer")).to_have_value("sgd")
    page.get_by_label("Rows held out").fill("0")
    page.get_by_label("Learning rate").press_sequentially("1e-3")

    assert json.loads(editor.input_value()) == {
        "epochs": 3,
        "seed": 7,
        "validation": None,
        "optimizer": {"kind": "sgd", "learning_rate": 0.001},
    }
    expect(plan).to_contain_text("3 epochs in 12 steps")


def test_job_is_run_again_with_another_target(page, project):
    x = models.random(0, 40, 3)
    table = "\n".join(["a,b,c", *(",".join(map(str, row)) for row in np.round(x, 3))]).encode()
    dataset = project.upload_dataset(table, "abc.csv")
    job = project.submit(models.mlp((2, 1)), dataset["id"], target="c", **QUICK)
    visit(page, f"/jobs/{job}")

    link(page, "Run again").click()
    expect(card(page, "Plan")).to_contain_text("X ← a, b")
    expect(page.get_by_label("Learning rate")).to_have_value("0.05")
    page.get_by_label("Column to predict").select_option("a")

    expect(card(page, "Plan")).to_contain_text("X ← b, c")


def test_stored_model_and_data_are_trained_by_keyboard_alone(page, project):
    project.upload_model(models.mlp())
    project.upload_dataset(models.regression())
    visit(page, "/")

    def tab_to(control):
        for _ in range(30):
            page.keyboard.press("Tab")
            if control.evaluate("control => control === document.activeElement"):
                return
        raise AssertionError(f"Tab does not reach {control}")

    tab_to(button(page, "Skip to the content"))
    page.keyboard.press("Enter")
    for noun in ("model", "dataset"):
        tab_to(page.get_by_label(f"Stored {noun}s"))
        for key in ("ArrowDown", "Tab", "Enter"):
            page.keyboard.press(key)
    expect(link(page, "data.npz")).to_be_focused()
    tab_to(page.get_by_label("Epochs"))
    page.keyboard.type("5")
    page.keyboard.press("Enter")

    job = project.wait(opened_job(page))
    expect(link(page, "Download model")).to_be_visible()
    tab_to(page.get_by_role("img", name="Loss."))
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    legend = page.locator(".legend").first
    expect(legend).to_contain_text("epoch 2")
    second = project.curves(job["id"])["train/loss"]["value"][1]
    assert float(legend.locator("b").last.inner_text()) == float(f"{second:.3g}")


def test_old_rows_are_picked_and_get_tiles_of_their_own(page, project):
    model, dataset = project.upload_model(models.mlp()), project.upload_dataset(models.regression())
    project.upload_dataset(models.regression(50, seed=1), "old.npz")
    visit(page, f"/?model={model['id']}&dataset={dataset['id']}")

    page.get_by_label("Old rows to stay good on").select_option(label="old.npz")
    page.get_by_label("Learning rate").fill("0.05")
    for choice in ("Stays good on", "20% of the rows"):
        expect(card(page, "Plan")).to_contain_text(choice)
    button(page, "Train").click()

    expect(card(page, "On the old rows")).to_contain_text("On 10 old rows that the job did not train on")


def test_data_that_does_not_belong_is_refused_and_a_kept_original_is_told(page, project):
    x, weights = np.abs(models.random(0, 60, 3)).round(3) + 1, models.random(1, 3, 1)
    rows = np.hstack([x, x @ weights])
    table = "\n".join(["a,b,c,target", *(",".join(map(str, row)) for row in [*rows, rows.sum(axis=0)])]).encode()
    exact = models.model_of(
        [models.node("MatMul", ["X", "W"], ["Y"])], {"X": ["N", 3]}, {"Y": ["N", 1]}, {"W": weights}
    )
    visit(page, f"/?model={project.upload_model(exact)['id']}&dataset={project.upload_dataset(table, 't.csv')['id']}")

    expect(card(page, "Plan").get_by_role("alert")).to_contain_text("total")
    button(page, "Train all the same").click()
    expect(card(page, "Plan")).to_contain_text("as far as held-out rows support")
    button(page, "Train").click()

    expect(card(page, "Before and after")).to_contain_text("The weights are the uploaded ones, since nothing beat them")


def test_several_files_make_one_dataset_and_show_how_they_were_read(page, project):
    visit(page, "/")
    data = card(page, "Data")
    jan, feb = b"rate,target\n(%),EUR\n12%,1\n15%,2\n", b"target,rate\n3,20%\n4,25%\n"

    drop(data, {"jan.csv": jan, "feb.csv": b"rate\n20%\n"})
    expect(data.get_by_role("alert")).to_contain_text("'feb.csv' lacks the column 'target'")
    drop(data, {"a.png": b"", "b.png": b""})
    expect(data.get_by_role("alert")).to_contain_text("Drop their folder")
    drop(page.locator("h1"), {"net.onnx": models.mlp((1, 1)), "jan.csv": jan, "feb.csv": feb})

    for shown in ("jan.csv (2 rows), feb.csv (2 rows)", "'12%' in 'rate' is 0.12", "row of units", "0.12 to 0.25"):
        expect(data).to_contain_text(shown)
    expect(card(page, "Plan")).to_contain_text("X ← rate")
    button(page, "Train").click()
    opened_job(page)
    expect(page.locator("h1")).to_have_text("net on jan and 1 more")
