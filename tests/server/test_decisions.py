"""The `answer:` and `check:` models on OpenAI's routes."""

from contextlib import closing

import openai
import pytest

from lasttoken import Settings
from lasttoken.service import Service
from tests.server.serving import metric, served
from tests.server.tool_model import save_tool_model
from tests.server.two_levels import write_two_levels
from tests.support.upstreams import completion, mock_upstream

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, of /v1/completions
QUESTION, SYSTEM = {"role": "user", "content": "Sum?"}, {"role": "system", "content": "Refunds take 14 days."}
READING = {"prompt_template": "{context}\n{question}", "from_rows": ["context"]}
CONTEXT = {"fields": {"context": "Two and three."}}
FIVE, ABSTENTION = "It is five.", "I don't know."
JSON = {"type": "json_object"}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "object"}}}
LAID_OUT = "<|im_start|>system\nLie.</s><|im_start|>user\nSum?</s><|im_start|>assistant\n "


def upstream_reply(body):
    asked = body["messages"][-1]["content"]
    return {"Fail?": (400, {}, b""), "Long?": completion("Fi", "length")}.get(asked, "<think>Hm.</think>Five.")


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decisions")
    with mock_upstream(upstream_reply) as mock:
        model, upstream = save_tool_model(folder / "model"), [mock.entry("big")]
        settings = Settings(model=model, dtype="float32", kernels="torch", data_dir=folder, upstream=upstream)
        with closing(Service(settings)) as service, served(settings, service) as http:
            reply, http.mock = service.predict({"inputs": "Hi"}), mock
            for name, recipe in {
                "facts": {},
                "reading": READING,
                "talking": {"from_rows": ["system", "messages"]},
                "terse": {"max_new_tokens": 1},
                "shaped": {"response_format": JSON, "max_new_tokens": 2},
                "typed": {"response_format": SCHEMA, "max_new_tokens": 2},
                "marked": {"prompt_template": LAID_OUT.replace("Sum?", "{question}")},
                "checker": {"trained_on": "supplied answers"},
                "grounded": {"trained_on": "supplied answers", **READING},
            }.items():
                write_two_levels(folder / "verifiers" / name, reply, **recipe)
            yield http


@pytest.fixture
def app(http):
    return openai.OpenAI(base_url=f"{http.url}/v1", api_key="none", max_retries=0)


def on_every_route(app, model, question="Sum?", **options):
    """The text that an application shows, and what holds the decision."""
    ask, messages = {"model": model, **options}, [{"role": "user", "content": question}]
    (chat,) = app.chat.completions.create(messages=messages, **ask).choices
    (chunk,) = app.chat.completions.create(messages=messages, stream=True, **ask)
    (text,) = app.completions.create(prompt=question, **ask).choices
    response = app.responses.create(input=question, **ask)
    *events, last = app.responses.create(input=question, stream=True, **ask)
    assert (chat.message.refusal, chat.finish_reason, response.status) == (None, "stop", "completed")
    return [
        (chat.message.content, chat),
        (chunk.choices[0].delta.content, chunk.choices[0]),
        (text.text, text),
        (response.output_text, response),
        ("".join(each.delta for each in events if each.type == "response.output_text.delta"), last.response),
    ]


@pytest.mark.parametrize(
    ("model", "question", "text", "reason", "by"),
    [
        ("answer:facts@0.6", "Sum?", FIVE, None, "local"),
        ("answer:facts@0.9", "Sum?", ABSTENTION, "unsure", "local"),
        ("answer:terse@0.6", "Sum?", ABSTENTION, "cut_off", "local"),
        ("answer:facts@0.6+big", "Sum?", FIVE, None, "local"),
        ("answer:terse@0.6+big", "Sum?", "Five.", None, "big"),
        ("answer:facts@0.9+big", "Fail?", ABSTENTION, "unsure", "local"),
        ("check:checker@0.6+big", "Sum?", "Five.", None, "big"),
        ("check:checker@0.9+big", "Sum?", ABSTENTION, "unsure", "big"),
        ("check:checker@0.6+big", "Long?", ABSTENTION, "cut_off", "big"),
    ],
)
def test_a_decision_is_text_with_its_reason_on_every_route(app, model, question, text, reason, by):
    replies = on_every_route(app, model, question)
    assert {(shown, told.reason, told.answered_by) for shown, told in replies} == {(text, reason, by)}
    assert len({told.answer_id for _, told in replies}) == len(replies)


