// Asks the model, and shows its answers as they stream.

import { Outage, events, getJson, json, keys, post } from "./api.js";
import { showDecision } from "./decision.js";
import { badge, byId, counted, element, fact, figure, poll, show, showError } from "./dom.js";
import { form, loadQuestion, requestBody } from "./question.js";
import { asCurl, asPython } from "./snippets.js";
import { takeHanded } from "./steps.js";

let asking;
let isRecorded = false;

export function showPlayground(signal) {
  let wanted = takeHanded();
  poll(signal, async () => {
    const traffic = await getJson("admin/traffic", signal).catch(() => ({}));
    isRecorded = traffic.record || traffic.record_plain;
    await loadQuestion(signal, wanted);
    wanted = undefined;
    return 3; // a job may bring a new verifier
  });
}

function answerCard(title) {
  const facts = element("div", { class: "row end facts" });
  const heading = element("div", { class: "row" }, element("h2", {}, title), facts);
  const text = element("p", { class: "answer", dir: "auto" });
  return { node: element("li", { class: "card" }, heading, text), facts, text };
}

function showCards(cards, titles) {
  cards.push(...titles.map(answerCard));
  byId("answers").replaceChildren(...cards.map(({ node }) => node));
  bringIntoView();
}

function bringIntoView() {
  const { top } = byId("results").getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) byId("results").scrollIntoView();
}

/** Coloured by the verifier's score so far, which its tooltip gives too. */
function token(text, score) {
  if (typeof score !== "number") return text;
  const span = element("span", { class: "token", title: `score ${score.toFixed(3)}` }, text);
  span.style.setProperty("--score", score);
  return span;
}

/** A probe for classes gives a probability for each. */
function scoreFact(score) {
  if (typeof score === "number") return fact("score", score.toFixed(3));
  const [name, share] = Object.entries(score).reduce((best, each) => (each[1] > best[1] ? each : best));
  return fact("class", `${name} ${share.toFixed(3)}`);
}

function finish(cards, reply, body) {
  show(byId("ask-warning"), reply.warning);
  if (reply.reason) return showDecision(cards[0], reply, body, isRecorded);
  cards.forEach(({ node, facts, text }, row) => {
    const score = reply.score?.[row] ?? null;
    const isBest = cards.length > 1 && reply.best?.[0] === row && score !== null;
    const whole = reply.generated?.[row] ?? (typeof body.inputs === "string" ? body.inputs : JSON.stringify(body.inputs));
    node.classList.toggle("best", isBest);
    if (text.textContent !== whole) show(text, whole);
    show(
      facts,
      isBest && badge("best"),
      score !== null && scoreFact(score),
      reply.unfamiliar?.[row] && badge("unfamiliar", "capped"),
      fact("norm", Math.hypot(...[reply.hidden[row]].flat(2).slice(-width(reply))).toFixed(2)),
      fact("tokens", figure(reply.n_tokens[row])),
      reply.hit_cap[row] ? badge(reply.finish_reason?.[row] === "pruned" ? "pruned" : "cut off", "capped") : badge("complete"),
    );
    if (reply.score && score === null && reply.hit_cap[row]) {
      const limit = reply.generated ? "max_new_tokens" : "max_length";
      node.append(element("small", {}, `No score: it was cut off, and a verifier judges only what has ended. Raise ${limit}.`));
    }
  });
}

/** With position all, a row has a vector for each token. */
const width = ({ hidden: [first] }) => (Array.isArray(first[0]) ? first[0] : first).length;

/** Returns the whole reply, which a stream's last event carries. */
async function send(body, cards, signal) {
  const { mode, n = 1 } = body.parameters;
  const response = await post("predict", { ...body, stream: !mode }, signal);
  if (mode) {
    const reply = await json(response);
    showCards(cards, [mode === "embed" ? "Text" : "Answer"]);
    return reply;
  }
  showCards(cards, Array.from({ length: n }, (_, index) => `Answer ${index + 1}`));
  for await (const event of events(response)) {
    if (event.error) throw event.error_type === "unavailable" ? new Outage(event.error) : new Error(event.error);
    if (event.token?.text) cards[event.index].text.append(token(event.token.text, event.token_score));
    if (event.hidden) return event;
  }
  throw new Outage();
}

async function ask(signal) {
  const [cards, body, started] = [[], requestBody(), performance.now()];
  for (const id of ["ask-error", "ask-warning", "answers"]) show(byId(id));
  form?.clearRefusals();
  show(byId("ask-summary"), "Answering…");
  try {
    const reply = await send(body, cards, signal);
    finish(cards, reply, body);
    const tokens = counted((reply.tokens_spent ?? reply.n_tokens).reduce((sum, count) => sum + count), "token");
    const seconds = ((performance.now() - started) / 1000).toFixed(1);
    const state = `${width(reply)} values at layer ${reply.layer}`;
    const legend = reply.token_scores && " A token's colour is the score so far: red is low, and green is high.";
    show(byId("ask-summary"), `${tokens} in ${seconds} s from ${reply.model}. Each state has ${state}.`, legend);
  } catch (error) {
    for (const { facts } of cards) show(facts, badge("unfinished"));
    show(byId("ask-summary"), signal.aborted && "Stopped.");
    form?.pointAt(error);
    showError(byId("ask-error"), error);
  }
}

byId("ask").onsubmit = async (event) => {
  event.preventDefault();
  if (asking) return;
  asking = new AbortController();
  [byId("stop").hidden, byId("send").ariaDisabled] = [false, true];
  await ask(asking.signal);
  asking = null;
  if (document.activeElement === byId("stop")) byId("send").focus({ preventScroll: true });
  [byId("stop").hidden, byId("send").ariaDisabled] = [true, null];
};

// A double click is one request, even if the answer comes between its two halves.
byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
byId("stop").addEventListener("click", (event) => event.detail > 1 || asking?.abort());

byId("ask").onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  if (!event.repeat) byId("ask").requestSubmit();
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
