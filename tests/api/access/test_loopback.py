"""With no keys, a web page must not be able to drive the service through its user's browser."""

import pytest

from onnxfit.api.access import needs_keys
from onnxfit.settings import Settings
from tests import models
from tests.service import expect, refusal


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.9.1", "::1", "localhost"])
def test_loopback_needs_no_key_unless_told(host):
    assert not needs_keys(Settings(host=host))
    assert needs_keys(Settings(host=host, require_keys=True))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.7", "trainer.example", "127.0.0.1.example"])
def test_any_other_address_needs_keys(host):
    assert needs_keys(Settings(host=host))


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "127.0.0.1:9", "[::1]:8000", "localhost.:80"])
def test_names_of_this_machine_are_served_on_any_port_as_through_a_tunnel(service, host):
    expect(service.http.get("/v1/jobs", headers={"Host": host, "Origin": f"http://{host}"}), 200)


@pytest.mark.parametrize("path", ["/v1/jobs", "/healthz", "/openapi.json", "/no-such-route"])
@pytest.mark.parametrize(
    "host",
    [
        "site.example",
        "localhost.site.example:80",
        "127.0.0.1.site.example",
        "localhost@site.example",
        "0.0.0.0",
        "[::]",
    ],
)
def test_foreign_host_is_refused(service, path, host):
    problem = refusal(service.http.get(path, headers={"Host": host}), 403)

    assert problem["code"] == "foreign_host"
    assert "ONNXFIT_REQUIRE_KEYS" in problem["detail"]


@pytest.mark.parametrize("origin", ["https://site.example", "null", "", "http://127.0.0.1:1", "{own}.site.example"])
def test_form_on_a_foreign_page_stores_nothing(service, origin):
    before = service.get("/v1/models")
    headers, files = {"Origin": origin.format(own=service.url)}, {"file": models.mlp().SerializeToString()}

    assert refusal(service.http.post("/v1/models", headers=headers, files=files), 403)["code"] == "foreign_origin"
    assert service.get("/v1/models") == before


def test_preflight_gets_no_permission(service):
    asking = {"Origin": "https://site.example", "Access-Control-Request-Method": "DELETE"}

    assert "access-control-allow-origin" not in expect(service.http.options("/v1/jobs", headers=asking), 403).headers


@pytest.mark.parametrize(
    ("site", "purpose", "status"),
    [
        ("cross-site", "image", 403),
        ("cross-site", "iframe", 403),
        ("same-site", "script", 403),
        ("cross-site", "document", 200),
        ("same-origin", "image", 200),
        ("none", "document", 200),
    ],
)
def test_other_sites_may_link_here_but_not_load_from_here(service, site, purpose, status):
    expect(service.http.get("/v1/jobs", headers={"Sec-Fetch-Site": site, "Sec-Fetch-Dest": purpose}), status)


@pytest.mark.parametrize("header", ["Bearer mistyped", "Bearer"])
def test_bad_key_does_not_fall_back_to_the_default_project(service, header):
    assert refusal(service.http.get("/v1/jobs", headers={"Authorization": header}), 401)["code"] == "invalid_key"
