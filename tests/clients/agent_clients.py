"""Agent frameworks at their defaults get an answer, a stream, a tool call and an abstention."""

import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path
from urllib.request import urlopen

import pytest

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # it would send every run to OpenAI

URL, TOOLS_URL = os.environ["LASTTOKEN_TEST_URL"], os.environ.get("LASTTOKEN_TEST_TOOLS_URL")
QUESTION, ABSTAINING, ABSTENTION, FIVE = (
    "What is the capital of France?",
    "answer:quiz@0.9",
    "I don't know.",
    "It is five.",
)

pytestmark = pytest.mark.skipif(not TOOLS_URL, reason="needs the servers that scripts/test-clients starts itself")


@pytest.fixture(scope="module")
def answer():
    with urlopen(f"{URL}/predict", json.dumps({"inputs": QUESTION}).encode()) as reply:
        return json.load(reply)["generated"][0]


@pytest.fixture
def point_at(monkeypatch):
    """As a user would, by OpenAI's two variables."""
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{URL}/v1")
    return lambda url: monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")


def adder(calls):
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        calls.append([a, b])
        return a + b

    return add


def test_openai(answer, point_at):
    from openai import OpenAI, pydantic_function_tool
    from pydantic import BaseModel

    for model, text, reason in (("answer:quiz@0.6", answer, None), (ABSTAINING, ABSTENTION, "unsure")):
        reply = OpenAI().responses.create(model=model, input=QUESTION)
        assert (reply.output_text, reply.reason) == (text, reason)
    for model, text in (("any", answer), (ABSTAINING, ABSTENTION)):
        with OpenAI().responses.stream(model=model, input=QUESTION) as stream:
            deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
            assert "".join(deltas) == stream.get_final_response().output_text == text

    class Add(BaseModel):
        a: int
        b: int

    point_at(TOOLS_URL)
    ask, history = (
        {"model": "any", "tools": [pydantic_function_tool(Add, name="add")]},
        [{"role": "user", "content": "Add."}],
    )
    with OpenAI().responses.stream(input=history, **ask) as stream:
        history += stream.get_final_response().output
    assert history[-1].parsed_arguments == Add(a=2, b=3)
    history.append({"type": "function_call_output", "call_id": history[-1].call_id, "output": "5"})
    assert OpenAI().responses.parse(input=history, **ask).output_text == FIVE


def test_openai_agents(answer, point_at):
    from agents import Agent, Runner, function_tool

    async def both_ways(agent, question):
        streamed, deltas = Runner.run_streamed(agent, question), []
        async for event in streamed.stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                deltas.append(event.data.delta)
        assert "".join(deltas).endswith(streamed.final_output)
        return [(await Runner.run(agent, question)).final_output, streamed.final_output]

    async def main():
        assert await both_ways(Agent(name="a"), QUESTION) == [answer] * 2
        assert await both_ways(Agent(name="a", model=ABSTAINING), QUESTION) == [ABSTENTION] * 2
        point_at(TOOLS_URL)
        calls = []
        agent = Agent(name="a", model="any", instructions="Use the tool.", tools=[function_tool(adder(calls))])
        assert await both_ways(agent, "Add.") == [FIVE] * 2 and calls == [[2, 3]] * 2
        assert isinstance((await Runner.run(agent.clone(output_type=bool), "Add.")).final_output, bool)

    asyncio.run(main())


@pytest.mark.parametrize("provider", ["openai", "openai-chat"])
def test_pydantic_ai(answer, point_at, provider):
    from pydantic_ai import Agent

    async def both_ways(agent, question):
        async with agent.run_stream_events(question) as events:
            *_, last = [event async for event in events]
        return [(await agent.run(question)).output, last.result.output]

    async def main():
        assert await both_ways(Agent(f"{provider}:any"), QUESTION) == [answer] * 2
        assert await both_ways(Agent(f"{provider}:{ABSTAINING}"), QUESTION) == [ABSTENTION] * 2
        point_at(TOOLS_URL)
        calls = []
        assert await both_ways(Agent(f"{provider}:any", tools=[adder(calls)]), "Add.") == [FIVE] * 2
        assert calls == [[2, 3]] * 2

    asyncio.run(main())


def test_vercel_ai(answer):
    program = shutil.copy(Path(__file__).with_name("vercel.mjs"), os.environ["LASTTOKEN_TEST_NODE_DIR"])
    given = {"url": f"{URL}/v1", "toolsUrl": f"{TOOLS_URL}/v1", "question": QUESTION, "abstaining": ABSTAINING}
    got = json.loads(subprocess.check_output(["node", program, json.dumps(given)], timeout=300).splitlines()[-1])
    written_out, *by_id = got.pop("second_turns")
    assert by_id == [written_out] * 3
    expected = {"answers": answer, "abstentions": ABSTENTION, "after_calls": FIVE, "calls": [2, 3]}
    assert got == {name: [value] * 2 for name, value in expected.items()}


def test_langchain_shows_an_abstention(point_at):
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model=ABSTAINING)
    assert chat.invoke(QUESTION).content == "".join(chunk.content for chunk in chat.stream(QUESTION)) == ABSTENTION
