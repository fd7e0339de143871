// A form for each kind of job.

import { getJson, json, openapi, post } from "./api.js";
import { action, byId, element, poll, show } from "./dom.js";
import { draft, keepDraft } from "./drafts.js";
import { SchemaForm } from "./form.js";
import { fillLists, refreshNames } from "./names.js";
import { takeHanded } from "./steps.js";

const OPTIONAL_IN_VIEW = 2;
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
  poll(signal, async () => (await refreshNames(signal), 5));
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
  form.clearRefusals();
  byId("settings").replaceChildren(form.node);
  fillLists();
}

/** A job's copy takes the whole form. Any other step leaves what was typed in the other fields. */
function fillIn({ kind, settings, isCopy }) {
  const { form, usual } = kinds.get(kind);
  if (isCopy) form.load({ ...usual, ...settings, ...FOR_ONE_JOB });
  else form.suggest(settings);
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

byId("kind").onchange = showKind;
byId("start").oninput = remember;

byId("start").onsubmit = action(byId("start-error"), async () => {
  const kind = byId("kind").value;
  const { form } = kinds.get(kind);
  form.clearRefusals();
  const response = await post(`admin/jobs/${kind}`, form.values()).catch((error) => {
    form.pointAt(error);
    throw error;
  });
  location.hash = `jobs/${(await json(response)).id}`;
});
