// One job: its progress, losses, report and log, and what can be done with it.

import { fileRoute, getJson, getText, post, request } from "./api.js";
import { lossCharts } from "./chart.js";
import { action, badge, byId, element, poll, show, tree } from "./dom.js";
import { amount, isActive, moveBar, when } from "./progress.js";

const BUTTONS = ["cancel", "resume", "open-report", "download"];
let job, refresh;

export function showJob(signal, id) {
  show(byId("job-title"), `Job ${id}`);
  for (const part of ["job-state", "action-error", "full-report", "log"]) show(byId(part));
  for (const part of [...BUTTONS, "job-body", "full-report"]) byId(part).hidden = true;
  let latest = 0;
  refresh = async () => {
    const turn = ++latest;
    const found = await getJson(`admin/jobs/${id}`, signal);
    const log = await getText(`admin/jobs/${id}/logs`, signal); // second, so an ended job's log is whole
    if (turn !== latest) return 1;
    job = found;
    render();
    showLog(log);
    return job.state === "succeeded" ? undefined : isActive(job) ? 1 : 3;
  };
  poll(signal, refresh);
}

/** The file that says more than the job's own summary. */
function reportFile() {
  if (job.kind === "train-inverter" && job.outputs.length) return `${job.outputs[0]}/report.json`;
  return job.outputs.find((path) => path.endsWith("/report.html"));
}

function render() {
  const { state, status, settings, outputs } = job;
  const focused = document.activeElement;
  byId("job-body").hidden = false;
  byId("cancel").hidden = !isActive(job);
  byId("resume").hidden = !["failed", "cancelled"].includes(state);
  byId("open-report").hidden = !reportFile();
  byId("download").hidden = state !== "succeeded";
  if (focused.hidden) byId("job-title").focus({ preventScroll: true });

  show(byId("job-title"), job.kind, " ", element("span", { class: "muted" }, job.id));
  show(byId("job-state"), badge(state));
  show(byId("job-error"), job.error);
  show(byId("job-alerts"), status.alerts?.join("\n"));
  show(byId("job-amount"), amount(job));
  moveBar(byId("job-progress"), job);
  byId("losses").hidden = !status.curves;
  if (status.curves) show(byId("charts"), ...lossCharts(status.curves));
  byId("result").hidden = !job.report;
  show(byId("report"), tree(job.report));
  const times = { created: when(job.created_at), ...(job.finished_at && { finished: when(job.finished_at) }) };
  show(byId("job-details"), tree({ ...times, outputs, settings }, String));
}

function showLog(text) {
  const log = byId("log");
  const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  show(log, text || "Nothing yet.");
  if (isFollowing) log.scrollTop = log.scrollHeight;
}

/** The frame runs no script and loads nothing, whatever the file holds. */
function framed(page) {
  const frame = element("iframe", { src: "console/report.html", sandbox: "allow-same-origin", title: "Full report" });
  frame.onload = () => (frame.contentDocument.documentElement.innerHTML = page);
  return frame;
}

const onClick = (id, work) => (byId(id).onclick = action(byId("action-error"), work));

for (const verb of ["cancel", "resume"]) {
  onClick(verb, async () => {
    const again = refresh;
    await post(`admin/jobs/${job.id}/${verb}`);
    if (again === refresh) await refresh();
  });
}

onClick("open-report", async () => {
  const [file, opened] = [reportFile(), refresh];
  const text = await getText(fileRoute(file));
  if (opened !== refresh) return;
  const contents = file.endsWith(".html") ? framed(text) : tree(JSON.parse(text));
  byId("full-report").replaceChildren(element("h2", {}, "Full report"), contents);
  byId("full-report").hidden = false;
  byId("full-report").focus();
});

// A plain link could not carry the key.
onClick("download", async () => {
  const { id, kind } = job;
  const href = URL.createObjectURL(await (await request(`admin/jobs/${id}/download`)).blob());
  element("a", { href, download: `${kind}-${id}.zip` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
});
