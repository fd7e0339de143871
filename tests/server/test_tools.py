"""Tool calls and reasoning of a model that declares its `response_template`."""

import json

import openai
import pytest

from lasttoken import Settings
from lasttoken.model.text import TextCodec
from lasttoken.server.routers.openai.messages import reader_for
from lasttoken.server.routers.openai.requests import ChatRequest
from lasttoken.service import Service
from tests.server.serving import served
from tests.support.models import END, byte_tokenizer, save_tiny
from tests.support.services import script

TEMPLATE = (
    "{{ bos_token }}{{ greeting }}{{ reasoning_effort }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.thinking }}{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}</turn>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
RESPONSE_TEMPLATE = {
    "start_anchor": "<turn>assistant\n",
    "fields": {
        "thinking": {"open": "<hm>", "close": "</hm>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"\s*<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "</turn>", "content": "text"},
    },
}
ADD = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}
CALL = '<call>{"name": "add", "arguments": {"a": "2"}}</call>'
WORDS = ["<hm>Su", "m it.</h", "m> Wait.\n<ca", CALL[3:20], CALL[20:], CALL.replace("2", "3")]
GEMMA_THOUGHT = "<|channel>thought\nLook.<channel|>"
DEEP = "[" * 1100
QUESTION = [{"role": "user", "content": "Hi"}]


def declaring_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template, tokenizer.response_template = TEMPLATE, RESPONSE_TEMPLATE
    return tokenizer


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("tools"), declaring_tokenizer()
    tokenizer.add_tokens(WORDS)
    edit = script(*tokenizer.encode("\n", add_special_tokens=False), *tokenizer.convert_tokens_to_ids(WORDS), END)
    shape = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "max_position_embeddings": 1024}
    model = save_tiny(folder / "model", "llama", tokenizer, edit, **shape)
    settings = Settings(model=model, dtype="float32", kernels="torch", data_dir=folder)
    service = Service(settings)
    with served(settings, service) as http:
        yield http
    service.close()


@pytest.fixture
def chat(http):
    return openai.OpenAI(base_url=f"{http.url}/v1", api_key="unused", max_retries=0).chat.completions


def prompt_of(http, inputs, **parameters):
    body = {"inputs": inputs, "parameters": parameters | {"max_new_tokens": 0, "return_token_ids": True}}
    reply = http.post("/predict", json=body).json()
    return http.post("/detokenize", json={"tokens": reply["prompt_token_ids"][0]}).json()["prompt"], reply.get(
        "warning"
    )


