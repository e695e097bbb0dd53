"""A tab acts only for the project that it shows."""

from uuid import uuid4

import pytest
from playwright.sync_api import expect

from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.catalog import keys
from tests import models
from tests.api.dashboard.browsing import button, card, downloaded, drafted, drop, enter_key, link, new_key, visit
from tests.service import as_bytes

TABLE = {"rows.csv": b"x,y\n1,2\n3,4\n"}


class Member:
    """Someone with a key to a new project."""

    def __init__(self, service):
        self.project = uuid4().hex
        self.secret = new_key(service, self.project)
        self.client = service.with_key(self.secret)

    def datasets(self):
        return [each["name"] for each in self.client.get("/v1/datasets")["items"]]


@pytest.fixture
def members(service):
    both = Member(service), Member(service)
    yield both
    for each in both:
        each.client.http.close()


def change_key(page, secret, remember=True):
    button(page, "Key").click()
    page.get_by_label("Remember it").set_checked(remember)
    page.evaluate("() => document.querySelector('h1').remove()")
    enter_key(page, secret)
    page.wait_for_function("() => document.querySelector('h1')")


def second_tab(page):
    other = page.context.new_page()
    visit(other, "/jobs")
    return other


def revoke_keys(service, project):
    settings = Settings(data_dir=service.data_dir, database_url=None, storage_url=None)
    with Store(settings) as store, store.database.write() as tx:
        for key in keys.every(tx, project):
            keys.revoke(tx, key.id)


@pytest.mark.parametrize("remember", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_key_that_is_changed_in_another_tab_does_not_move_this_one(page, members, remember):
    ours, theirs = members
    model = ours.client.upload_model(models.mlp())
    visit(page, "/")
    change_key(page, ours.secret)
    other = second_tab(page)
    change_key(other, theirs.secret, remember)

    drop(card(page, "Data"), TABLE)
    expect(link(page, "rows.csv")).to_be_visible()

    assert (ours.datasets(), theirs.datasets()) == (["rows.csv"], [])
    visit(page, f"/models/{model['id']}")
    page.reload()
    assert downloaded(page, link(page, "Download model"))[1] == as_bytes(models.mlp())
    expect(page.locator("#project")).to_have_text(f"Project {ours.project}")
    expect(other.locator("#project")).to_have_text(f"Project {theirs.project}")


def test_key_that_is_forgotten_in_another_tab_signs_this_one_out(page, members):
    ours, _ = members
    model = ours.client.upload_model(models.mlp(), "ours.onnx")
    visit(page, "/")
    change_key(page, ours.secret)
    visit(page, f"/?model={model['id']}")
    page.get_by_label("Name of the job").fill("our plan")
    other = second_tab(page)

    button(other, "Key").click()
    button(other, "Forget the key").click()

    expect(link(page, "ours.onnx")).to_have_count(0)
    expect(page.locator("#project")).to_have_text("Project default")
    assert "name" not in drafted(page)
    assert ours.secret not in page.evaluate("() => JSON.stringify([{...sessionStorage}, {...localStorage}])")


@pytest.mark.parametrize("is_same_project", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_refused_upload_is_repeated_only_with_a_key_to_the_same_project(page, service, members, is_same_project):
    ours, theirs = members
    visit(page, "/")
    change_key(page, ours.secret)
    revoke_keys(service, ours.project)
    renewed = new_key(service, ours.project)
    ours.client.http.headers["Authorization"] = f"Bearer {renewed}"

    drop(card(page, "Data"), TABLE)
    enter_key(page, renewed if is_same_project else theirs.secret)

    expect(link(page, "rows.csv") if is_same_project else page.get_by_label("Upload a dataset")).to_be_attached()
    expect(page.locator("#project")).to_contain_text(ours.project if is_same_project else theirs.project)
    assert (ours.datasets(), theirs.datasets()) == (["rows.csv"] if is_same_project else [], [])


@pytest.mark.slow
def test_each_project_has_its_own_draft(page, members):
    ours, theirs = members
    visit(page, "/")
    change_key(page, ours.secret)
    page.get_by_label("Name of the job").fill("our plan")

    change_key(page, theirs.secret)
    assert "name" not in drafted(page)
    change_key(page, ours.secret)
    assert drafted(page)["name"] == "our plan"


def test_every_page_names_its_project(page, service):
    for address in ("/nowhere", "/", "/jobs/job_0", "/datasets"):  # the first needs nothing from the service
        visit(page, address)
        expect(page.locator("#project")).to_have_text("Project default")
        assert page.title().endswith(" · default · onnxfit")
    assert service.get("/v1/project") == {"name": "default"}