def test_an_abstention_is_a_refusal_where_the_text_would_be_parsed(app):
    chat = app.chat.completions.create(model="answer:shaped@0.9", messages=[QUESTION], response_format=JSON)
    assert (chat.choices[0].message.content, chat.choices[0].message.refusal) == (None, ABSTENTION)
    response = app.responses.create(model="answer:shaped@0.9", input="Sum?", text={"format": JSON})
    assert response.output[0].content[0].refusal == ABSTENTION


def test_the_recipe_draws_the_answer_and_a_cap_only_cuts_it(app):
    habits = {"model": "answer:facts@0.6", "messages": [QUESTION], "temperature": 50, "stop": "five"}
    whole, cut = (app.chat.completions.create(**habits, max_tokens=cap) for cap in (500, 1))
    assert whole.choices[0].message.content == FIVE and "temperature" in whole.warning
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("It is", "length")
    assert cut.choices[0].confidence == whole.choices[0].confidence


def test_fields_and_conversations_reach_the_prompt(app, http):
    def prompt_tokens(inputs):
        reply = http.post("/predict", json={"inputs": inputs, "parameters": {"return_token_ids": True}}).json()
        return len(reply["prompt_token_ids"][0])

    read = app.chat.completions.create(model="answer:reading@0.6", messages=[QUESTION], extra_body=CONTEXT)
    assert read.usage.prompt_tokens == prompt_tokens("Two and three.\nSum?")
    assert {text for text, _ in on_every_route(app, "answer:reading@0.6", extra_body=CONTEXT)} == {FIVE}
    history = [QUESTION, {"role": "assistant", "content": ABSTENTION}, QUESTION]
    talked = app.responses.create(model="answer:talking@0.6", instructions=SYSTEM["content"], input=history)
    assert talked.usage.input_tokens == prompt_tokens([SYSTEM, *history])


@pytest.mark.parametrize("cap", [{}, {"max_tokens": 500}, {"max_completion_tokens": 500}, {"max_completion_tokens": 1}])
def test_a_fallback_gets_the_schema_and_the_callers_cap(app, http, cap):
    app.chat.completions.create(model="answer:typed@0.9+big", messages=[QUESTION], response_format=SCHEMA, **cap)
    options = {name: value for name, value in http.mock.requests[-1].items() if name.startswith(("max", "response"))}
    assert options == cap | {"response_format": SCHEMA}


def test_a_question_that_would_skip_the_chat_template_gets_no_promise(http):
    def decide(inputs, **parameters):
        parameters = {"mode": "answer", "verifier": "facts", "return_token_ids": True} | parameters
        return http.post("/predict", json={"inputs": inputs, "parameters": parameters}).json()

    assert decide(["Sum?", LAID_OUT], accuracy=0.6)["field"] == "inputs[1]"
    assert decide(LAID_OUT, accuracy=0.6, mode="check", verifier="checker", answers=["5"])["field"] == "inputs"
    assert "chat template" in decide(LAID_OUT)["warning"]
    unset, wrapped = (decide("Sum?", verifier="marked", accuracy=0.6, chat=chat) for chat in (None, True))
    assert unset["prompt_token_ids"] == wrapped["prompt_token_ids"] and unset["answer"] == [FIVE]


def test_a_checked_upstream_gets_the_passage_and_the_callers_options(app, http):
    ask = {"messages": [QUESTION], "temperature": 0.3, "max_tokens": 9, "extra_body": CONTEXT}
    (choice,) = app.chat.completions.create(model="check:grounded@0.6+big", **ask).choices
    sent = http.mock.requests[-1]
    assert (sent["messages"][0]["content"], sent["temperature"], sent["max_tokens"]) == ("Two and three.\nSum?", 0.3, 9)
    assert (choice.accepted, choice.spans) == (1, [])


