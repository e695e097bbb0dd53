"""The pages of jobs, models and datasets."""

import re

import pytest
from playwright.sync_api import expect

from tests import models
from tests.api.dashboard.browsing import QUICK, button, card, downloaded, link, opened_job, rows_of, visit

HELD_OUT = {"validation": {"fraction": 0.2}}
MARKUP = "<img src=x onerror=alert(1)>"


def test_job_page_says_what_the_job_is_doing(page, project):
    job, _ = project.train(models.mlp(), models.regression(), **QUICK)
    activities = {
        "Loading the model": {"phase": "loading the model"},
        "Scoring1,500 of 4,000 rows": {"phase": "scoring", "phase_rows_done": 1500, "phase_rows": 4000},
        "Cross-validating: fold 2step 1 of 9": {"phase": "cross-validating", "fold": 2, "run_step": 1, "run_steps": 9},
    }
    running = job | {"status": "running", "result": None, "finished_at": None}
    page.route(f"**/v1/jobs/{job['id']}", lambda route: route.fulfill(json=running))
    visit(page, f"/jobs/{job['id']}")

    for text, activity in activities.items():
        running["progress"] = job["progress"] | activity
        expect(page.locator(".progress")).to_contain_text(text)


@pytest.mark.slow
def test_running_job_is_followed_cancelled_and_resumed(page, project):
    id = project.submit(models.mlp(), models.regression(), **QUICK | HELD_OUT | {"epochs": 10**7})
    visit(page, f"/jobs/{id}")
    legend = page.locator(".legend").first

    expect(legend).to_have_text(re.compile(r"Train[\d.e-]+Validation[\d.e-]+epoch [\d,]+"))
    button(page, "Cancel").focus()
    expect(legend).not_to_have_text(legend.text_content())
    expect(page.locator(".progress")).to_contain_text(re.compile(r"Epoch [\d,]+ of 10,000,000"))
    expect(button(page, "Cancel")).to_be_focused()
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.context.set_offline(False)
    page.keyboard.press("Enter")
    expect(page.locator(".title .badge")).to_have_text("cancelled")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(card(page, "Log")).to_contain_text("cancel")

    link(page, "Resume").click()
    page.get_by_label("Epochs").fill(str(project.get(f"/v1/jobs/{id}")["progress"]["epoch"] + 2))
    button(page, "Train").click()
    resumed = project.wait(opened_job(page))
    assert (resumed["status"], resumed["spec"]["resume_from"]) == ("succeeded", id)


def test_regression_shows_its_predictions_and_curves(page, project):
    job, _ = project.train(models.mlp(), models.regression(), **QUICK | HELD_OUT)
    visit(page, f"/jobs/{job['id']}")
    chart = page.locator(".chart").first

    expect(card(page, "Predicted against true").locator("circle")).to_have_count(20)
    expect(chart).to_have_attribute("data-scale", "log")
    page.get_by_text("Linear").click()
    expect(chart).to_have_attribute("data-scale", "linear")
    page.get_by_text("Steps", exact=True).click()
    expect(chart).to_contain_text("step 15")
    assert downloaded(page, link(page, "CSV"))[1].count(b"\n") == 1 + 15
    assert b"succeeded" in downloaded(page, link(page, "Download log"))[1]


def test_diverged_job_shows_its_error_beside_its_curve(page, project):
    fast = {"kind": "sgd", "learning_rate": 50}
    job = project.wait(project.submit(models.mlp(), models.regression(), epochs=4, batch_size=4, optimizer=fast))
    visit(page, f"/jobs/{job['id']}")

    expect(page.get_by_role("alert")).to_contain_text(job["error"]["detail"].replace("`", ""))
    expect(page.locator(".legend").first).to_contain_text("not finite")
    expect(link(page, "Download model")).to_have_count(0)


def test_job_that_no_worker_can_run_says_why_and_is_listed_until_cancelled(page, project):
    id = project.submit(models.mlp(), models.regression(), device="cuda:99")
    visit(page, f"/jobs/{id}")

    expect(page.locator(".notice.info")).to_contain_text("cuda:99")
    expect(card(page, "Loss")).to_contain_text("The curves begin after the first step.")

    link(page, "Jobs").click()
    link(page, "queued").click()
    expect(link(page, "queued")).to_have_attribute("aria-current", "true")
    expect(link(page, id)).to_be_visible()
    project.http.post(f"/v1/jobs/{id}/cancel")
    expect(page.locator(".state")).to_contain_text("No queued jobs")


def test_ticked_jobs_are_compared(page, project):
    ids = project.upload_model(models.mlp())["id"], project.upload_dataset(models.regression())["id"]
    for name, rate in (("slow", 0.0001), ("fast", 0.05)):
        project.train(*ids, name=name, epochs=5, optimizer={"learning_rate": rate}, **HELD_OUT)
    visit(page, "/jobs")

    page.get_by_label("Compare slow").check()
    page.get_by_label("Compare fast").check()
    button(page, "Compare 2 jobs").click()

    expect(page.locator(".legend button span")).to_have_text(["slow", "fast"])
    expect(page.get_by_label("Curve", exact=True)).to_have_value("validation/loss")
    assert rows_of(card(page, "Differences between the specs")) == [["optimizer.learning_rate", "0.0001", "0.05"]]
    losses = card(page, "Results").get_by_role("row").filter(has_text="Loss")
    expect(losses.locator("td:last-child .better")).to_be_visible()
    page.get_by_label("Curve", exact=True).select_option("learning_rate")
    expect(page.locator(".legend b")).to_have_text(["0.0001", "0.05"])


