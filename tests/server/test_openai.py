import numpy as np
import openai
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from tests.server.serving import FRANCE, PARIS
from tests.support.models import SMOL
from tests.support.random_verifier import write_verifier
from tests.support.stock import Stock

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, of /v1/completions
QUESTION = [{"role": "user", "content": FRANCE}]
HIDDEN = {"return_hidden": True}


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


@pytest.fixture
def client(smol_server):
    return client_of(smol_server)


def streamed(chunks, field, index=0):
    deltas = [choice.delta for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(getattr(delta, field, None) or "" for delta in deltas)


def test_chat_carries_the_state_of_predict_plain_and_streamed(client, smol_http):
    expected = np.array(smol_http.post("/predict", json={"inputs": FRANCE}).json()["hidden"][0])
    ask = {"model": "any", "messages": QUESTION, "extra_body": HIDDEN}
    plain = client.chat.completions.create(**ask)
    ChatCompletion.model_validate(plain.to_dict())
    *chunks, usage = client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    assert plain.choices[0].message.content == streamed(chunks, "content") == PARIS
    for choice in (plain.choices[0], chunks[-1].choices[0]):
        assert (choice.finish_reason, choice.hit_cap) == ("stop", 0)
        assert np.abs(choice.hidden - expected).max() <= 1e-3
    assert chunks[0].choices[0].delta.role == "assistant"
    assert usage.usage == plain.usage and plain.usage.completion_tokens == 8
    assert [model.id for model in client.models.list()] == [plain.model] == [SMOL]


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "tal of Fr"}, "The capi", "stop"),
        ({"stop": ["Paris.!"]}, PARIS, "stop"),
        ({"max_completion_tokens": 7}, PARIS, "length"),
        ({"max_tokens": 8}, PARIS, "stop"),
    ],
)
def test_a_streamed_chat_ends_as_the_plain_one(client, options, text, reason):
    ask = {"model": "any", "messages": QUESTION, "extra_body": HIDDEN, **options}
    (plain,) = client.chat.completions.create(**ask).choices
    chunks = list(client.chat.completions.create(**ask, stream=True))
    assert plain.message.content == streamed(chunks, "content") == text
    for choice in (plain, chunks[-1].choices[0]):
        assert (choice.finish_reason, choice.hit_cap) == (reason, reason == "length")


@pytest.mark.parametrize("template_opens_it", [False, True])
@pytest.mark.parametrize(("cut", "reasoning", "answer"), [(False, "Two and two", "Four 🦜語!"), (True, "Two and", "")])
def test_reasoning_is_kept_apart(scripted, template_opens_it, cut, reasoning, answer):
    create = client_of(scripted.url).chat.completions.create
    ask = {
        "model": "any",
        "messages": QUESTION,
        "n": 2,
        "max_tokens": 3 - template_opens_it if cut else 64,
        "extra_body": {"chat_template_kwargs": {"enable_thinking": template_opens_it}},
    }
    choices, chunks = create(**ask).choices, list(create(**ask, stream=True))
    assert len(choices) == 2
    for choice in choices:
        assert choice.message.reasoning_content == streamed(chunks, "reasoning_content", choice.index) == reasoning
        assert choice.message.content == streamed(chunks, "content", choice.index) == answer
        assert choice.finish_reason == ("length" if cut else "stop")


def test_chat_logprobs_are_the_same_streamed(scripted):
    create = client_of(scripted.url).chat.completions.create
    ask = {"model": "any", "messages": QUESTION, "logprobs": True, "top_logprobs": 2}
    plain = create(**ask)
    entries = plain.choices[0].logprobs.content
    assert entries == [entry for chunk in create(**ask, stream=True) for entry in chunk.choices[0].logprobs.content]
    assert len(entries) == plain.usage.completion_tokens
    assert (entries[1].token, entries[1].bytes) == ("Two", list(b"Two"))
    assert all(len(entry.top_logprobs) == 2 and entry.top_logprobs[0].logprob == entry.logprob for entry in entries)


def test_a_reply_can_be_sent_back_with_text_parts_and_neutral_options(scripted):
    create = client_of(scripted.url).chat.completions.create
    first = create(model="any", messages=QUESTION)
    parts = create(model="any", messages=[{"role": "user", "content": [{"type": "text", "text": FRANCE}]}])
    assert parts.usage == first.usage
    messages = [
        {"role": "developer", "content": "Be brief."},
        *QUESTION,
        first.choices[0].message.model_dump(),
        *QUESTION,
    ]
    neutral = {"frequency_penalty": 0.0, "tools": [], "response_format": {"type": "text"}, "seed": -1, "user": "me"}
    assert create(model="any", messages=messages, **neutral).usage.prompt_tokens > 3 * len(FRANCE.split())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tools": [{"type": "function", "function": {"name": "add"}}]}, "tools"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "response_format"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"store": True}, "store"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "Hi"}}}, "chat_template"),
        ({"extra_body": {"best_of": 2}, "stream": True}, "best_of"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
            "image_url",
        ),
        ({"messages": [{"role": "tool", "content": "4"}]}, "role"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"extra_body": {"max_token": 5}}, "max_token"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(scripted, options, named):
    with pytest.raises(openai.BadRequestError, match=named) as refusal:
        client_of(scripted.url).chat.completions.create(**{"model": "any", "messages": QUESTION} | options)
    assert refusal.value.type == "invalid_request_error"
    assert refusal.value.param.startswith(next(iter(options.get("extra_body", options))))


