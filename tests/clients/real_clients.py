"""Each client at its defaults, against SmolLM2 in float32. `scripts/test-clients` runs this."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
from pydantic import BaseModel, Field

# No downloads: LiteLLM would fetch its price list, and LangChain a vocabulary that LlamaIndex ships.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["TIKTOKEN_CACHE_DIR"] = str(Path(find_spec("llama_index.core").origin).parent / "_static" / "tiktoken_cache")

URL = os.environ["LASTTOKEN_TEST_URL"]
V1, KEY = f"{URL}/v1", "unused"
FIRST, SECOND = "What is the capital of France?", "And of Italy?"
TEXTS = ["A cat sat.", "Dogs run in the park all day."]


class Capital(BaseModel, extra="forbid"):
    city: str = Field(max_length=12)


def predict(inputs, **parameters):
    with urlopen(f"{URL}/predict", json.dumps({"inputs": inputs, "parameters": parameters}).encode()) as reply:
        return json.load(reply)


def user(text):
    return {"role": "user", "content": text}


def assert_chat(first, second):
    """For a client that leaves the temperature alone: both turns are those of /predict."""
    assert [first] == predict(FIRST)["generated"]
    assert [second] == predict([user(FIRST), {"role": "assistant", "content": first}, user(SECOND)])["generated"]


def assert_states(vectors):
    assert np.abs(np.array(vectors) - predict(TEXTS, mode="embed")["hidden"]).max() <= 1e-3


def test_openai():
    from openai import OpenAI

    client, history = OpenAI(base_url=V1, api_key=KEY), []
    name = client.models.retrieve(client.models.list().data[0].id).id
    for question in (FIRST, SECOND):
        history.append(user(question))
        with client.chat.completions.stream(model=name, messages=history) as stream:
            history.append(stream.get_final_completion().choices[0].message.model_dump())
    assert_chat(history[1]["content"], history[3]["content"])
    assert_states([row.embedding for row in client.embeddings.create(model=name, input=TEXTS).data])

    parsed = client.chat.completions.parse(model=name, messages=[user(FIRST)], response_format=Capital).choices[0]
    assert isinstance(parsed.message.parsed, Capital)
    history = [user(FIRST), parsed.message.model_dump(), user(SECOND)]
    assert client.chat.completions.create(model=name, messages=history, max_tokens=4).choices[0].message.content


def test_huggingface_hub():
    from huggingface_hub import InferenceClient

    client, history = InferenceClient(URL, token=KEY), []
    for question in (FIRST, SECOND):
        history.append(user(question))
        chunks = client.chat_completion(history, stream=True)
        history.append({"role": "assistant", "content": "".join(c.choices[0].delta.content or "" for c in chunks)})
    assert_chat(history[1]["content"], history[3]["content"])
    assert_states(InferenceClient(f"{URL}/embed", token=KEY).feature_extraction(TEXTS))

    own = client.chat_completion([user(FIRST)]).choices[0].message
    assert client.chat_completion([user(FIRST), own, user(SECOND)]).choices[0].message.content == history[3]["content"]
    neutral = {"best_of": 1, "decoder_input_details": False, "watermark": False, "top_n_tokens": 0}
    assert client.text_generation(FIRST, **neutral) == history[1]["content"]
    Capital.model_validate_json(
        client.text_generation(FIRST, grammar={"type": "json", "value": Capital.model_json_schema()})
    )


def two_langchain_turns(chat):
    history = []
    for question in (FIRST, SECOND):
        history.append(user(question))
        first, *rest = chat.stream(history)
        history.append(sum(rest, first))
    return history[1].content, history[3].content


def test_langchain_openai():
    import openai
    from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings

    assert_chat(*two_langchain_turns(ChatOpenAI(base_url=V1, api_key=KEY)))
    chat = ChatOpenAI(model="any", base_url=V1, api_key=KEY)  # its default model is one that LangChain asks by a tool
    assert isinstance(chat.with_structured_output(Capital).invoke(FIRST), Capital)
    assert OpenAI(base_url=V1, api_key=KEY).invoke("The capital of France is", stop=["."])
    assert_states(OpenAIEmbeddings(base_url=V1, api_key=KEY, check_embedding_ctx_length=False).embed_documents(TEXTS))
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
        OpenAIEmbeddings(base_url=V1, api_key=KEY).embed_documents(TEXTS)


def test_langchain_huggingface():
    from langchain_huggingface import ChatHuggingFace, HuggingFaceEndpoint

    endpoint = HuggingFaceEndpoint(endpoint_url=URL)
    assert endpoint.invoke(FIRST, stop=["."]) and "".join(endpoint.stream(FIRST, stop=["."]))
    assert all(two_langchain_turns(ChatHuggingFace(llm=endpoint)))


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm(provider):
    import litellm

    where, history = {"model": f"{provider}/any", "api_base": V1, "api_key": KEY}, []
    for question in (FIRST, SECOND):
        history.append(user(question))
        chunks = list(litellm.completion(messages=history, stream=True, **where))
        history.append(litellm.stream_chunk_builder(chunks).choices[0].message)
    assert_chat(history[1].content, history[3].content)
    own = litellm.completion(messages=[user(FIRST)], **where).choices[0].message.model_dump()
    second = litellm.completion(messages=[user(FIRST), own, user(SECOND)], **where).choices[0].message
    assert second.content == history[3].content
    assert_states([row["embedding"] for row in litellm.embedding(input=TEXTS, **where).data])


def test_llama_index():
    from llama_index.core.llms import ChatMessage
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding
    from llama_index.llms.openai_like import OpenAILike

    llm, history = OpenAILike(model="any", api_base=V1, api_key=KEY, is_chat_model=True), []
    for question in (FIRST, SECOND):
        history.append(ChatMessage(role="user", content=question))
        *_, last = llm.stream_chat(history)
        history.append(last.message)
    assert "Paris" in history[1].content and "Italy" in history[3].content
    assert_states(OpenAILikeEmbedding(model_name="any", api_base=V1, api_key=KEY).get_text_embedding_batch(TEXTS))