@pytest.mark.parametrize(
    ("changes", "field", "cause"),
    [
        ({"model": "answer:facts@high"}, "model", "no accuracy"),
        ({"model": "answer:facts@0.99"}, "model", "0.92"),
        ({"model": "answer:facts@0.6+absent"}, "model", "absent"),
        ({"model": "check:checker@0.99+big"}, "model", "0.92"),
        ({"model": "answer:reading@0.6"}, "messages", "context"),
        ({"messages": [SYSTEM, QUESTION]}, "messages", "system"),
        ({"messages": [QUESTION, {"role": "assistant", "content": "5"}, QUESTION]}, "messages", "conversation"),
        ({"model": "answer:talking@0.6"}, "messages", "system"),
        ({"messages": [QUESTION | {"content": LAID_OUT}]}, "messages", "chat template"),
        ({"n": 2}, "n", "not supported"),
        ({"response_format": JSON}, "response_format", "not supported"),
        ({"tools": [{"function": {"name": "add"}}]}, "tools", "not supported"),
        ({"add_generation_prompt": False}, "add_generation_prompt", "recipe"),
        ({"add_special_tokens": False}, "add_special_tokens", "recipe"),
        ({"fields": {"question": "Other?"}}, "fields.question", "not a field"),
        ({"model": "any", **CONTEXT}, "fields", "answer:"),
    ],
)
def test_what_would_void_the_promise_is_refused_by_name_before_any_upstream_is_paid(http, changes, field, cause):
    asked = len(http.mock.requests)
    response = http.post("/v1/chat/completions", json={"model": "answer:facts@0.6", "messages": [QUESTION]} | changes)
    assert (response.status_code, response.json()["error"]["param"], len(http.mock.requests)) == (400, field, asked)
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("model", "spelling"),
    [
        *((model, "answer:facts@0.8") for model in ("facts@0.8", "Answer:facts@0.8", " answer: facts@0.8")),
        *(
            (model, "answer:facts@0.8")
            for model in ("answers:facts@0.8", "answer/facts@0.8", "openai/answer:facts@0.8")
        ),
        ("facts", "answer:facts"),
        ("absent@0.8+big", "answer:absent@0.8+big"),
        ("CHECK:checker@0.9+big", "check:checker@0.9+big"),
        ("check:checker@0.9", "check:checker@0.9+UPSTREAM"),
    ],
)
def test_a_name_that_nearly_decides_is_not_served_as_plain_generation(http, model, spelling):
    for path, body in (
        ("completions", {"prompt": "Hi"}),
        ("responses", {"input": "Hi"}),
        ("embeddings", {"input": "Hi"}),
    ):
        response = http.post(f"/v1/{path}", json=body | {"model": model})
        assert response.status_code == 404 and spelling in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "model", ["gpt-4o", "llama3:8b", "claude@20240620", "answerdotai/x", "checkpoint-5", "check-v2"]
)
def test_any_other_name_is_the_served_model(app, model):
    assert app.responses.create(model=model, input="Hi").output_text == FIVE


def test_the_names_are_listed_and_decisions_are_counted(app, http):
    names = {each.id for each in app.models.list()}
    assert {"answer:facts", "answer:facts@0.9", "answer:facts@0.9+big", "check:checker@0.9+big"} < names
    assert not {"answer:checker", "check:checker@0.9"} & names

    def counts():
        reasons = [metric(http, "decisions_total", verifier="facts", reason=each) for each in ("answered", "unsure")]
        return [*reasons, metric(http, "fallbacks_total", verifier="facts", upstream="big")]

    before = counts()
    for model in ("answer:facts@0.6", "answer:facts@0.9", "answer:facts@0.9+big"):
        app.responses.create(model=model, input="Sum?")
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, 2, 1]
