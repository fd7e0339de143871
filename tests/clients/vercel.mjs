// Vercel's AI SDK at its defaults. It prints what it got, for agent_clients.py to judge.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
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
// A streamed message comes back as a bare id, unless the SDK is told that nothing is stored.
const unstored = { providerOptions: { openai: { store: false } } };
console.log(
  JSON.stringify({
    answers: [(await generateText(plain)).text, await streamed(plain)],
    abstentions: [(await generateText(refusing)).text, await streamed(refusing)],
    after_calls: [(await generateText(calling)).text, await streamed({ ...calling, ...unstored })],
    calls,
  }),
);
