import json
import re

import pytest


@pytest.fixture(scope="module")
def schema(service):
    return service.get("/openapi.json")


def test_every_route_and_parameter_is_described(schema):
    for path in schema["paths"].values():
        for operation in path.values():
            assert operation["description"]
            assert all(parameter["description"] for parameter in operation.get("parameters", []))
            assert list(operation["responses"]["default"]["content"]) == ["application/problem+json"]


def test_upload_bodies_are_described(schema):
    def parts(route):
        body = schema["paths"][f"/v1/{route}"]["post"]["requestBody"]
        return set(body["content"]["multipart/form-data"]["schema"]["properties"])

    assert parts("models") == {
        *("file", "external_data", "tokenizer", "config", "preprocessor_config", "tokenizer_config", "chat_template"),
        *("tool_template", "special_tokens_map", "generation_config", "genai_config", "pooling_config", "modules"),
        *("sentence_bert_config", "vocabulary"),
    }
    assert parts("datasets") == {"file"}
    assert parts("jobs") == {"model", "dataset", "spec"} | parts("models") - {"file"}


def test_every_reference_resolves(schema):
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(schema))) <= set(
        schema["components"]["schemas"]
    )


def test_manual_lists_every_route(schema, pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "api.md").read_text()

    for path, operations in schema["paths"].items():
        for method in operations:
            assert f"`{method.upper()} {path}`" in manual
