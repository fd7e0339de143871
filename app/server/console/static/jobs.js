// The list of jobs, beside the form that starts one.

import { getJson } from "./api.js";
import { action, badge, byId, element, poll, show, when } from "./dom.js";
import { amount, isActive, jobName, moveBar } from "./progress.js";
import { showStart } from "./start.js";
import { placeUpload } from "./upload.js";

const PAGE = 20;
let rows = new Map();
let offset = 0;

export function showJobs(signal) {
  offset = 0;
  placeUpload(byId("jobs-upload"));
  showStart(signal);
  poll(signal, () => refreshList(signal));
}

function jobRow({ id, kind, settings, created_at }) {
  const link = element("a", { href: `#jobs/${id}` }, `${kind} ${jobName({ kind, settings })}`);
  const [state, done] = [element("span", { class: "row end" }), element("span")];
  const bar = element("progress", { "aria-label": "Progress" });
  const below = element("div", { class: "row muted" }, done, element("span", { class: "end" }, `${id} · ${when(created_at)}`));
  const node = element("li", {}, element("div", { class: "row" }, link, state), bar, below);
  function update(job) {
    show(state, job.output_state && badge(job.output_state), badge(job.state));
    show(done, amount(job));
    moveBar(bar, job);
    bar.hidden = job.state !== "running";
  }
  return { node, update };
}

async function refreshList(signal) {
  const asked = offset;
  const { jobs } = await getJson(`admin/jobs?limit=${PAGE + 1}&offset=${asked}`, signal);
  if (asked !== offset) return 1;
  const hasOlder = jobs.splice(PAGE).length > 0;
  const shown = rows;
  rows = new Map(jobs.map((job) => [job.id, shown.get(job.id) ?? jobRow(job)]));
  // Rows that stay are not moved, which would take the keyboard's focus away.
  for (const [id, { node }] of shown) if (!rows.has(id)) node.remove();
  jobs.forEach((job, place) => {
    const { node, update } = rows.get(job.id);
    if (!node.isConnected) byId("job-list").insertBefore(node, byId("job-list").children[place] ?? null);
    update(job);
  });
  byId("no-jobs").hidden = jobs.length > 0;
  byId("pages").hidden = !offset && !hasOlder;
  byId("newer").disabled = !offset;
  byId("older").disabled = !hasOlder;
  return jobs.some(isActive) ? 1 : 5;
}

function turnPage(by) {
  offset = Math.max(offset + by * PAGE, 0);
  return refreshList();
}

byId("newer").onclick = action(byId("trouble"), () => turnPage(-1));
byId("older").onclick = action(byId("trouble"), () => turnPage(1));
