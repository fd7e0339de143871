// How far a job is, for the list and for its own page.

import { figure, size } from "./dom.js";

export const isActive = (job) => ["queued", "running"].includes(job.state);

/** What a job writes, or else reads. */
export function jobName({ kind, settings }) {
  if (settings.preview) return `preview of ${settings.input_file ?? settings.dataset}`;
  if (kind === "evaluate-verifier") return `${[settings.verifiers].flat().join(", ")} on ${settings.store}`;
  return String(settings.name ?? settings.output ?? settings.output_prefix ?? settings.input_file ?? "");
}

/** Coarse, so that it does not flicker. */
function duration(seconds) {
  if (seconds < 55) return `${10 * Math.ceil(seconds / 10)} s`;
  return seconds < 6000 ? `${Math.max(1, Math.round(seconds / 60))} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function amount({ state, progress: { done, total, unit, rate, seconds_left } }) {
  if (!unit) return { queued: "Waiting for its turn", running: "Starting" }[state] ?? "";
  const withUnit = (count) => (unit === "bytes" ? size(count) : `${figure(count)} ${unit}`);
  const parts = [total === null ? withUnit(done) : `${(unit === "bytes" ? size : figure)(done)} of ${withUnit(total)}`];
  if (state === "running" && rate) parts.push(`${withUnit(Number(rate.toPrecision(2)))} a second`);
  if (state === "running" && seconds_left) parts.push(`about ${duration(seconds_left)} left`);
  return parts.join(" · ");
}

export function moveBar(bar, { state, progress: { done, total } }) {
  if (state === "running" && !total) bar.removeAttribute("value");
  else bar.value = state === "succeeded" ? 1 : total ? done / total : 0;
}
