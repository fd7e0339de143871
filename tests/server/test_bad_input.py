import json

import pytest
from pydantic import ValidationError

from lasttoken.api.request import Parameters, PredictRequest
from lasttoken.server.json_body import MAX_JSON_OBJECTS, MAX_JSON_VALUES
from lasttoken.server.routers.openai.requests import ChatRequest, CompletionRequest
from lasttoken.service import Service
from tests.server.serving import served


def with_parameters(**parameters):
    return {"inputs": "Hi", "parameters": parameters}


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "inputs"),
        ({"inputs": ""}, "inputs"),
        ({"inputs": []}, "inputs"),
        ({"inputs": 5}, "inputs"),
        ([], "body"),
        ({"inputs": ["fine", [10**6]]}, "inputs[1]"),
        ({"inputs": [[10**30]]}, "inputs[0]"),
        ({"inputs": [[5] * 40000]}, "inputs[0]"),
        ({"inputs": "a\ud800"}, "inputs"),
        ({"inputs": "Hi", "\ud800": 1}, "ud800"),
        ({"inputs": "Hi", "stream": True, "parameters": {"mode": "embed"}}, "stream"),
        (with_parameters(mode="embedd"), "embedd"),
        (with_parameters(max_new_token=5), "max_new_token"),
        (with_parameters(max_new_tokens=-1), "max_new_tokens"),
        (with_parameters(n=[1]), "parameters.n"),
        (with_parameters(temperature=float("nan")), "temperature"),
        (with_parameters(temperature=float("inf")), "temperature"),
        (with_parameters(layers=[2]), "layers"),
    ],
)
def test_a_bad_field_is_named(scripted, body, named):
    response = scripted.post("/predict", content=json.dumps(body))
    assert response.status_code == 422
    assert named in response.json()["error"] and response.json()["error_type"] == "validation"


@pytest.mark.parametrize("model", [PredictRequest, ChatRequest, CompletionRequest])
def test_many_bad_items_make_few_errors(model):
    """Each error takes a kilobyte, so a body of two megabytes could cost a gigabyte."""
    junk = [[[[]]] * 2000, {f"key {number}": [[]] for number in range(2000)}]
    bodies = [junk[1], *({name: value} for name in model.model_fields for value in junk)]
    bodies += [with_parameters(**{name: value}) for name in Parameters.model_fields for value in junk]
    counts = {}
    for body in bodies:
        try:
            model.model_validate(body)
        except ValidationError as error:
            counts[str(error.errors()[-1]["loc"][:2])] = error.error_count()
    assert counts and {place: count for place, count in counts.items() if count > 10} == {}


@pytest.mark.parametrize("padding", [0, 2**19], ids=["small", "large"])
@pytest.mark.parametrize("content", [b"", b'{"inputs": ', b'{"inputs": [1,,2]}', b'{"inputs": "\xff"}', b"1" * 5000])
def test_malformed_json_is_refused(scripted, content, padding):
    response = scripted.post("/predict", content=content + b" " * padding)
    assert response.status_code == 422 and response.json()["error"].startswith("body: not valid JSON")


@pytest.mark.parametrize("padding", [0, 2**19], ids=["small", "large"])
def test_a_body_as_people_send_it_is_read(scripted, padding):
    inputs = ['é "[{" ', [{"role": "user", "content": "Hi"}], [5, 6]]
    clean = scripted.post("/predict", json={"inputs": inputs, "parameters": {"max_new_tokens": 2}})
    loose = {"inputs": inputs, "parameters": {"max_new_tokens": "2", "temperature": None}}
    content = (
        (json.dumps(loose, indent=1, ensure_ascii=False) + " " * padding).replace("\n", "\r\n").encode("utf-8-sig")
    )
    response = scripted.post("/predict", content=content, headers={"content-type": "application/x-www-form-urlencoded"})
    assert clean.status_code == 200 and response.json() == clean.json()


@pytest.mark.parametrize("depth", [33, 5000, 500_000])
def test_deep_nesting_is_refused(scripted, depth):
    response = scripted.post("/predict", content=b"[" * depth + b"]" * depth)
    assert response.status_code == 413 and "32 levels" in response.json()["error"]


def test_nesting_at_the_limit_passes(serve_scripted):
    with serve_scripted(max_nesting=3) as http:
        assert http.post("/predict", json={"inputs": [[5]]}).status_code == 200
        assert http.post("/predict", json={"inputs": [[[5]]]}).status_code == 413


