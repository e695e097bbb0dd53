"""Lost answers, Stop, Reload and Back, and a service that is away or hangs."""

import re
import signal
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests import models
from tests.api.dashboard.browsing import QUICK, button, card, drafted, drop, edit_json, link, opened_job, visit
from tests.service import Service


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """Its own, since it is suspended. Its jobs stay queued."""
    with Service(tmp_path_factory.mktemp("interrupted"), workers=0) as running:
        yield running


@contextmanager
def hanging(service):
    service.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        service.process.send_signal(signal.SIGCONT)


def open_draft(page, project):
    model, dataset = project.upload_model(models.mlp()), project.upload_dataset(models.regression())
    visit(page, f"/?model={model['id']}&dataset={dataset['id']}")


def train_and_lose_the_answer(page):
    def lose(route):
        assert route.fetch().status == 202
        route.abort()

    page.route("**/v1/jobs", lose, times=1)
    button(page, "Train").click()
    expect(card(page, "Plan")).to_contain_text(re.compile("does not answer|is back"))


def test_lost_answer_to_train_makes_one_job_even_across_a_reload(page, project):
    open_draft(page, project)
    train_and_lose_the_answer(page)

    page.reload()
    button(page, "Train").click()

    opened = opened_job(page)
    assert [job["id"] for job in project.get("/v1/jobs")["items"]] == [opened]
    page.go_back()
    button(page, "Train").click()  # this one is meant as a second
    assert opened_job(page) != opened


@pytest.mark.slow
def test_draft_that_was_changed_after_a_lost_answer_tells_of_the_first_job(page, project):
    open_draft(page, project)
    train_and_lose_the_answer(page)

    page.get_by_label("Epochs").fill("3")
    button(page, "Train").click()

    expect(card(page, "Plan")).to_contain_text("did queue a job")
    assert len(project.get("/v1/jobs")["items"]) == 1
    button(page, "Train").click()
    assert project.get(f"/v1/jobs/{opened_job(page)}")["spec"]["epochs"] == 3


@pytest.mark.parametrize(
    ("title", "kind", "files"),
    [("Data", "datasets", {"rows.npz": models.regression()}), ("Model", "models", {"net.onnx": models.mlp()})],
)
def test_stop_during_reading_leaves_nothing_stored(page, project, service, title, kind, files):
    visit(page, "/")

    with page.expect_response(lambda answer: answer.request.method == "DELETE"), hanging(service):
        drop(card(page, title), files)
        expect(card(page, title)).to_contain_text("Reading")
        button(page, "Stop").click()

    assert project.get(f"/v1/{kind}")["items"] == []
    expect(card(page, title)).to_contain_text("choose files")


def test_reload_and_back_keep_the_draft(page, project):
    open_draft(page, project)
    page.get_by_label("Epochs").fill("12")
    edit_json(page, seed=7)
    typed = {"validation": {}, "epochs": 12, "seed": 7}

    page.reload()
    assert drafted(page) == typed
    link(page, "data.npz").click()
    expect(page.locator("h1")).to_have_text("data.npz")
    page.go_back()
    assert drafted(page) == typed
    visit(page, "/jobs")
    page.get_by_label("Sections").get_by_text("Train").click()
    assert drafted(page) == typed

    button(page, "Train").click()
    opened_job(page)
    visit(page, "/")
    assert drafted(page) == {"validation": {}}
    page.go_back()
    page.go_back()
    expect(page.get_by_label("Epochs")).to_have_value("12")

    edit_json(page)
    page.get_by_label("The spec as JSON").fill('{"epochs": ')
    page.reload()
    expect(page.get_by_label("The spec as JSON")).to_have_value('{"epochs": ')
    button(page, "Start over").click()
    expect(page.get_by_label("Upload a model")).to_be_attached()
    assert drafted(page) == {"validation": {}}


def test_offline_clears_once_the_service_is_back(page, project):
    open_draft(page, project)
    page.context.set_offline(True)
    page.get_by_label("Epochs").fill("3")
    expect(card(page, "Plan")).to_contain_text("Offline")
    page.context.set_offline(False)
    expect(card(page, "Plan")).to_contain_text("3 epochs")

    button(page, "Train").click()
    expect(button(page, "Cancel")).to_be_visible()
    page.context.set_offline(True)
    button(page, "Cancel").click()
    expect(page.locator("main")).to_contain_text("Offline")
    expect(page.locator("#connection")).to_have_text("Offline")
    page.context.set_offline(False)

    expect(page.locator("body")).not_to_contain_text("Offline")
    expect(page.locator("main")).to_contain_text("The service is back. It did not answer this request")


def test_hung_service_shows_no_job_as_alive(page, project, service):
    id = project.submit(models.mlp(), models.regression(), **QUICK)
    page.clock.install()
    visit(page, f"/jobs/{id}")
    badge = page.locator(".title .badge")
    expect(badge).to_have_text("queued")

    with hanging(service):
        with page.expect_request(f"**/v1/jobs/{id}"):
            page.clock.run_for(6000)
        page.clock.run_for(10_000)
        expect(badge).to_have_text("unknown")
        expect(page.get_by_role("alert")).to_contain_text("does not answer")
        expect(page.locator("#connection")).to_have_text("Offline")

    expect(badge).to_have_text("queued")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.locator("#connection")).to_be_empty()


@pytest.mark.slow
def test_read_whose_connection_died_in_an_outage_is_sent_again(page, project):
    visit(page, "/jobs")
    never_answered = []
    page.route("**/v1/models?*", lambda route: never_answered.append(route), times=1)
    page.route("**/healthz", lambda route: route.fulfill(status=502), times=1)

    link(page, "Models").click()

    expect(page.locator("h1")).to_have_text("Models")
    assert never_answered
