"""Tokens and text agree, for a byte-level tokenizer and a SentencePiece one that also appends a closing token."""

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from lasttoken import Settings
from lasttoken.core.errors import ContextExceeded
from lasttoken.service import Service
from tests.server.serving import events, served
from tests.support.models import BEGIN, END, TEMPLATE, byte_tokenizer, save_tiny
from tests.support.services import assert_exact_states
from tests.support.stock import Stock

TEXTS = ["a cat", " two  spaces ", "🦜語 नमस्ते\nשמש", "cafe\u0301 \ufffd", "<s>begun<turn> a"]


def sentencepiece_tokenizer():
    specials = ["<s>", "</s>", "<turn>", "</turn>", "<think>", "</think>"]
    merges = [("▁", "a"), ("▁", "c"), ("a", "t"), ("▁c", "at")]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁act語", *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    around = [("<s>", BEGIN), ("</s>", END)]
    backend.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=around)
    backend.add_special_tokens(specials)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


@pytest.fixture(scope="module", params=[byte_tokenizer, sentencepiece_tokenizer])
def http(request, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("tokens"), request.param()
    model = save_tiny(folder / "model", "llama", tokenizer, vocab_size=len(tokenizer), num_hidden_layers=1)
    settings = Settings(model=model, dtype="float32", kernels="torch", data_dir=folder)
    service = Service(settings)
    with served(settings, service) as http:
        http.codec, http.stock = service.text, Stock.of(model)
        yield http
    service.close()


def post(http, path, **body):
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def predict(http, inputs, **parameters):
    return post(
        http, "/predict", inputs=inputs, parameters={"return_token_ids": True, "max_new_tokens": 0} | parameters
    )


def test_bytes_are_each_tokens_own_and_join_to_the_text(http):
    text = "🦜語 a cat नमस्ते"
    spelt = {"type": "json_schema", "json_schema": {"schema": {"const": text}}}
    ask = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 5, "temperature": 1}
    for choice in post(http, "/v1/chat/completions", **ask, response_format=spelt, n=4, seed=0)["choices"]:
        *entries, end = choice["logprobs"]["content"]
        assert choice["message"]["content"] == "".join(entry["token"] for entry in entries) == f'"{text}"'
        assert b"".join(bytes(entry["bytes"]) for entry in entries) == f'"{text}"'.encode()
        assert end["token"] == "</s>" and [0xF0] in [entry["bytes"] for entry in entries]
        assert all(other["bytes"] for entry in entries for other in entry["top_logprobs"])


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_offsets_index_the_text_even_where_the_answer_is_not_valid_utf8(http, as_ids):
    prompts = [http.codec.encode(text) for text in TEXTS] if as_ids else TEXTS
    ask = {"prompt": prompts, "echo": True, "max_tokens": 40, "temperature": 2, "seed": 0, "ignore_eos": True}
    plain, scored = (post(http, "/v1/completions", **ask, logprobs=top)["choices"] for top in (None, 1))
    for alone, choice in zip(plain, scored, strict=True):
        text, logprobs = choice["text"], choice["logprobs"]
        assert "".join(logprobs["tokens"]) == text == alone["text"]
        for token, offset, top in zip(
            logprobs["tokens"], logprobs["text_offset"], logprobs["top_logprobs"], strict=True
        ):
            assert text[offset:].startswith(token) and (top is None or token in top)


@pytest.mark.parametrize(("stop", "kept"), [("t 🦜", '"a ca'), ("語", '"a cat 🦜'), ("at 🦜!", '"a cat 🦜語"')])
def test_tokens_end_where_a_stop_string_ends_the_text_streamed_too(http, stop, kept):
    spelt = {"type": "json_schema", "json_schema": {"schema": {"const": "a cat 🦜語"}}}
    ask = {"response_format": spelt, "stop": stop, "max_tokens": 60}
    chat = ask | {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
    reply = post(http, "/v1/chat/completions", **chat)
    entries = reply["choices"][0]["logprobs"]["content"]
    *chunks, _ = events(http.post("/v1/chat/completions", json=chat | {"stream": True}))
    streamed = [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]]
    assert [(each["token"], each["bytes"]) for each in streamed] == [(each["token"], each["bytes"]) for each in entries]
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == kept
    assert len(entries) == reply["usage"]["completion_tokens"]
    joined = kept + "</s>" * kept.endswith('語"')
    assert "".join(entry["token"] for entry in entries) == joined
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == joined.encode()

    (choice,) = post(http, "/v1/completions", **ask, prompt="Hi", echo=True, logprobs=1)["choices"]
    tokens, offsets, tops = (choice["logprobs"][key] for key in ("tokens", "text_offset", "top_logprobs"))
    assert choice["text"] == f"Hi{kept}" and "".join(tokens) == f"Hi{joined}" and offsets[-1] <= len(choice["text"])
    assert all(token in top for token, top in zip(tokens[1:], tops[1:], strict=True))