def test_calls_come_plain_and_streamed_and_go_back_as_history(http, chat):
    ask = {"model": "any", "messages": QUESTION, "tools": [ADD]}
    with chat.stream(**ask) as stream:
        choices = [chat.create(**ask).choices[0], stream.get_final_completion().choices[0]]
    for choice in choices:
        message = choice.message
        assert (message.reasoning, message.reasoning_content, message.content) == ("Sum it.", "Sum it.", "Wait.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"a": 2}, {"a": 3}]
        assert choice.finish_reason == "tool_calls" and message.tool_calls[0].id != message.tool_calls[1].id

        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": [{"type": "text", "text": "5"}]}
        history = [*QUESTION, message.model_dump(), result]
        assert chat.create(**ask | {"messages": history}).choices[0].finish_reason == "tool_calls"
        prompt, _ = prompt_of(http, history, tools=[ADD])
        assert json.dumps([ADD]) in prompt and '<call>{"name": "add", "arguments": {"a": 2}}</call>' in prompt


@pytest.mark.parametrize(
    ("options", "calls", "rest", "reason"),
    [
        ({"max_tokens": 4}, 0, f"\n{CALL[:20]}", "length"),
        ({"tool_choice": "none"}, 0, f"\n{CALL}{WORDS[-1]}", "stop"),
        ({"parallel_tool_calls": False}, 1, WORDS[-1], "tool_calls"),
    ],
)
def test_a_call_that_is_cut_off_or_not_wanted_stays_text(chat, options, calls, rest, reason):
    (choice,) = chat.create(model="any", messages=QUESTION, tools=[ADD], **options).choices
    assert (len(choice.message.tool_calls or []), choice.finish_reason) == (calls, reason)
    assert (choice.message.reasoning, choice.message.content) == ("Sum it.", f"Wait.{rest}")


@pytest.mark.parametrize(
    ("prefill", "text", "reasoning", "content", "calls"),
    [
        ("", "<hm>\n a < b \n</hm>\n\n two words \n", "a < b", "two words", 0),
        ("", f"{CALL}\n{CALL}", "", "", 2),
        ("", "<hm>t</hm>See <<call>{broken</call> after", "t", "See <<call>{broken</call> after", 0),
        ("", f"<hm>h</hm><call>[1]</call>{CALL}", "h", f"<call>[1]</call>{CALL}", 0),
        ("<hm>So", " it is</hm>Yes", " it is", "Yes", 0),
        ("It", " is", "", " is", 0),
        pytest.param(f"<call>{DEEP}", "</call>", "", "</call>", 0, id="a deep prefill"),
        pytest.param(f"<call>{DEEP}</call>", "Hi", "", "Hi", 0, id="a deep call as prefill"),
        pytest.param("", f"<call>{DEEP}</call>", "", f"<call>{DEEP}</call>", 0, id="a deep call"),
    ],
)
def test_the_parts_are_the_same_however_the_text_arrives(prefill, text, reasoning, content, calls):
    codec = TextCodec(declaring_tokenizer(), [], 262)
    body, prompt = ChatRequest(messages=QUESTION, tools=[ADD]), codec.encode(f"<turn>assistant\n{prefill}")
    for size in (1, 2, 7, len(text)):
        reader = reader_for(body, codec, prompt)
        parts = [reader.feed(text[at : at + size], None) for at in range(0, len(text), size)]
        parts.append(reader.feed("", "eos_token"))
        assert ("".join(p.reasoning for p in parts), "".join(p.content for p in parts)) == (reasoning, content)
        assert sum(len(part.tool_calls) for part in parts) == calls


@pytest.mark.parametrize(
    ("model_type", "opening", "text"),
    [
        (
            "qwen3_5_text",
            "<|im_start|>assistant\n",
            "<think>Look.</think><tool_call>\n<function=find-zip>\n<parameter=zip>\n01000\n</parameter>\n"
            "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
        ),
        *(
            (
                name,
                "<|turn>model\n",
                GEMMA_THOUGHT + '<|tool_call>call:find-zip{days:3,zip:<|"|>01000<|"|>}<tool_call|>',
            )
            for name in ("gemma4", "gemma4_text")
        ),
    ],
)
def test_a_familys_own_format_is_read_with_its_arguments_types(model_type, opening, text):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{# tool_call #}" + opening
    codec, types = TextCodec(tokenizer, [], 262, model_type), {"zip": {"type": "string"}, "days": {"type": "integer"}}
    body = ChatRequest(
        messages=QUESTION, tools=[{"function": {"name": "find-zip", "parameters": {"properties": types}}}]
    )
    parts = reader_for(body, codec, codec.encode(opening)).feed(text, "eos_token")
    (call,) = (each["function"] for each in parts.tool_calls)
    assert (parts.reasoning, parts.content, call["name"]) == ("Look.", "", "find-zip")
    assert json.loads(call["arguments"]) == {"zip": "01000", "days": 3}


PAINT = {
    "name": "paint",
    "strict": True,
    "parameters": {
        "properties": {"colour": {"$ref": "#/$defs/colour"}},
        "required": ["colour"],
        "$defs": {"colour": {"enum": ["red", "青"]}},
    },
}
TOOLS = [{"type": "function", "function": function} for function in (PAINT, {"name": "rest"})]


@pytest.mark.parametrize(
    ("choice", "names"),
    [("required", {"paint", "rest"}), ({"type": "function", "function": {"name": "paint"}}, {"paint"})],
)
def test_a_call_that_is_demanded_follows_its_tools_parameters(chat, choice, names):
    ask = {"model": "any", "messages": QUESTION, "tools": TOOLS, "tool_choice": choice}
    reply = chat.create(**ask, n=12, temperature=50, seed=0)
    calls = [call.function for each in reply.choices for call in each.message.tool_calls]
    assert len(calls) == 12 and {call.name for call in calls} == names and "warning" not in reply.to_dict()
    allowed = {"paint": [{"colour": "red"}, {"colour": "青"}], "rest": [{}]}
    assert all(json.loads(call.arguments) in allowed[call.name] for call in calls)
    *_, last = chat.create(**ask, stream=True)
    assert (last.choices[0].finish_reason, last.choices[0].delta.tool_calls[0].index) == ("tool_calls", 0)
    (cut,) = chat.create(**ask, max_tokens=3).choices
    assert (cut.finish_reason, cut.message.tool_calls, cut.message.content) == ("length", None, '{"n')


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "tool_choice"),
        ({"tool_choice": "any"}, "tool_choice"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            "tools or response_format",
        ),
        ({"tool_choice": "required", "tools": [{"function": {"name": "f", "parameters": {"not": {}}}}]}, "tools"),
    ],
)
def test_a_call_that_cannot_be_given_is_refused_by_its_field(chat, options, field):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat.create(**{"model": "any", "messages": QUESTION, "tools": TOOLS} | options)
    assert refusal.value.param == field


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_in_history_reaches_the_template_under_the_name_that_it_reads(http, name):
    assert "So.Yes" in prompt_of(http, [*QUESTION, {"role": "assistant", "content": "Yes", name: "So."}, *QUESTION])[0]


def test_any_variable_reaches_the_template_and_one_that_it_never_reads_warns(http, chat):
    prompt, warning = prompt_of(http, "Hi", chat_template_kwargs={"greeting": "Ahoy", "greting": 1, "tools": None})
    assert prompt.startswith("<s>Ahoy<turn>") and "greting" in warning and "greeting" not in warning
    plain, hard = (chat.create(model="any", messages=QUESTION, reasoning_effort=each) for each in (None, "high"))
    assert hard.usage.prompt_tokens == plain.usage.prompt_tokens + len("high")
