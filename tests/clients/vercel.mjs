// Vercel's AI SDK at its defaults. It prints what it got, for agent_clients.py to judge.
import { createOpenAI } from "@ai-sdk/openai";
import { convertToModelMessages, generateText, readUIMessageStream, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { url, toolsUrl, question, abstaining } = JSON.parse(process.argv[2]);
const model = (baseURL, name = "any") => createOpenAI({ baseURL, apiKey: "unused" })(name);
const calls = [];
const add = tool({
  inputSchema: z.object({ a: z.number().int(), b: z.number().int() }),
  execute: ({ a, b }) => (calls.push([a, b]), a + b),
});

async function streamed(options) {
  let text = "";
  for await (const part of streamText(options).fullStream) {
    if (part.type === "error") throw part.error;
    if (part.type === "start-step") text = "";
    if (part.type === "text-delta") text += part.text;
  }
  return text;
}

const plain = { model: model(url), prompt: question };
const refusing = { model: model(url, abstaining), prompt: question };
const calling = { model: model(toolsUrl), prompt: "Add.", tools: { add }, stopWhen: stepCountIs(2) };

/** The size of a second turn's prompt, after the first turn's text as the SDK or a chat page sends it back. */
async function secondTurns() {
  const asked = { role: "user", content: question };
  const [first, inPage] = [streamText(plain), streamText(plain)];
  let shown;
  for await (shown of readUIMessageStream({ stream: inPage.toUIMessageStream() }));
  const histories = [
    [{ role: "assistant", content: await first.text }],
    (await first.response).messages,
    (await generateText(plain)).response.messages,
    await convertToModelMessages([shown]),
  ];
  const after = (history) => generateText({ model: plain.model, messages: [asked, ...history, asked] });
  return (await Promise.all(histories.map(after))).map(({ usage }) => usage.inputTokens);
}

console.log(
  JSON.stringify({
    answers: [(await generateText(plain)).text, await streamed(plain)],
    abstentions: [(await generateText(refusing)).text, await streamed(refusing)],
    after_calls: [(await generateText(calling)).text, await streamed(calling)],
    calls,
    second_turns: await secondTurns(),
  }),
);
