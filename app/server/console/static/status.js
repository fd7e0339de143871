// The model from /info, and the load from /metrics.

import { getJson, getText } from "./api.js";
import { byId, element, figure, poll, show, tree } from "./dom.js";

/** The samples that have no labels, by name, summed over replicas. */
function parseMetrics(text) {
  const totals = {};
  for (const [, name, value] of text.matchAll(/^lasttoken_(\w+)(?:\{replica="\d+"\})? (\S+)$/gm)) {
    totals[name] = (totals[name] ?? 0) + Number(value);
  }
  return totals;
}

function gauge(name, value, note) {
  const shown = element("dd", {}, element("b", {}, value), element("small", {}, note));
  return element("div", { class: "card gauge" }, element("dt", {}, name), shown);
}

function gauges(now, before) {
  // A restart sets totals back.
  const gained = (name) => Math.max(0, now[`${name}_total`] - before[`${name}_total`]);
  const rate = (name) => (before ? figure(Math.round(gained(name) / (now.seconds - before.seconds))) : "…");
  const kvShare = now.kv_capacity_tokens ? now.kv_used_tokens / now.kv_capacity_tokens : 0;
  return [
    gauge("Generated", rate("generated_tokens"), `tokens a second; ${figure(now.generated_tokens_total)} in all`),
    gauge("Read", rate("prompt_tokens"), `tokens a second; ${figure(now.prompt_tokens_total)} in all`),
    gauge("Running", figure(now.running), "sequences in the batch"),
    gauge("Queue", figure(now.waiting), `sequences waiting; ${figure(now.open_requests)} requests open`),
    gauge("KV memory", `${Math.round(100 * kvShare)}%`, `of ${figure(now.kv_capacity_tokens)} tokens`),
  ];
}

export function showStatus(signal) {
  let before = null;
  poll(signal, async () => {
    await getJson("health", signal);
    const { limits, ...model } = await getJson("info", signal);
    show(byId("model"), tree(model));
    show(byId("limits"), tree(limits));
    const now = { ...parseMetrics(await getText("metrics", signal)), seconds: performance.now() / 1000 };
    show(byId("gauges"), ...gauges(now, before));
    before = now;
    return 2;
  });
}