def test_echo_has_the_layout_that_lm_eval_reads_after_a_prefix_hit_too(client):
    stock = Stock.of(SMOL)
    ids = stock.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    ids += stock.tokenizer.encode(PARIS)
    expected = np.asarray(stock.logprobs(ids))
    for _ in range(2):
        (choice,) = client.completions.create(model="any", prompt=[ids], echo=True, logprobs=1, max_tokens=1).choices
        scores, alternatives = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert len(scores) == len(alternatives) == len(ids) + 1 and choice.logprobs.tokens[-1] == "<|im_end|>"
        assert scores[0] is None and alternatives[0] is None
        assert np.abs(scores[1:-1] - expected).max() <= 1e-3
        greedy = [score == max(top.values()) for score, top in zip(scores[1:], alternatives[1:], strict=True)]
        assert all(greedy[-8:]) and not all(greedy)
        assert choice.text == stock.tokenizer.decode(ids)


@pytest.mark.parametrize("options", [{}, {"echo": True}, {"logprobs": 0}, {"echo": True, "logprobs": 2}])
def test_streamed_completions_join_to_the_plain_ones(scripted, options):
    create = client_of(scripted.url).completions.create
    ask = {"model": "any", "prompt": ["Say Two", "Say\n"], "n": 2, "max_tokens": 2, **options}
    plain = create(**ask).choices
    prompts = ask["prompt"] if options.get("echo") else ["", ""]
    assert [choice.text for choice in plain] == [prompts[0]] * 2 + [prompts[1] + "<think>Two"] * 2
    pieces = [choice for chunk in create(**ask, stream=True) for choice in chunk.choices]
    for choice in plain:
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        assert [piece.finish_reason for piece in own if piece.finish_reason] == [choice.finish_reason]
        if choice.logprobs:
            assert [offset for piece in own for offset in piece.logprobs.text_offset] == choice.logprobs.text_offset


def test_a_prompt_takes_four_forms(scripted):
    create = client_of(scripted.url).completions.create
    ids = scripted.post("/tokenize", json={"prompt": "Two"}).json()["tokens"]
    for prompt in ("Two", ["Two"], ids, [ids]):
        reply = Completion.model_validate(create(model="any", prompt=prompt, max_tokens=2).to_dict())
        assert [choice.text for choice in reply.choices] == [" and two"]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings_are_raw_states(client, options):
    stock, texts = Stock.of(SMOL), ["A cat sat.", "Dogs run in the park all day."]
    ids = [stock.tokenizer.encode(text) for text in texts]
    reply = CreateEmbeddingResponse.model_validate(
        client.embeddings.create(model="any", input=texts, **options).to_dict()
    )
    expected = np.stack([stock.states(each)[-1][-1] for each in ids])
    assert np.abs([row.embedding for row in reply.data] - expected).max() <= 1e-3
    assert reply.usage.prompt_tokens == sum(map(len, ids))


def test_a_text_past_the_context_has_the_code_that_inspect_knows(client):
    calls = {
        "input": lambda: client.embeddings.create(model="any", input=" a" * 9000),
        "prompt": lambda: client.completions.create(model="any", prompt=[5] * 9000, stream=True),
    }
    for field, call in calls.items():
        with pytest.raises(openai.BadRequestError, match=r"9,?000.*8,?19[12]") as refusal:  # one less on vLLM
            call()
        assert refusal.value.code == "context_length_exceeded" and refusal.value.param.split("[")[0] == field


def test_a_verifier_scores_each_choice_and_picks_the_best(scripted, scripted_settings):
    write_verifier(scripted_settings.data_dir / "verifiers" / "judge", scripted.post("/", json={"inputs": "Hi"}).json())
    client, prompts, sampling = client_of(scripted.url), ["Two", "~"], {"n": 8, "temperature": 2.5, "seed": 3}
    parameters = sampling | {"chat": False, "max_new_tokens": 3, "verifier": "judge"}
    native = scripted.post("/predict", json={"inputs": prompts, "parameters": parameters}).json()
    assert None in native["score"] and any(native["best"])

    ask = {"model": "any", "extra_body": {"verifier": "judge"}}
    plain = client.completions.create(**ask, **sampling, prompt=prompts, max_tokens=3)
    *earlier, last = chunks = list(
        client.completions.create(**ask, **sampling, prompt=prompts, max_tokens=3, stream=True)
    )
    ends = sorted((each.choices[0] for each in chunks if each.choices[0].finish_reason), key=lambda each: each.index)
    assert [choice.score for choice in plain.choices] == [choice.score for choice in ends] == native["score"]
    assert plain.best == last.best == native["best"] and not any(hasattr(chunk, "best") for chunk in earlier)

    chat = client.chat.completions.create(**ask, messages=QUESTION)
    embedded = client.embeddings.create(**ask, input="<|im_end|>")
    assert chat.choices[0].score == pytest.approx(embedded.data[0].score) and chat.best == embedded.best == [0]
    with pytest.raises(openai.APIStatusError, match="nobody"):
        client.completions.create(model="any", prompt="Hi", extra_body={"verifier": "nobody"})


def test_lm_evals_remote_tokenizer_agrees_with_the_local_one(smol_server):
    from lm_eval.utils import RemoteTokenizer, check_remote_tokenizer_support

    url, local, text = f"{smol_server}/v1/completions", Stock.of(SMOL).tokenizer, "<|im_start|>Hello , 世界"
    assert check_remote_tokenizer_support(url, timeout=60)
    remote = RemoteTokenizer(url)
    assert remote.encode(text) == local.encode(text) and remote.decode(local.encode(text)) == text
    assert remote.encode("") == [] and remote.eos_token_id == local.eos_token_id
    assert remote.tokenizer_info["chat_template"] == local.chat_template