def test_model_shows_its_graph_its_changes_and_its_lineage(page, project):
    data = project.upload_dataset(models.regression())["id"]
    first, _ = project.train(models.mlp((10, 4, 1)), data, name="first", freeze=["W0"], **QUICK)
    id = first["result"]["model_id"]
    project.train(id, data, name="second", **QUICK)
    visit(page, f"/models/{id}")

    moved = {row[0].split()[0]: row[3] for row in rows_of(card(page, "Weights"))}
    changes = {each["name"]: each["relative"] for each in project.get(f"/v1/models/{id}/changes")["weights"]}
    assert list(moved) == sorted(changes, key=changes.get, reverse=True)
    assert moved["W0"] == "unchanged"
    expect(card(page, "Weights")).to_contain_text("3 of 4 weights moved")
    assert float(moved["W1"].removesuffix("%")) == pytest.approx(100 * changes["W1"], rel=0.06)
    origins = ["Uploaded", "Retrained by first", "Retrained by second"]
    expect(card(page, "Lineage").get_by_role("listitem")).to_contain_text(origins)
    assert card(page, "Graph").get_by_role("img").evaluate("image => image.decode().then(() => image.naturalHeight)")
    page.get_by_text("Listing").click()
    expect(card(page, "Graph")).to_contain_text("MatMul(X, W0)")

    link(page, "model.onnx").click()
    expect(page.locator("h1")).to_have_text("model.onnx")
    button(page, "Delete").click()
    button(page.get_by_role("dialog"), "Delete").click()
    expect(page.locator("h1")).to_have_text("Models")
    visit(page, f"/models/{id}")
    expect(card(page, "Lineage")).to_contain_text(f"{first['spec']['model_id']} (deleted)")
    assert len(rows_of(card(page, "Weights"))) == 4


def test_lists_are_empty_and_then_come_in_pages(page, project):
    for kind in ("datasets", "models", "jobs"):
        visit(page, f"/{kind}")
        expect(page.locator(".state")).to_contain_text(f"No {kind} yet")
    for number in range(27):
        project.upload_dataset({"x": [number]}, f"part {number}")

    visit(page, "/datasets")
    expect(page.locator("td a")).to_have_text([f"part {number}" for number in range(26, 1, -1)])
    link(page, "Older").click()
    expect(page.locator("td a")).to_have_text(["part 1", "part 0"])
    expect(link(page, "Older")).to_have_count(0)


def test_page_that_cannot_load_says_why(page, project):
    visit(page, "/jobs/job_0")
    expect(page.locator(".state")).to_contain_text(re.compile("Not found.*may have been deleted"))
    visit(page, "/nowhere")
    expect(page.locator("h1")).to_have_text("Not found")

    page.context.set_offline(True)
    link(page, "Models").click()
    expect(page.locator(".state")).to_contain_text("The service does not answer.")
    page.context.set_offline(False)
    expect(page.locator("h1")).to_have_text("Models")

    page.route("**/v1/datasets?*", lambda route: route.fulfill(status=500), times=1)
    link(page, "Datasets").click()
    expect(page.locator(".state")).to_contain_text("answered 500")
    button(page, "Try again").click()
    expect(page.locator("h1")).to_have_text("Datasets")


def test_every_page_keeps_names_as_text_and_fits_a_phone_in_the_dark(page, project):
    name = MARKUP + "x" * 80
    model = models.mlp((1, 2))
    model.graph.initializer[0].name = model.graph.node[0].input[1] = name
    table = "\n".join([f"{name},label", *(f"{row % 2},{name}{row % 2}" for row in range(20))]).encode()
    model_id, dataset_id = project.upload_model(model, name)["id"], project.upload_dataset(table, name)["id"]
    job, _ = project.train(model_id, dataset_id, name=name, losses=[{"name": name}], **QUICK)
    other = project.submit(model_id, dataset_id, name=name, **QUICK)
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")

    for address in (
        f"/?like={job['id']}",
        "/jobs",
        f"/jobs/{job['id']}",
        f"/compare?jobs={job['id']},{other}",
        "/models",
        f"/models/{job['result']['model_id']}",
        "/datasets",
        f"/datasets/{dataset_id}",
    ):
        visit(page, address)
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("[onerror]").count() == 0, address
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 360, address
    ground = page.evaluate("() => getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", ground))) < 64


def test_job_page_shows_a_decoders_answers_as_text(page, project):
    job, _ = project.train(models.mlp(), models.regression(), **QUICK | HELD_OUT)
    answer = {"prompt": "<|user|>\nWhere is my card?", "reference": "card arrival", "before": MARKUP, "after": "card…"}
    job["result"]["answers"] = [answer]
    page.route(f"**/v1/jobs/{job['id']}", lambda route: route.fulfill(json=job))
    visit(page, f"/jobs/{job['id']}")

    expect(card(page, "Answers").get_by_role("cell")).to_have_text(list(answer.values()))
    expect(card(page, "Answers")).to_contain_text("did not train on")
