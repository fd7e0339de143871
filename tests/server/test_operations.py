import pytest
from pydantic import SecretStr

from tests.server.serving import metric
from tests.support.servers import ADMIN_KEY


def test_every_route_but_health_needs_the_key(serve_scripted):
    with serve_scripted(api_key=SecretStr("sesame")) as http:
        paths = http.get("/openapi.json").json()["paths"]
        assert {"/", "/metrics", "/v1/models", "/tokenize"} < paths.keys()
        for path, methods in paths.items():
            for method in methods:
                for header in ({}, {"authorization": "Bearer sesam"}, {"authorization": b"Bearer s\xe9same"}):
                    response = http.request(method, path, headers=header)
                    assert response.status_code == (200 if path == "/health" else 401), path
        assert http.get("/v1/models").json()["error"]["code"] == "invalid_api_key"
        assert http.post("/", json={"inputs": "Hi"}, headers={"authorization": "bearer sesame"}).status_code == 200


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {"origin": "https://site.example"}, 403),
        ({}, {"origin": "null"}, 403),
        ({}, {"origin": "http://localhost:1", "host": "localhost:2"}, 403),
        ({}, {"host": "site.example", "origin": "http://site.example", "sec-fetch-site": "same-origin"}, 403),
        ({}, {"host": "localhost.site.example"}, 403),
        ({}, {"host": "LocalHost:2", "origin": "http://localhost:2"}, 200),
        ({}, {"host": "[::1]:2"}, 200),
        ({"allowed_hosts": ["box", "https://app.example"]}, {"host": "box:2", "origin": "https://app.example"}, 200),
        ({"allow_no_key": True}, {"host": "site.example"}, 200),
        ({"allow_no_key": True}, {"origin": "https://site.example"}, 403),
        ({"allow_no_key": True, "allowed_hosts": ["box"]}, {"host": "site.example"}, 403),
        ({"api_key": SecretStr("k")}, {"host": "a.example", "origin": "null", "authorization": "Bearer k"}, 200),
    ],
)
def test_with_no_key_another_site_cannot_call_through_a_browser(scripted, monkeypatch, settings, headers, status):
    monkeypatch.setattr(scripted.gateway, "settings", scripted.gateway.settings.model_copy(update=settings))
    for path in ("/tokenize", "/v1/completions"):
        assert scripted.post(path, json={"prompt": "Hi"}, headers=headers).status_code == status


def test_info_names_the_model_and_the_limits(scripted, scripted_model):
    info = scripted.get("/info").json()
    assert (info["model"], info["dtype"], info["device"]) == (scripted_model, "float32", "cpu")
    assert info["runner"] == "packed" and info["limits"]["max_body_bytes"] == 64 * 2**20


@pytest.mark.parametrize("stream", [False, True])
def test_metrics_count_requests_tokens_and_caps(serve_scripted, stream):
    body = {"inputs": ["Four", "~"], "parameters": {"chat": False, "max_new_tokens": 20}, "stream": stream}
    with serve_scripted() as http:
        before = metric(http, "generated_tokens_total")
        http.post("/predict", json=body)
        http.post("/predict", json={})
        assert 20 < metric(http, "generated_tokens_total") - before < 40
        assert (metric(http, "rows_total", mode="generate"), metric(http, "capped_rows_total")) == (2, 1)
        assert metric(http, "first_token_seconds_count") == 1
        assert [metric(http, "requests_total", route="/predict", status=status) for status in ("200", "422")] == [1, 1]
        assert metric(http, "batch_rows_total") > metric(http, "steps_total") > 0


def test_a_request_id_is_kept_if_plain_and_made_otherwise(scripted):
    kept, odd, absent = (
        scripted.get("/info", headers=headers).headers["x-request-id"]
        for headers in ({"x-request-id": "trace-1"}, {"x-request-id": "two words"}, {})
    )
    assert kept == "trace-1" and odd != absent and len(odd) == len(absent) == 32


def test_the_admin_key_empties_the_prefix_cache(smol_http):
    def cached_tokens():
        before = metric(smol_http, "cached_tokens_total")
        smol_http.post("/embed", json={"inputs": [*range(100, 240)]})  # vLLM's blocks hold 128 tokens on a CPU
        return metric(smol_http, "cached_tokens_total") - before

    cached_tokens()
    assert smol_http.delete("/admin/cache").status_code == 401
    assert cached_tokens() > 0
    assert smol_http.delete("/admin/cache", headers={"authorization": f"Bearer {ADMIN_KEY}"}).status_code == 204
    assert cached_tokens() == 0