@pytest.mark.parametrize(
    ("value", "limit"), [(b'"a"', MAX_JSON_OBJECTS), (b"[]", MAX_JSON_OBJECTS), (b"1", MAX_JSON_VALUES)]
)
def test_a_body_of_too_many_values_is_refused(scripted, value, limit):
    response = scripted.post("/predict", content=b'{"inputs": [%b1]}' % ((value + b",") * limit))
    assert response.status_code == 413 and str(limit) in response.json()["error"]


def test_a_large_body_is_refused_with_or_without_a_length(serve_scripted):
    content = json.dumps({"inputs": "a" * 5_000_000}).encode()
    with serve_scripted(max_body_bytes=1000) as http:
        for response in (http.post("/predict", content=content), http.post("/predict", content=iter([content]))):
            assert response.status_code == 413 and "1000 bytes" in response.json()["error"]
        assert "1000 bytes" in http.post("/v1/completions", content=content).json()["error"]["message"]


@pytest.mark.parametrize(
    ("inputs", "options", "limit"),
    [
        (["a"] * 8193, {}, "max_inputs"),
        ("a", {"n": 257}, "max_n"),
        (["a"] * 65, {"n": 256}, "max_rows"),
        ("a", {"stop": ["x"] * 65}, "max_stop_strings"),
        ("a", {"stop": "x" * 1025}, "max_stop_length"),
    ],
)
def test_a_limit_is_given_in_each_protocols_shape(scripted, inputs, options, limit):
    value = str(scripted.gateway.settings.limits()[limit])
    native = scripted.post("/predict", json={"inputs": inputs, "parameters": options})
    foreign = scripted.post("/v1/completions", json={"prompt": inputs, **options})
    assert native.status_code == foreign.status_code == 413
    assert value in native.json()["error"].replace(",", "")
    assert value in foreign.json()["error"]["message"].replace(",", "")


def test_a_reply_past_the_size_limit_is_refused(scripted_settings):
    settings = scripted_settings.model_copy(update={"max_reply_values": 100})
    service = Service(settings)
    with served(settings, service) as http:
        assert http.post("/embed", json={"inputs": ["a"] * 3}).status_code == 200
        response = http.post("/embed", json={"inputs": ["a"] * 4})
    service.close()
    assert response.status_code == 413 and "100" in response.json()["error"]


def test_the_echoes_of_a_prompt_count_against_the_budget(scripted):
    body = {"prompt": ["-" * 60_000] * 32, "n": 256, "echo": True, "max_tokens": 1}
    response = scripted.post("/v1/completions", json=body)
    assert response.status_code == 413 and "max_open_reply_bytes" in response.text


def test_embed_refuses_to_cut_a_text_unless_asked(tiny_llama, scripted_settings):
    settings = scripted_settings.model_copy(update={"model": str(tiny_llama)})
    service = Service(settings)
    context = service.info()["context_length"]
    ids = [*range(5, context + 15)]
    with served(settings, service) as http:
        refusal = http.post("/embed", json={"inputs": ids})
        cut, fitting = (
            http.post("/embed", json=body) for body in ({"inputs": ids, "truncate": True}, {"inputs": ids[:context]})
        )
    service.close()
    assert refusal.status_code == 422
    assert all(str(number) in refusal.json()["error"].replace(",", "") for number in (len(ids), context))
    assert cut.json()[0] == pytest.approx(fitting.json()[0], abs=1e-3)


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/tokenize", {"prompt": "a\ud800"}, "prompt"),
        ("/tokenize", {"prompt": "語" * 2**19}, str(2**20)),
        ("/detokenize", {"tokens": [10**20]}, "tokens"),
        ("/detokenize", {"tokens": [1] * (2**19 + 1)}, str(2**19)),
    ],
)
def test_the_tokenizer_routes_refuse_bad_input(scripted, path, body, named):
    response = scripted.post(path, content=json.dumps(body))
    assert response.status_code == 422 and named in response.json()["error"]


def test_unknown_routes_and_methods_have_the_protocols_shape(scripted):
    assert scripted.get("/nowhere").json() == {"error": "Not Found", "error_type": "not_found"}
    assert scripted.post("/v1/nowhere").json()["error"]["code"] == "not_found"
    response = scripted.get("/predict")
    assert response.status_code == 405 and response.headers["allow"] == "POST"
