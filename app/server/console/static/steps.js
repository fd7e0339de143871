// What comes next after a file, a store, a verifier or a job.

import { element } from "./dom.js";

const TABLE = /\.(jsonl?|ndjson|csv|tsv|parquet|xls[xm])(\.(gz|zstd?))?$/i;
const TEXT = /\.(txt|md)(\.(gz|zstd?))?$/i;
let handed;

export const libraryHash = (kind, name) => `#library/${kind}/${encodeURIComponent(name)}`;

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

export const jobStep = (label, kind, settings) => step(label, "#jobs", { kind, settings });

const stem = (path) => path.replace(/\/+$/, "").split("/").pop().replace(TABLE, "").replace(TEXT, "");
const asName = (path) => stem(path).replace(/[^\w.-]+/g, "-").replace(/^[^a-z\d]+/i, "").slice(0, 64) || "verifier";

export function afterFile(name) {
  if (TABLE.test(name)) return [jobStep(`Collect from ${name}`, "collect", { input_file: name, output: stem(name) })];
  if (TEXT.test(name)) return [jobStep(`Tokenize ${name}`, "tokenize", { input_file: name, output_prefix: stem(name) })];
  return name.endsWith(".pt") ? [afterBooks(name)] : [];
}

const afterBooks = (name) => jobStep(`Train an inverter on ${name}`, "train-inverter", { dataset: name, output: "inverter" });

/** Where the labels were not counted, `right` and `wrong` are null. */
export function afterStore(name, { right, wrong, with_target }) {
  const train = jobStep(`Train a verifier on ${name}`, "train-verifier", { store: [name], name: asName(name) });
  const relabel = jobStep(`Relabel ${name}`, "relabel", { store: name, output: `${name}-judged` });
  const evaluate = jobStep(`Evaluate verifiers on ${name}`, "evaluate-verifier", { store: name });
  return (right === 0 || wrong === 0) && !with_target ? [relabel, evaluate, train] : [train, relabel, evaluate];
}

export const afterVerifier = (name) => [
  step(`Try ${name} in the playground`, "#playground", { verifier: name }),
  jobStep(`Evaluate ${name} on a store`, "evaluate-verifier", { verifiers: [name] }),
];

export function afterJob({ kind, state, settings, outputs, report, error, output_notice }) {
  const copy = (label, changes) => jobStep(label, kind, { ...settings, ...changes });
  if (state === "failed" && error.includes("skip_bad_rows")) {
    return [copy("Copy into the form, skipping bad rows", { skip_bad_rows: true }), copy("Copy into the form")];
  }
  if (state === "failed" || state === "cancelled" || output_notice) return [copy("Copy into the form")];
  if (state !== "succeeded") return [];
  if (report.preview) return [copy("Collect these rows", { preview: false })];
  const [output] = outputs;
  const browse = (store) => (store.startsWith("/") ? [] : [step(`Browse ${store}`, libraryHash("stores", store))]);
  if (kind === "collect" || kind === "relabel") return afterStore(output, report).toSpliced(1, 0, ...browse(output));
  if (kind === "evaluate-verifier") {
    return [...Object.keys(report.verifiers).map((name) => afterVerifier(name)[0]), ...browse(report.store)];
  }
  if (kind === "train-verifier") return afterVerifier(settings.name);
  return kind === "embed-books" ? [afterBooks(output)] : [];
}
