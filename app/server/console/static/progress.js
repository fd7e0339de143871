// How far a job is, for the list and for its own page.

import { figure, size } from "./dom.js";

export const isActive = (job) => ["queued", "running"].includes(job.state);
export const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

function duration(seconds) {
  if (seconds < 100) return `${Math.ceil(seconds)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function amount({ state, progress: { done, total, unit, rate, seconds_left } }) {
  if (!unit) return { queued: "Waiting for its turn", running: "Starting" }[state] ?? "No progress reported";
  const withUnit = (count) => (unit === "bytes" ? size(count) : `${figure(count)} ${unit}`);
  const parts = [total === null ? withUnit(done) : `${(unit === "bytes" ? size : figure)(done)} of ${withUnit(total)}`];
  if (state === "running" && rate) parts.push(`${withUnit(rate)} a second`);
  if (state === "running" && seconds_left) parts.push(`${duration(seconds_left)} left`);
  return parts.join(" · ");
}

export function moveBar(bar, { state, progress: { done, total } }) {
  if (state === "running" && !total) bar.removeAttribute("value");
  else bar.value = state === "succeeded" ? 1 : total ? done / total : 0;
}
