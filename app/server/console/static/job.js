// One job: its progress, losses, report and log, and what can be done with it.

import { fileRoute, getBlob, getJson, getText, libraryRoute, post, request, upload } from "./api.js";
import { lossCharts } from "./chart.js";
import { action, badge, byId, confirmed, element, framed, poll, save, show, tree, when } from "./dom.js";
import { amount, isActive, jobName, moveBar } from "./progress.js";
import { afterJob } from "./steps.js";

const BUTTONS = ["cancel", "resume", "open-report", "download", "delete-job"];
let job, refresh, shownState;

export function showJob(signal, id) {
  show(byId("job-title"), `Job ${id}`);
  for (const part of ["job-state", "action-error", "full-report", "log", "job-steps"]) show(byId(part));
  for (const part of [...BUTTONS, "job-body", "full-report"]) byId(part).hidden = true;
  byId("mend").reset();
  shownState = undefined;
  let [latest, shown] = [0, 0];
  refresh = async () => {
    const turn = ++latest;
    const found = await getJson(`admin/jobs/${id}`, signal);
    const log = await getText(`admin/jobs/${id}/logs`, signal); // second, so an ended job's log is whole
    if (turn < shown) return 1;
    shown = turn;
    job = found;
    render();
    showLog(log);
    return isActive(job) ? 1 : 3; // an ended job may be resumed, or have its output replaced
  };
  poll(signal, refresh);
}

/** The file that says more than the job's own summary. */
function reportFile() {
  if (job.output_notice) return undefined;
  if (job.kind === "train-inverter" && job.outputs.length) return `${job.outputs[0]}/report.json`;
  return job.outputs.find((path) => path.endsWith("/report.html"));
}

/** The uploaded file that the job's error is about. */
function fileAtFault() {
  const { input_file, labels_file, references_file } = job.settings;
  return [input_file, labels_file, references_file].find((name) => name && job.error?.includes(`${name},`));
}

function notice({ output_notice, replaced_by }) {
  if (!output_notice) return [];
  if (!replaced_by) return [`${output_notice}.`];
  const link = element("a", { href: `#jobs/${replaced_by}` }, replaced_by);
  return [output_notice.slice(0, -replaced_by.length), link, "."];
}

function previewed({ prompt, ...others }) {
  const text = element("pre", { class: "code block", dir: "auto" }, prompt);
  return element("li", { class: "stack" }, text, tree(others, String));
}

function render() {
  const { state, status, settings, outputs } = job;
  const focused = document.activeElement;
  byId("job-body").hidden = false;
  byId("cancel").hidden = !isActive(job);
  byId("resume").hidden = !job.resumable;
  byId("delete-job").hidden = isActive(job);
  byId("mend").hidden = !(job.resumable && fileAtFault());
  show(byId("mend-label"), `A mended ${fileAtFault()}`);
  byId("open-report").hidden = !reportFile();
  byId("download").hidden = state !== "succeeded" || !outputs.length || Boolean(job.output_notice);
  if (job.output_notice) byId("full-report").hidden = true;
  if (!focused.checkVisibility()) byId("job-title").focus({ preventScroll: true });

  show(byId("job-title"), `${job.kind} ${jobName(job)}`);
  document.title = `${byId("job-title").textContent} · lasttoken`;
  show(byId("job-notice"), ...notice(job));
  show(byId("job-steps"), ...afterJob(job));
  const { verdict, findings = [], next_step, alerts = [], preview = [], warnings = status.warnings, ...report } = job.report ?? {};
  show(byId("job-verdict"), verdict);
  show(byId("job-findings"), ...findings.map((finding) => element("li", {}, finding)));
  show(byId("job-next"), next_step && `Next: ${next_step}`);
  show(byId("preview-rows"), ...preview.map(previewed));
  byId("preview").hidden = !preview.length;
  byId("job-pace").hidden = !isActive(job) && (state === "succeeded" || !job.progress.unit);
  show(byId("job-size"), status.size);
  show(byId("job-state"), badge(state));
  show(byId("job-error"), job.error);
  show(byId("job-alerts"), [...alerts, ...(warnings ?? [])].join("\n"));
  show(byId("job-amount"), amount(job));
  moveBar(byId("job-progress"), job);
  byId("losses").hidden = !status.curves;
  if (status.curves) show(byId("charts"), ...lossCharts(status.curves));
  // Several networks compete, so what the last one showed is not the result's. It folds away when there is one.
  if (state !== shownState) byId("losses").open = state !== "succeeded";
  shownState = state;
  show(byId("losses-title"), status.network ? `Losses of the last network trained: ${status.network}` : "Losses");
  show(byId("training-alerts"), (status.alerts ?? []).join("\n"));
  byId("result").hidden = !job.report;
  show(byId("report"), tree(report));
  const times = { created: when(job.created_at), ...(job.finished_at && { finished: when(job.finished_at) }) };
  show(byId("job-details"), tree({ id: job.id, ...times, outputs, settings }, String));
}

function showLog(text) {
  const log = byId("log");
  const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  show(log, text || "Nothing yet.");
  if (isFollowing) log.scrollTop = log.scrollHeight;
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
  const opened = refresh;
  await refresh(); // the file may be another job's by now
  const file = opened === refresh && reportFile();
  if (!file) return;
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
  save(await getBlob(`admin/jobs/${id}/download`), `${kind}-${id}.zip`);
});

onClick("delete-job", async () => {
  const { id, kind } = job;
  if (!(await confirmed(`Delete the job ${kind} ${jobName(job)}?`, "Its log goes with it. Its outputs stay."))) return;
  await request(`admin/jobs/${id}`, { method: "DELETE" });
  location.hash = "jobs";
});

byId("mend").onsubmit = action(byId("action-error"), async () => {
  const [{ id, settings }, again, [file]] = [job, refresh, byId("mended").files];
  const setting = Object.keys(settings).find((name) => name.endsWith("_file") && settings[name] === fileAtFault());
  // Under a new name, so that a refusal leaves the stored file as it was.
  const { name } = await upload(`mended/${id}-${Date.now()}/${file.name}`, file, false);
  await post(`admin/jobs/${id}/resume`, { [setting]: name }).catch(async (error) => {
    if (error.status) await request(libraryRoute("files", name.slice(0, name.lastIndexOf("/"))), { method: "DELETE" });
    throw error;
  });
  byId("mend").reset();
  if (again === refresh) await refresh();
});
