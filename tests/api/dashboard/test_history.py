"""What the pages show of jobs and models that follow each other, or are compared."""

import csv
import io
import re

from playwright.sync_api import expect

from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.db import tables
from tests import models
from tests.api.dashboard.browsing import button, card, downloaded, link, opened_job, visit

STEPS = {"epochs": 2, "optimizer": {"learning_rate": 0.05}, "validation": {"fraction": 0.2}}


def uploads(project):
    return project.upload_model(models.mlp())["id"], project.upload_dataset(models.regression())["id"]


def csv_rows(page):
    return list(csv.DictReader(io.StringIO(downloaded(page, link(page, "CSV"))[1].decode())))


def test_compare_marks_a_best_only_among_equals_and_goes_on_without_a_deleted_job(page, project):
    ids = uploads(project)
    specs = {"slow": {"optimizer": {"learning_rate": 1e-5}}, "fast": {}, "mae": {"losses": [{"kind": "mae"}]}}
    slow, fast, mae = (project.train(*ids, name=name, **STEPS | spec)[0]["id"] for name, spec in specs.items())
    results = card(page, "Results")
    losses, errors = (results.get_by_role("row").filter(has_text=title) for title in ("Loss", "RMSE"))

    visit(page, f"/compare?jobs={fast},{mae}")
    assert (losses.locator(".better").count(), errors.locator(".better").count()) == (0, 1)
    expect(results).to_contain_text(re.compile("different losses.*So Loss cannot be compared"))

    visit(page, f"/compare?jobs={slow},{fast},{mae}")
    expect(losses.locator("td:has(.better)")).to_have_text([re.compile("best of slow, fast")])

    project.http.delete(f"/v1/jobs/{mae}")
    visit(page, f"/compare?jobs={mae},{slow},{fast}")
    assert page.locator("h1").inner_text() == "Compare jobs"
    expect(page.locator(".notice")).to_contain_text(f"There is no job {mae}")
    expect(page.locator(".legend button span")).to_have_text(["slow", "fast"])
    expect(losses.locator("td:last-child .better")).to_be_visible()
    expect(results).not_to_contain_text("cannot be compared")

    visit(page, f"/compare?jobs={mae}")
    expect(page.locator("h1")).to_have_text("Nothing to compare")


def test_resumed_job_shows_and_saves_its_whole_curves_after_the_earlier_job_is_deleted(page, project):
    ids = uploads(project)
    first = project.train(*ids, name="first", **STEPS)[0]["id"]
    second = project.train(*ids, resume_from=first, **STEPS | {"epochs": 3})[0]["id"]

    visit(page, f"/jobs/{second}")
    rows = csv_rows(page)
    assert [int(row["step"]) for row in rows] == list(range(1, 10))
    assert [int(row["step"]) for row in rows if row["validation/loss"]] == [3, 6, 9]
    expect(card(page, "Log")).to_contain_text(f"from step 6 of {first}.")
    expect(link(page, "first")).to_be_visible()

    project.http.delete(f"/v1/jobs/{first}")
    page.reload()
    expect(page.locator(".page-head")).to_contain_text(f"goes on from {first} (deleted)")
    assert csv_rows(page) == rows
    chart = page.locator(".chart").first
    chart.locator("[tabindex]").first.press("Home")
    expect(chart).to_contain_text(re.compile(r"step 1\b"))


def test_resume_is_offered_just_where_there_is_a_checkpoint(page, project, service):
    ids = uploads(project)
    failed = project.wait(project.submit(*ids, require=[{"at_most": 0}], **STEPS))
    assert failed["status"] == "failed"
    cancelled = project.submit(*ids, device="cuda:99")
    project.http.post(f"/v1/jobs/{cancelled}/cancel")
    # As after a job was killed between its checkpoints: it has taken steps, and saved none.
    settings = Settings(data_dir=service.data_dir, database_url=None, storage_url=None)
    with Store(settings) as store, store.database.write() as tx:
        tx.execute(tables.jobs.update().filter_by(id=cancelled).values(progress=failed["progress"]))

    visit(page, f"/jobs/{cancelled}")
    assert link(page, "Resume").count() == 0
    visit(page, f"/jobs/{failed['id']}")
    assert link(page, "Resume").count() == 1

    link(page, "Resume").click()
    page.get_by_label("Epochs").fill("3")
    button(page, "Train").click()
    resumed = project.wait(opened_job(page))
    assert (resumed["spec"]["resume_from"], resumed["progress"]["step"]) == (failed["id"], 9)


def test_lineage_passes_through_a_deleted_model(page, project):
    root, data = uploads(project)
    middle = project.train(root, data, name="first", **STEPS)[0]["result"]["model_id"]
    last = project.train(middle, data, name="second", **STEPS)[0]["result"]["model_id"]
    project.http.delete(f"/v1/models/{middle}")

    for id, other in ((last, root), (root, last)):
        visit(page, f"/models/{id}")
        lineage = card(page, "Lineage")
        assert lineage.locator(f"a[href='#/models/{other}']").count() == 1
        expect(lineage).to_contain_text(re.compile(rf"Uploaded.*{middle} \(deleted\).*by first.*by second"))
