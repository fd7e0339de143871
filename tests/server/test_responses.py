"""`/v1/responses`, and tools on a model whose format only its family tells."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from lasttoken import Settings
from lasttoken.core.errors import StepFailed
from lasttoken.service import Service
from lasttoken.service.call import PlainCall
from tests.server.serving import served
from tests.server.tool_model import ARGUMENTS, save_tool_model

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
CLOSED = {"additionalProperties": False}
ADD = {"type": "function", "name": "add", "parameters": NUMBERS}
ASK = {"model": "any", "input": "Hi"}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("responses")
    settings = Settings(model=save_tool_model(folder / "model"), dtype="float32", kernels="torch", data_dir=folder)
    service = Service(settings)
    with served(settings, service) as http:
        yield http
    service.close()


@pytest.fixture
def client(http):
    return openai.OpenAI(base_url=f"{http.url}/v1", api_key="unused", max_retries=0)


def both_ways(client, **ask):
    """The plain reply and the stream's, each valid by OpenAI's own types."""
    events = [each.to_dict() for each in client.responses.create(**ASK | ask, stream=True)]
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [each.sequence_number for each in events] == list(range(len(events)))
    text = "".join(each.delta for each in events if each.type == "response.output_text.delta")
    assert text == events[-1].response.output_text and events[-1].type == f"response.{events[-1].response.status}"
    assert [each.item for each in events if each.type == "response.output_item.done"] == events[-1].response.output
    return [Response.model_validate(client.responses.create(**ASK | ask).to_dict()), events[-1].response]


def test_a_response_has_the_text_state_logprobs_and_usage_of_the_same_chat(client):
    messages, hidden = (
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
        {"return_hidden": 1},
    )
    chat = client.chat.completions.create(model="any", messages=messages, logprobs=True, extra_body=hidden)
    (choice,) = chat.choices
    for reply in both_ways(
        client, instructions="Be brief.", include=["message.output_text.logprobs"], extra_body=hidden
    ):
        assert reply.output_text == choice.message.content == "It is five."
        assert (reply.hidden, reply.hit_cap, reply.status) == (pytest.approx(choice.hidden), 0, "completed")
        assert (reply.usage.input_tokens, reply.usage.output_tokens) == (chat.usage.prompt_tokens, 3)
        assert [each.token for each in reply.output[0].content[0].logprobs] == ["It is", " five.", "</s>"]


def test_a_response_that_is_cut_off_says_so_and_keeps_its_reasoning(client):
    for reply in both_ways(client, tools=[ADD], max_output_tokens=2):
        assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert [(item.type, item.content[0].text) for item in reply.output] == [("reasoning", "Sum it.")]


@pytest.mark.parametrize("strict", [False, True])
def test_a_call_and_its_result_go_round_as_in_a_chat(client, strict):
    tools, question = [ADD | {"strict": strict}], {"role": "user", "content": "Hi"}
    chat_tools = [{"type": "function", "function": {"name": "add", "parameters": NUMBERS, "strict": strict}}]
    message = client.chat.completions.create(model="any", messages=[question], tools=chat_tools).choices[0].message
    for reply in both_ways(client, tools=tools):
        reasoning, _, call = reply.output
        assert (reasoning.content[0].text, reply.output_text, call.arguments) == ("Sum it.", "Wait.", ARGUMENTS)
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "5"}
        last = client.responses.create(model="any", input=[question, *reply.output, result], tools=tools)
        history = [question, message, {"role": "tool", "tool_call_id": call.call_id, "content": "5"}]
        chat = client.chat.completions.create(model="any", messages=history, tools=chat_tools)
        assert (last.output_text, last.usage.input_tokens) == ("It is five.", chat.usage.prompt_tokens)


def test_a_strict_tool_gets_valid_arguments_where_the_model_would_write_others(client):
    colour = {"type": "object", "properties": {"colour": {"enum": ["red"]}}, "required": ["colour"]}
    for strict, arguments in ((False, json.loads(ARGUMENTS)), (True, {"colour": "red"})):
        for reply in both_ways(client, tools=[ADD | {"parameters": colour, "strict": strict}]):
            assert json.loads(reply.output[-1].arguments) == arguments and "warning" not in reply.to_dict()


def test_a_schema_is_followed(client):
    class Verdict(BaseModel):
        sure: bool

    assert isinstance(client.responses.parse(**ASK, text_format=Verdict).output_parsed, Verdict)


def test_with_tools_and_a_schema_the_answer_is_a_call_or_that_json(client):
    class Verdict(BaseModel):
        sure: bool

    (tag,) = client.post("../tokenize", body={"prompt": "<tool_call>"}, cast_to=object)["tokens"][-1:]
    text = {"format": {"type": "json_schema", "name": "verdict", "schema": Verdict.model_json_schema() | CLOSED}}
    for reply in both_ways(client, tools=[ADD | {"strict": True}], text=text, extra_body={"logit_bias": {tag: 9}}):
        assert (reply.output[-1].arguments, reply.output_text) == (ARGUMENTS, "")
    for reply in both_ways(client, tools=[ADD], text=text, extra_body={"logit_bias": {tag: -9}}):
        assert Verdict.model_validate_json(reply.output_text) and len(reply.output) == 1


def test_a_plain_replys_id_stands_for_its_text(client):
    first, question = client.responses.create(**ASK), {"role": "user", "content": "Hi"}
    whole, named = (
        client.responses.create(model="any", input=[question, item, question]).usage
        for item in (first.output[0], {"type": "item_reference", "id": first.output[0].id})
    )
    assert whole == named


def test_vercels_sdk_goes_on_from_a_streams_ids_and_no_other_client_gets_a_trailer(client):
    question, vercel = {"role": "user", "content": "Hi"}, {"extra_headers": {"User-Agent": "ai/6.0 ai-sdk/openai"}}
    _, streamed = both_ways(client, **vercel)
    message, trailer = ({"type": "item_reference", "id": item.id} for item in streamed.output)
    whole, named = (
        client.responses.create(model="any", input=[question, *items, question]).usage
        for items in (streamed.output[:1], [message, trailer])
    )
    assert whole == named
    with pytest.raises(openai.BadRequestError, match=r"input\[1\]\.id.*stored state"):
        client.responses.create(model="any", input=[question, message, question])
    for reply in (*both_ways(client), *both_ways(client, store=False, **vercel)):
        assert [item.type for item in reply.output] == ["message"]


def test_the_agents_sdks_own_settings_pass_with_a_warning(client):
    for reply in both_ways(client, text={"verbosity": "low"}, reasoning={"effort": "none"}):
        assert reply.output_text == "It is five." and "verbosity had no effect" in reply.warning


@pytest.mark.parametrize(
    ("options", "field", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stored state"),
        ({"conversation": "conv_1"}, "conversation", "stored state"),
        ({"store": True}, "store", "stored state"),
        ({"background": True}, "background", "stored state"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id", "store: false"),
        ({"input": [{"type": "item_reference", "id": "msg_text_a"}]}, "input[0].id", "stored state"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "function_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]", "input_image"),
        ({"input": "x" * 5000}, "input", "4096"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "web_search"),
        ({"tools": [ADD | {"strict": True, "parameters": {"not": {}}}]}, "tools", "schema"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format", "schema"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort", "template"),
        ({"truncation": "auto"}, "truncation", "disabled"),
        ({"n": 2}, "n", "1"),
    ],
)
def test_what_cannot_be_honoured_is_refused_under_its_own_name(http, options, field, cause):
    error = http.post("/v1/responses", json=ASK | options).json()["error"]
    assert error["param"] == field and cause in error["message"]


def test_a_failure_in_a_stream_is_raised_by_the_client(client, monkeypatch):
    def fail(call):
        raise StepFailed("The step failed")

    monkeypatch.setattr(PlainCall, "deltas", fail)
    with pytest.raises(openai.APIError, match="The step failed"):
        list(client.responses.create(**ASK, stream=True))
