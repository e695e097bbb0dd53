"""The dashboard and the API's page, on a service that needs keys."""

import pytest
from playwright.sync_api import expect

from tests import models
from tests.api.dashboard.browsing import button, card, downloaded, drop, enter_key, link, new_key, visit
from tests.service import Service, as_bytes, refusal


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("guarded"), require_keys=True, workers=0, max_upload_size="1MB") as running:
        yield running


def test_key_is_asked_for_once_and_opens_uploads_pictures_and_downloads(page, service):
    page.goto("/")
    enter_key(page, "wrong")
    expect(page.get_by_role("dialog")).to_contain_text("not known")
    enter_key(page, new_key(service, "vision"))

    drop(card(page, "Model"), {"net.onnx": models.mlp()})
    link(page, "net.onnx").click()
    page.reload()

    assert card(page, "Graph").get_by_role("img").evaluate("image => image.decode().then(() => image.naturalHeight)")
    assert downloaded(page, link(page, "Download model")) == ("net.onnx", as_bytes(models.mlp()))
    assert page.evaluate("() => localStorage.length") == 0


def test_remembered_key_serves_other_tabs_until_it_is_forgotten(page, service):
    page.goto("/#/jobs")
    page.get_by_label("Remember it").check()
    enter_key(page, new_key(service, "audio"))
    expect(page.locator("h1")).to_have_text("Jobs")

    other = page.context.new_page()
    visit(other, "/models")
    button(other, "Key").click()
    button(other, "Forget the key").click()
    expect(other.get_by_role("dialog")).to_contain_text("This service needs a key")
    other.keyboard.press("Escape")

    expect(other.locator("h1")).to_have_text("A key is needed")


def test_upload_that_is_refused_before_it_has_been_sent_shows_the_reason(page, service, tmp_path):
    (large := tmp_path / "large.csv").write_bytes(bytes(30_000_000))
    page.goto("/")
    enter_key(page, new_key(service, "tables"))

    page.get_by_label("Upload a dataset").set_input_files(large)

    expect(card(page, "Data").get_by_role("alert")).to_contain_text("ONNXFIT_MAX_UPLOAD_SIZE")


def test_api_page_needs_neither_a_key_nor_the_internet(page):
    page.goto("/docs")

    page.get_by_text("/healthz", exact=True).click()
    button(page, "Try it out").click()
    button(page, "Execute").click()

    expect(page.locator(".live-responses-table")).to_contain_text('"status": "ok"')


def test_browser_refuses_to_take_a_string_for_markup(browser, service):
    with browser.new_page() as page:
        page.goto(service.url)

        outcome = page.evaluate("() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } }")

    assert outcome == "TypeError"


@pytest.mark.parametrize("path", ["/static/nothing.js", "/static/%2e%2e/__init__.py", "/static/%00", "/static/pages/"])
def test_only_the_dashboard_files_are_served(service, path):
    assert refusal(service.http.get(path), 404)["code"] == "not_found"
