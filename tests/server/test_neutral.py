"""What clients send at their defaults, and what they send back."""

import pytest

from lasttoken import Client
from lasttoken.core.errors import InvalidInput

PART = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}, "novel": None}
REPLY = {
    "role": "assistant",
    "content": None,
    "reasoning": None,
    "parsed": {"city": "Paris"},
    "tool_calls": [],
    "annotations": [],
    "provider_specific_fields": {"refusal": None},
}
PLAIN = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": ""}, {"role": "user", "content": "Hi"}]
PADDED = [{"role": "user", "content": [PART]}, REPLY, {"role": "user", "content": "Hi", "name": None}]


def test_a_chat_with_fields_that_ask_for_nothing_is_the_plain_chat(scripted):
    neutral = {
        "moderation": None,
        "prompt_cache_retention": "24h",
        "metadata": {"team": "a"},
        "tools": [{"type": "function", "function": {"name": "add"}}],
        "tool_choice": "none",
        "best_of": 1,
        "logit_bias": {},
        "reasoning_effort": "none",
        "response_format": {"type": "text", "json_schema": None},
        "stream_options": {"include_usage": None, "novel": None},
    }
    bodies = ({"messages": PLAIN}, {"messages": PADDED, **neutral})
    plain, padded = (scripted.post("/v1/chat/completions", json=body).json() for body in bodies)
    assert (padded["choices"], padded["usage"]) == (plain["choices"], plain["usage"])


def test_predict_takes_the_same_messages_and_text_generations_defaults(scripted):
    neutral = {
        "watermark": False,
        "best_of": 1,
        "decoder_input_details": False,
        "stop_sequences": [],
        "typical_p": 0.95,
    }
    padded = scripted.post("/predict", json={"inputs": PADDED, "parameters": neutral | {"return_token_ids": True}})
    plain = scripted.post("/predict", json={"inputs": PLAIN, "parameters": {"return_token_ids": True}})
    assert (padded.status_code, padded.json()["prompt_token_ids"]) == (200, plain.json()["prompt_token_ids"])


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"temprature": 0}, "temprature"),
        ({"stream_options": {"include_usge": False}}, "stream_options.include_usge"),
        ({"messages": [{"role": "user", "content": [PART | {"txet": ""}]}]}, "messages[0].content[0].txet"),
        ({"messages": [{"role": "user", "content": None}]}, "messages[0].content"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {}, "strct": 1}}}, "response_format"),
        ({"messages": [REPLY | {"tool_calls": [{"function": {"name": "add"}}]}]}, "messages[0].tool_calls"),
        ({"min_tokens": 9, "max_tokens": 3}, "min_tokens"),
    ],
)
def test_a_mistake_is_still_an_error_that_has_its_field(scripted, changes, field):
    response = scripted.post("/v1/chat/completions", json={"messages": PLAIN} | changes)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


def test_a_completion_takes_false_for_no_logprobs(scripted):
    body = {"prompt": "Two", "logprobs": False, "response_format": {}, "max_tokens": 1}
    assert scripted.post("/v1/completions", json=body).json()["choices"][0]["logprobs"] is None


def test_the_field_of_an_error_reaches_the_python_client(scripted):
    with Client(scripted.url) as client, pytest.raises(InvalidInput) as refusal:
        client.generate("Hi", logit_bias={10**6: 1})
    assert refusal.value.field == "parameters.logit_bias" and str(refusal.value).count("logit_bias") == 1


@pytest.mark.parametrize(
    ("prefill", "reasoning", "content"),
    [("<think>" + "So, " * 20 + "\nTwo", " and two", "Four 🦜語!"), ("<think>So</think>Four", None, " 🦜語!")],
)
def test_a_prefill_may_end_inside_the_reasoning_or_after_it(scripted, prefill, reasoning, content):
    body = {"messages": [PLAIN[0], {"role": "assistant", "content": prefill}], "continue_final_message": True}
    message = scripted.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)


def test_a_model_is_found_by_an_id_with_slashes(scripted):
    (listed,) = scripted.get("/v1/models").json()["data"]
    for spelling in (listed["id"], listed["id"].replace("/", "%2F")):
        assert scripted.get(f"/v1/models/{spelling}").json() == listed
    assert scripted.get("/v1/models/other/name").json()["error"]["code"] == "not_found"


def test_openais_own_token_ids_and_another_width_are_refused(scripted):
    def embed(**body):
        return scripted.post("/v1/embeddings", json={"model": "text-embedding-3-small", "input": "Hi"} | body)

    assert embed(dimensions=32).status_code == 200
    assert embed(dimensions=16).json()["error"]["param"] == "dimensions"
    for model in ("text-embedding-3-small", "any", scripted.gateway.settings.model):
        assert "check_embedding_ctx_length" in embed(model=model, input=[[9906]]).json()["error"]["message"]
