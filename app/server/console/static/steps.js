// What comes next after a file, a store, a verifier or a job.

import { json, libraryRoute, post } from "./api.js";
import { action, confirmed, element, percent, show } from "./dom.js";

const TABLE = /\.(jsonl?|ndjson|csv|tsv|parquet|xls[xm])(\.(gz|zstd?))?$/i;
const TEXT = /\.(txt|md)(\.(gz|zstd?))?$/i;
// Collect takes one source, so a step that names one clears the others.
const NO_SOURCE = { input_file: null, dataset: null, traffic: null, traffic_of: null, traffic_days: null, preview: null };
let handed;

export const libraryHash = (kind, name) => `#library/${kind}/${encodeURIComponent(name)}`;

export const reviewHash = (name, accuracy = 0.8) => `#review/${encodeURIComponent(name)}?${new URLSearchParams({ accuracy })}`;

/** What the step that led to this view has brought along, once. */
export function takeHanded() {
  const taken = handed;
  handed = undefined;
  return taken;
}

function step(label, hash, brings) {
  const button = element("button", { type: "button", class: "step" }, label);
  button.onclick = () => {
    handed = brings;
    if (location.hash === hash) dispatchEvent(new HashChangeEvent("hashchange"));
    else location.hash = hash;
  };
  return button;
}

export const jobStep = (label, kind, settings, isCopy) => step(label, "#jobs", { kind, settings, isCopy });
export const tryStep = (verifier, accuracy) => step(`Try ${verifier} in the playground`, "#playground", { verifier, accuracy });

export function promoteButton(name, version, errorBox, then) {
  const button = element("button", { type: "button", class: "step" }, `Promote version ${version}`);
  button.onclick = action(errorBox, async () => {
    const consequence = "Requests go to it from now on. A level in use that it lacks abstains until a review certifies it. You can go back.";
    if (!(await confirmed(`Serve version ${version} of ${name}?`, consequence, "Promote"))) return;
    const { withdrawn } = await json(await post(`${libraryRoute("verifiers", name)}/promote`, { version }));
    await then();
    show(errorBox, withdrawn.length && `Version ${version} is live, and abstains at ${withdrawn.map(percent).join(", ")} until that is reviewed.`);
  });
  return button;
}

const stem = (path) => path.replace(/\/+$/, "").split("/").pop().replace(TABLE, "").replace(TEXT, "");
const asName = (path) => stem(path).replace(/[^\w.-]+/g, "-").replace(/^[^a-z\d]+/i, "").slice(0, 64) || "verifier";

export function afterFile(name) {
  if (TABLE.test(name)) return [jobStep(`Collect from ${name}`, "collect", { ...NO_SOURCE, input_file: name, output: stem(name) })];
  if (TEXT.test(name)) return [jobStep(`Tokenize ${name}`, "tokenize", { input_file: name, output_prefix: stem(name) })];
  return name.endsWith(".pt") ? [afterBooks(name)] : [];
}

const afterBooks = (name) => jobStep(`Train an inverter on ${name}`, "train-inverter", { dataset: name, output: "inverter" });

/** Of one verifier, or else all that was recorded. */
export function afterTraffic(name) {
  const output = `${name ?? "traffic"}-${new Date().toISOString().slice(0, 16).replace(/\D/g, "")}`;
  const settings = { ...NO_SOURCE, traffic: true, traffic_of: name, recipe_of: name, output };
  return [jobStep(name ? `Collect ${name}'s traffic for a new version` : "Collect from the traffic", "collect", settings)];
}

/** `settings` are those that it was collected with. */
export function afterStore(name, { recipe_of, traffic_of } = {}) {
  const train = jobStep(`Train a verifier on ${name}`, "train-verifier", { store: [name], name: traffic_of ?? asName(name) });
  const relabel = jobStep(`Relabel ${name}`, "relabel", { store: name, output: `${name}-judged` });
  const evaluated = recipe_of ? { verifiers: [recipe_of] } : {};
  const evaluate = jobStep(`Evaluate ${recipe_of ?? "verifiers"} on ${name}`, "evaluate-verifier", { store: name, ...evaluated });
  return recipe_of && !traffic_of ? [evaluate, train, relabel] : [train, relabel, evaluate];
}

export function afterVerifier(name, { mode, recipe, accuracies }) {
  const review = mode ? [step(`Review ${name}'s answers`, reviewHash(name))] : [];
  return [
    ...(accuracies?.length ? [tryStep(name), ...review] : [...review, tryStep(name)]),
    ...(recipe ? [jobStep(`Collect with ${name}'s recipe`, "collect", { ...NO_SOURCE, recipe_of: name, output: null })] : []),
    jobStep(`Evaluate ${name} on a store`, "evaluate-verifier", { verifiers: [name] }),
  ];
}

export function afterJob({ kind, state, settings, outputs, report, error, output_notice }) {
  const copy = (label, changes) => jobStep(label, kind, { ...settings, ...changes }, true);
  if (state === "failed" && error.includes("skip_bad_rows")) {
    return [copy("Copy into the form, skipping bad rows", { skip_bad_rows: true }), copy("Copy into the form")];
  }
  if (state === "failed" || state === "cancelled" || output_notice) return [copy("Copy into the form")];
  if (state !== "succeeded") return [];
  if (report.preview) return [copy("Collect these rows", { preview: false })];
  const [output] = outputs;
  const browse = (store) => (store.startsWith("/") ? [] : [step(`Browse ${store}`, libraryHash("stores", store))]);
  if (["collect", "relabel", "eval"].includes(kind)) return afterStore(output, settings).toSpliced(1, 0, ...browse(output));
  if (kind === "evaluate-verifier") {
    return [...Object.keys(report.verifiers).map((name) => tryStep(name)), ...browse(report.store)];
  }
  if (kind === "train-verifier") {
    const about = { mode: Boolean(report.answering || !report.test), recipe: true, accuracies: report.verifier?.accuracies };
    return [...afterVerifier(settings.name, about), step("Its versions", libraryHash("verifiers", settings.name))];
  }
  return kind === "embed-books" ? [afterBooks(output)] : [];
}
