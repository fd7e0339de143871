// The model from /info, and the load from /metrics.

import { getJson, getText } from "./api.js";
import { byId, element, figure, poll, show, tree } from "./dom.js";

/** The samples that have no labels, by name. */
function parseMetrics(text) {
  const samples = [...text.matchAll(/^(?:lasttoken_)?(\w+) (\S+)$/gm)];
  return Object.fromEntries(samples.map(([, name, value]) => [name, Number(value)]));
}

function gauge(name, value, note) {
  const shown = element("dd", {}, element("b", {}, value), element("small", {}, note));
  return element("div", { class: "card gauge" }, element("dt", {}, name), shown);
}

function gauges(now, before) {
  const gained = (name) => now[`${name}_total`] - before[`${name}_total`];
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
  // Totals compare only within one process: a server can restart, and replicas take turns to answer.
  const readings = new Map();
  poll(signal, async () => {
    await getJson("health", signal);
    if (!readings.size) {
      const { limits, ...model } = await getJson("info", signal);
      show(byId("model"), tree(model));
      show(byId("limits"), tree(limits));
    }
    const now = { ...parseMetrics(await getText("metrics", signal)), seconds: performance.now() / 1000 };
    const before = readings.get(now.process_start_time_seconds);
    readings.set(now.process_start_time_seconds, now);
    show(byId("gauges"), ...gauges(now, before));
    return 2;
  });
}
