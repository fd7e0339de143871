// Uploads, a form for each kind of job, and the list of jobs.

import { getJson, openapi, post, upload } from "./api.js";
import { action, badge, byId, element, poll, show, size } from "./dom.js";
import { SchemaForm } from "./form.js";
import { amount, isActive, moveBar, when } from "./progress.js";

const PAGE = 20;
const OPTIONAL_IN_VIEW = 2;
const kinds = new Map();
const knownPaths = new Set();
let rows = new Map();
let offset = 0;

export function showJobs(signal) {
  if (!kinds.size) poll(signal, () => loadKinds(signal));
  poll(signal, () => refreshList(signal));
}

/** A kind declares its required settings first, and then those most worth a look. */
function leadingSettings({ properties, required = [], leading }) {
  if (leading) return leading;
  const names = Object.keys(properties);
  const next = names.indexOf(required.at(-1)) + 1;
  return [...required, ...names.slice(next, next + OPTIONAL_IN_VIEW)];
}

async function loadKinds(signal) {
  const [{ paths, components }, info] = await Promise.all([openapi(), getJson("info", signal).catch(() => null)]);
  for (const [path, { post: operation }] of Object.entries(paths)) {
    const name = path.match(/^\/admin\/jobs\/([\w-]+)$/)?.[1];
    if (!name || kinds.has(name)) continue;
    const { schema } = operation.requestBody.content["application/json"];
    const form = new SchemaForm(schema, components.schemas, leadingSettings(schema));
    if (info) form.suggest({ model_id: info.model });
    kinds.set(name, { form, summary: operation.description });
    byId("kind").append(element("option", {}, name));
  }
  showKind();
}

function showKind() {
  const { form, summary } = kinds.get(byId("kind").value);
  show(byId("kind-summary"), summary);
  show(byId("start-error"));
  byId("settings").replaceChildren(form.node);
}

function offerPath(path) {
  if (!knownPaths.has(path)) byId("paths").append(element("option", { value: path }));
  knownPaths.add(path);
}

function jobRow({ id, kind, created_at }) {
  const link = element("a", { href: `#jobs/${id}` }, kind, " ", element("span", { class: "muted" }, id));
  const [state, done] = [element("span", { class: "end" }), element("span")];
  const bar = element("progress", { "aria-label": "Progress" });
  const below = element("div", { class: "row muted" }, done, element("span", { class: "end" }, when(created_at)));
  const node = element("li", {}, element("div", { class: "row" }, link, state), bar, below);
  function update(job) {
    show(state, badge(job.state));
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
    if (job.outputs.length === 1) offerPath(job.outputs[0]);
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

byId("newer").onclick = action(byId("outage"), () => turnPage(-1));
byId("older").onclick = action(byId("outage"), () => turnPage(1));
byId("kind").onchange = showKind;

byId("start").onsubmit = action(byId("start-error"), async () => {
  const kind = byId("kind").value;
  const { form } = kinds.get(kind);
  const response = await post(`admin/jobs/${kind}`, form.values()).catch((error) => {
    form.pointAt(error.message);
    throw error;
  });
  offset = 0;
  location.hash = `jobs/${(await response.json()).id}`;
});

byId("upload").onsubmit = action(byId("upload-error"), async () => {
  const [folder, bar] = [byId("folder").value.trim().replace(/\/+$/, ""), byId("upload-progress")];
  const failures = [];
  bar.hidden = false;
  for (const file of [...byId("files").files]) {
    const name = folder ? `${folder}/${file.name}` : file.name;
    try {
      const stored = await upload(name, file, byId("replace").checked, (share) => (bar.value = share));
      byId("uploaded").append(element("li", {}, `Stored ${stored.name} (${size(stored.bytes)})`));
      [stored.name, folder].filter(Boolean).forEach(offerPath);
    } catch (error) {
      failures.push(error.message.replace("add ?overwrite=true", "tick “Replace existing files”"));
    }
  }
  bar.hidden = true;
  if (failures.length) throw new Error(failures.join("\n"));
  byId("files").value = "";
});
