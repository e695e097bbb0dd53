import shutil
from uuid import uuid4

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.dashboard.browsing import new_key
from tests.interfaces import network_interfaces

PATIENCE_MS = 120_000  # only keeps a broken test from hanging


@pytest.fixture(scope="module")
def browser():
    """For one module only: while Playwright is open, no other event loop can run in this thread."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("The dashboard is not tested: put Chromium on the PATH, as with `apt-get install chromium`")
    expect.set_options(timeout=PATIENCE_MS)
    with network_interfaces(changing=False), sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def page(browser, service):
    """A tab that has no key. A script's error, a breach of the content policy or a request elsewhere fails the test."""
    faults = []

    def check_request(request):
        if not request.url.startswith((service.url, f"blob:{service.url}", "data:")):
            faults.append(request.url)

    def check_message(message):
        if message.type == "error" and "Failed to load" not in message.text:  # as it says of each refusal by the API
            faults.append(message.text)

    with browser.new_context(base_url=service.url) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda raised: faults.append(raised.error.stack))
        context.on("request", check_request)
        context.on("console", check_message)
        context.on("requestfailed", lambda sent: print(sent.url, sent.failure))  # shown if the test fails
        yield context.new_page()
    assert not faults


@pytest.fixture
def project(service, page):
    """A client of a project that is still empty. The tab has its key."""
    secret = new_key(service, uuid4().hex)
    page.context.add_init_script(f"sessionStorage.setItem('onnxfit.key', '{secret}')")
    client = service.with_key(secret)
    yield client
    for job in client.get("/v1/jobs")["items"]:
        client.http.post(f"/v1/jobs/{job['id']}/cancel")
    client.http.close()
