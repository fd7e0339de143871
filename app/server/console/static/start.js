// A form for each kind of job.

import { getJson, json, openapi, post } from "./api.js";
import { action, byId, element, poll, show } from "./dom.js";
import { draft, keepDraft } from "./drafts.js";
import { SchemaForm } from "./form.js";
import { takeHanded } from "./steps.js";

const OPTIONAL_IN_VIEW = 2;
const MOST_OFFERED = 500;
// Leave to replace something is given for one job, and is never remembered or copied.
const FOR_ONE_JOB = { overwrite: undefined };
const kinds = new Map();

export function showStart(signal) {
  const handed = takeHanded();
  poll(signal, async () => {
    if (!kinds.size) await loadKinds(signal);
    for (const { form } of kinds.values()) form.suggest(FOR_ONE_JOB);
    if (handed) fillIn(handed);
  });
  poll(signal, () => offerPaths(signal));
}

/** Unless a kind names them, it declares its required settings first, and then those most worth a look. */
function leadingSettings({ properties, required = [], leading }) {
  const names = Object.keys(properties);
  const next = names.indexOf(required.at(-1)) + 1;
  return leading ?? [...required, ...names.slice(next, next + OPTIONAL_IN_VIEW)];
}

async function loadKinds(signal) {
  const [{ paths, components }, info] = await Promise.all([openapi(), getJson("info", signal).catch(() => null)]);
  for (const [path, { post: operation }] of Object.entries(paths)) {
    const name = path.match(/^\/admin\/jobs\/([\w-]+)$/)?.[1];
    if (!name || kinds.has(name)) continue;
    const { schema } = operation.requestBody.content["application/json"];
    const [form, usual] = [new SchemaForm(schema, components.schemas, leadingSettings(schema)), { model_id: info?.model }];
    form.load({ ...usual, ...draft(name) });
    kinds.set(name, { form, usual, summary: operation.description });
    byId("kind").append(element("option", {}, name));
  }
  byId("kind").value = kinds.has(draft("kind")) ? draft("kind") : "collect";
  showKind();
}

function showKind() {
  const { form, summary } = kinds.get(byId("kind").value);
  show(byId("kind-summary"), summary);
  show(byId("start-error"));
  form.reveal();
  byId("settings").replaceChildren(form.node);
}

function fillIn({ kind, settings }) {
  const { form, usual } = kinds.get(kind);
  form.load({ ...usual, ...settings, ...FOR_ONE_JOB });
  byId("kind").value = kind;
  showKind();
  remember();
  (byId("settings").querySelector(":invalid") ?? byId("kind")).focus({ preventScroll: true });
  byId("start").scrollIntoView();
}

function remember() {
  const kind = byId("kind").value;
  keepDraft("kind", kind);
  keepDraft(kind, { ...kinds.get(kind).form.values(), ...FOR_ONE_JOB });
}

export async function offerPaths(signal) {
  const { files, stores } = await getJson(`admin/library?limit=${MOST_OFFERED}`, signal);
  show(byId("paths"), ...[...stores, ...files].map(({ name }) => element("option", { value: name })));
}

byId("kind").onchange = showKind;
byId("start").oninput = remember;

byId("start").onsubmit = action(byId("start-error"), async () => {
  const kind = byId("kind").value;
  const { form } = kinds.get(kind);
  const response = await post(`admin/jobs/${kind}`, form.values()).catch((error) => {
    form.pointAt(error.message);
    throw error;
  });
  location.hash = `jobs/${(await json(response)).id}`;
});