def test_a_prompts_tokens_are_its_words(http):
    (choice,) = post(http, "/v1/completions", prompt="a cat語", echo=True, logprobs=0, max_tokens=0)["choices"]
    words = ["", "a", " cat", "語", ""] if http.codec.closing else ["", *"a cat", "", "", "語"]
    assert choice["logprobs"]["tokens"] == words


def test_details_join_to_the_answer(http):
    reply = predict(http, "Hi", details=True, max_new_tokens=60, temperature=2, seed=0, ignore_eos=True)
    assert "".join(token["text"] for token in reply["details"]["tokens"]) == reply["generated_text"]


def test_rendered_text_has_one_begin_token_on_every_route(http):
    text = http.codec.render([{"role": "user", "content": "Hi"}], True)
    bare = http.stock.tokenizer(text, add_special_tokens=False).input_ids
    expected = bare + http.codec.closing
    assert bare.count(BEGIN) == 1
    assert predict(http, text, chat=False)["prompt_token_ids"] == [expected]
    assert predict(http, text, mode="embed")["prompt_token_ids"] == [expected]
    assert predict(http, text, mode="embed", add_special_tokens=False)["prompt_token_ids"] == [bare]
    assert post(http, "/tokenize", prompt=text)["tokens"] == expected
    assert post(http, "/v1/completions", prompt=text, max_tokens=0)["usage"]["prompt_tokens"] == len(expected)
    assert post(http, "/v1/embeddings", input=text)["usage"]["prompt_tokens"] == len(expected)


@pytest.mark.parametrize(("text", "limit"), [("a cat " * 9, 7), ("a cat " * 10**5, 256)], ids=["max_length", "context"])
def test_a_cut_keeps_the_closing_token(http, text, limit):
    reply = predict(http, text, mode="embed", max_length=limit if limit < 256 else None)
    expected = http.stock.tokenizer(text[:9000], truncation=True, max_length=limit).input_ids
    assert (reply["prompt_token_ids"], reply["hit_cap"]) == ([expected], [1])
    assert_exact_states(reply, http.stock)


@pytest.mark.parametrize("chat", [False, True])
def test_truncate_keeps_the_begin_token(http, chat):
    (whole,) = predict(http, "a cat " * 9, chat=chat)["prompt_token_ids"]
    kept = predict(http, "a cat " * 9, chat=chat, truncate=5)
    assert kept["prompt_token_ids"] == [[BEGIN, *whole[-4:]]] and "warning" not in kept


def test_a_huge_text_is_never_tokenized_whole(http, monkeypatch):
    read, tokenize, huge = [], http.codec._ids, "a cat " * 500_000
    monkeypatch.setattr(http.codec, "_ids", lambda text, special: read.append(len(text)) or tokenize(text, special))
    bodies = [
        ("/predict", {"inputs": huge}),
        ("/predict", {"inputs": huge, "parameters": {"chat": False}}),
        ("/embed", {"inputs": huge}),
        ("/v1/embeddings", {"input": huge}),
        ("/v1/completions", {"prompt": huge}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": huge}]}),
    ]
    for path, body in bodies:
        response = http.post(path, json=body)
        assert response.status_code in (400, 422) and "256" in response.text
    assert predict(http, "Hi", mode="embed", answers=huge)["hit_cap"] == [1]
    assert max(read) <= 2**16


def test_a_huge_text_that_gives_few_tokens_is_refused_too(http, monkeypatch):
    monkeypatch.setattr(http.codec, "_ids", lambda text, special: [7])  # as where unknown characters are fused
    with pytest.raises(ContextExceeded, match="3000000 characters"):
        http.codec.encode_enough("?" * 3_000_000, True, 256, "inputs")
