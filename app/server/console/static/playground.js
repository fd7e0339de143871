// Asks the model, and shows its answers as they stream.

import { events, getJson, keys, openapi, post } from "./api.js";
import { badge, byId, element, figure, poll, show } from "./dom.js";
import { SchemaForm } from "./form.js";
import { asCurl, asPython } from "./snippets.js";

const LEADING = ["n", "temperature", "max_new_tokens", "verifier"];
const FOLDED = "seed top_p top_k repetition_penalty stop chat enable_thinking position final_norm truncate".split(" ");
const AT_FIRST = { n: 4, temperature: 0.8, max_new_tokens: 128 };
let form, offeredVerifiers, asking;

export function showPlayground(signal) {
  poll(signal, async () => {
    const [{ components }, { verifiers }] = await Promise.all([openapi(), getJson("info", signal)]);
    if (String(verifiers) === offeredVerifiers) return;
    offeredVerifiers = String(verifiers);
    const all = components.schemas.Parameters.properties;
    const properties = Object.fromEntries([...LEADING, ...FOLDED].map((name) => [name, all[name]]));
    properties.verifier = { enum: verifiers, description: verifiers.length ? "Marks the best." : "None trained yet." };
    const typed = form?.texts() ?? AT_FIRST;
    form = new SchemaForm({ properties }, components.schemas, LEADING);
    form.suggest(typed);
    byId("parameters").replaceChildren(form.node);
  });
}

const requestBody = () => ({ inputs: byId("prompt").value, parameters: form?.values() ?? AT_FIRST });

function answerCard(index) {
  const facts = element("div", { class: "row end facts" });
  const heading = element("div", { class: "row" }, element("h2", {}, `Answer ${index + 1}`), facts);
  const text = element("p", { class: "answer", dir: "auto" });
  return { node: element("li", { class: "card" }, heading, text), facts, text };
}

function finish(cards, reply) {
  const fact = (name, value) => element("span", { class: name }, `${name} `, element("b", {}, value));
  cards.forEach(({ node, facts, text }, row) => {
    const score = reply.score?.[row];
    const isBest = reply.best?.[0] === row && score !== null;
    node.classList.toggle("best", isBest);
    show(text, reply.generated[row]);
    show(
      facts,
      isBest && badge("best"),
      reply.score && fact("score", score?.toFixed(3) ?? "none"),
      fact("norm", Math.hypot(...reply.hidden[row]).toFixed(2)),
      fact("tokens", figure(reply.n_tokens[row])),
      reply.hit_cap[row] ? badge("cut off", "capped") : badge("complete"),
    );
  });
  show(byId("ask-warning"), reply.warning);
}

/** Returns the whole reply, which the last event carries. */
async function stream(body, cards, signal) {
  const response = await post("predict", { ...body, stream: true }, signal);
  cards.push(...Array.from({ length: body.parameters.n ?? 1 }, (_, index) => answerCard(index)));
  byId("answers").replaceChildren(...cards.map(({ node }) => node));
  for await (const event of events(response)) {
    if (event.error) throw new Error(event.error);
    if (event.hidden) return event;
    cards[event.index].text.append(event.token.text);
  }
  throw new Error("The connection closed before the answers were complete.");
}

async function ask(signal) {
  const cards = [];
  const started = performance.now();
  for (const id of ["ask-error", "ask-warning", "answers"]) show(byId(id));
  show(byId("ask-summary"), "Answering…");
  try {
    const reply = await stream(requestBody(), cards, signal);
    finish(cards, reply);
    const tokens = reply.n_tokens.reduce((sum, count) => sum + count);
    const seconds = ((performance.now() - started) / 1000).toFixed(1);
    const state = `${reply.hidden[0].length} values at layer ${reply.layer}`;
    show(byId("ask-summary"), `${figure(tokens)} tokens in ${seconds} s from ${reply.model}. Each state has ${state}.`);
  } catch (error) {
    for (const { facts } of cards) show(facts, badge("unfinished"));
    show(byId("ask-summary"), signal.aborted && "Stopped.");
    show(byId("ask-error"), !signal.aborted && error.message);
    form?.pointAt(error.message);
  }
}

byId("ask").onsubmit = async (event) => {
  event.preventDefault();
  if (asking) return;
  asking = new AbortController();
  show(byId("send"), "Stop");
  await ask(asking.signal);
  asking = null;
  show(byId("send"), "Ask");
};

byId("send").onclick = (event) => {
  if (!asking) return;
  event.preventDefault();
  asking.abort();
};

byId("ask").onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  byId("ask").requestSubmit();
};

function copy(write, button) {
  if (!byId("ask").reportValidity()) return;
  byId("snippet-field").hidden = false;
  byId("snippet").value = write(new URL(".", location).href.slice(0, -1), requestBody(), Boolean(keys.api));
  byId("snippet").select();
  // navigator.clipboard is missing over plain HTTP, which is how a team's server is often reached.
  const copied = document.execCommand("copy");
  show(byId("copied"), copied ? "Copied." : "Copy the selected text.");
  if (copied) button.focus();
}

byId("copy-curl").onclick = (event) => copy(asCurl, event.currentTarget);
byId("copy-python").onclick = (event) => copy(asPython, event.currentTarget);
byId("ask").oninput = () => (byId("snippet-field").hidden = true);
