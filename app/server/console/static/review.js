// Judging answers one at a time, to certify an accuracy or to audit it, and how that accuracy has gone.

import { getJson, json, post } from "./api.js";
import { historyChart } from "./chart.js";
import { action, badge, byId, counted, element, offer, percent, poll, show, tree } from "./dom.js";
import { names, refreshNames } from "./names.js";
import { afterTraffic, promoteButton, reviewHash, tryStep } from "./steps.js";

const MARKS = { "review-right": 1, "review-wrong": 0, "review-skip": "skip" };
const KEYS = { r: "review-right", w: "review-wrong", s: "review-skip", u: "review-undo" };
const TONES = { holds: "succeeded", broken: "failed", unknown: "" };
let open; // {name, accuracy, signal, now, labelled, changes, isBusy, hasNames}

export function showReview(signal, name, query) {
  const own = (open = { name, accuracy: query.get("accuracy") ?? "0.8", signal, labelled: [], changes: 0 });
  byId("review-accuracy").value = own.accuracy;
  for (const part of ["review-error", "review-message", "review-facts", "review-steps", "review-rising", "review-charts"]) show(byId(part));
  byId("review-item").hidden = byId("review-undo").hidden = byId("review-more").hidden = true;
  poll(signal, async () => {
    if (!own.hasNames || !name) await refreshNames(signal); // it walks the data directory
    own.hasNames = true;
    offer(byId("review-verifier"), names.verifiers.map((each) => [each, each]), own.now ? undefined : name || names.verifiers[0]);
    offer(byId("review-judge"), names.upstreams.map((each) => [each, each]), byId("review-judge").value || names.upstreams[0]);
    if (!name && names.verifiers.length) location.replace(reviewHash(names.verifiers[0], own.accuracy));
    if (!name) return show(byId("review-message"), "There is no verifier yet. Collect questions, and train one on them."), 3;
    await refresh(own);
    return 3;
  });
}

const route = ({ name, accuracy }, more) => `admin/review/${encodeURIComponent(name)}?${new URLSearchParams({ accuracy, limit: 1, ...more })}`;

/** The answer on the screen stays until it is judged, so that a key never lands on another. */
async function refresh(own) {
  const before = own.changes;
  const [now, history, about] = await Promise.all([
    getJson(route(own), own.signal),
    getJson(`admin/review/${encodeURIComponent(own.name)}/history`, own.signal),
    getJson(`admin/library/verifiers/${encodeURIComponent(own.name)}`, own.signal),
  ]);
  own.live = about.version;
  if (before === own.changes && !own.isBusy) render(own, own.now?.items.length && now.items.length ? { ...now, items: own.now.items } : now);
  const { share, usual, rising } = history.unfamiliar;
  show(byId("review-rising"), rising && `${percent(share)} of the latest questions are unlike those it was trained on; ${percent(usual)} is usual.`);
  const points = Object.entries(history.levels).find(([level]) => Number(level) === now.accuracy)?.[1];
  show(byId("review-charts"), points?.length && historyChart(points, now.accuracy));
}

function render(own, now) {
  if (own !== open) return;
  own.now = now;
  const { state, audit, items: [item] } = now;
  const isAudited = audit && (audit.labelled || now.withdrawn);
  show(byId("review-message"), now.message);
  show(
    byId("review-facts"),
    badge(now.withdrawn ? "withdrawn" : state.replaceAll("_", " "), now.withdrawn || state === "out_of_reach" ? "failed" : state === "on_offer" ? "succeeded" : "running"),
    element("span", {}, `version ${now.version}`),
    element("span", {}, counted(now.labelled, "label")),
    state === "labelling" && element("span", {}, `about ${now.needed} more`),
    isAudited && element("span", {}, `audit: ${audit.right} of ${audit.labelled} right `, badge(audit.state, TONES[audit.state])),
  );
  const waits = state === "on_offer" && own.live !== undefined && now.version !== own.live;
  show(
    byId("review-steps"),
    waits && promoteButton(own.name, now.version, byId("review-error"), () => refresh(own)),
    state === "on_offer" && !waits && tryStep(own.name, now.accuracy),
    ...(now.withdrawn || ["out_of_reach", "needs_questions"].includes(state) ? afterTraffic(own.name) : []),
  );
  byId("review-item").hidden = !item;
  byId("review-undo").hidden = !own.labelled.length;
  byId("review-finish").hidden = state !== "labelling" || now.coverage === null;
  byId("review-judging").hidden = !item || !names.upstreams.length;
  byId("review-more").hidden = false;
  if (now.coverage !== null) show(byId("review-finish"), `Certify now, answering about ${percent(now.coverage)}`);
  if (!item) return;
  const turns = Object.fromEntries((item.history ?? []).map(({ role, content }, place) => [`${place + 1}. ${role}`, content]));
  show(byId("review-question"), tree({ ...turns, ...item.fields, question: item.question }, String));
  show(byId("review-answer"), item.answer);
}

async function send(body, more) {
  const own = open;
  own.changes++;
  own.isBusy = true;
  try {
    const now = await json(await post(route(own, { version: own.now.version, ...more }), body, own.signal));
    return () => render(own, now);
  } finally {
    own.isBusy = false;
  }
}

const onClick = (id, work) => (byId(id).onclick = action(byId("review-error"), () => open.isBusy || work(open)));

for (const [id, mark] of Object.entries(MARKS)) {
  onClick(id, async ({ now, labelled }) => {
    const [{ answer_id }] = now.items;
    const showNext = await send({ labels: { [answer_id]: mark } });
    labelled.push(answer_id);
    showNext();
  });
}
onClick("review-undo", async ({ labelled }) => {
  const showNext = await send({ labels: { [labelled.at(-1)]: null } });
  labelled.pop();
  showNext();
});
onClick("review-finish", async () => (await send({ finish: true }))());
onClick("review-ask-judge", async (own) => {
  do (await send({ judge: byId("review-judge").value }, { limit: 10 }))();
  while (own === open && !own.signal.aborted && own.now.state === "labelling");
});

addEventListener("keydown", (event) => {
  const button = byId(KEYS[event.key.toLowerCase()]);
  const isTyping = event.target.matches("input, select, textarea") || event.ctrlKey || event.metaKey || event.altKey;
  if (button?.checkVisibility() && !isTyping && !event.repeat && !byId("confirm").open) button.click();
});

byId("review-verifier").onchange = () => byId("review-choice").requestSubmit();
byId("review-choice").onsubmit = (event) => {
  event.preventDefault();
  location.hash = reviewHash(byId("review-verifier").value, byId("review-accuracy").value);
};
