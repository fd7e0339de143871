// A store's rows, page by page, with labels that can be corrected.

import { getJson, json, libraryRoute, request } from "./api.js";
import { action, badge, byId, counted, element, figure, marked, poll, show, showError, tree } from "./dom.js";
import { remove, storeFacts } from "./library.js";
import { afterStore, libraryHash } from "./steps.js";

const PAGE = 20;
const LABELS = { Right: 1, Wrong: 0, "No label": null };
const SEARCH = ["contains", "within", "label", "from"]; // kept in the address, so that a reload keeps them
let name, inView, shown;
let starts = [0]; // of the pages that led here, and of this one
let next = null;
let loading = new AbortController();

function clear() {
  for (const part of ["store-facts", "store-steps", "store-settings", "store-rows", "store-place"]) show(byId(part));
}

export function showStore(signal, storeName, query) {
  [name, inView, shown] = [storeName, signal, null];
  byId("store-search").reset();
  for (const part of SEARCH) if (query.has(part)) byId(`store-${part}`).value = query.get(part);
  starts = [byId("store-from").valueAsNumber || 0];
  show(byId("store-title"), name);
  show(byId("store-error"));
  clear();
  poll(signal, async () => {
    const store = await getJson(`${libraryRoute("stores", name)}?limit=1`, signal).catch((error) => {
      if (error.status === 404) clear();
      throw error;
    });
    const hasGrown = shown && store.rows !== shown.rows && next === null;
    if (store.identity !== shown?.identity || hasGrown) await loadPage();
    else describe(store);
    return store.complete ? 5 : 2;
  });
}

function describe(store) {
  const greedy = element("a", { href: libraryHash("stores", `${name}/greedy`) }, "its greedy answers");
  const facts = [...storeFacts(store), ...(store.model ? [`layers ${store.layers.join(", ")} of ${store.model}`] : [])];
  const state = store.complete ? [] : [badge("unfinished", "running"), " ", ...(store.job ? [element("a", { href: `#jobs/${store.job}` }, "its job"), " · "] : [])];
  show(byId("store-facts"), ...state, facts.join(" · "), ...(store.has_greedy ? [" · ", greedy] : []));
  show(byId("store-steps"), ...(store.complete ? afterStore(name) : []));
  show(byId("store-settings"), tree(Object.fromEntries(Object.entries(store.settings).filter(([, value]) => value !== null))));
}

/** One call searches only so many rows, so a rare match may take several. */
async function loadPage() {
  loading.abort();
  loading = new AbortController();
  const signal = AbortSignal.any([inView, loading.signal]);
  const [samples, label] = [[], byId("store-label").value];
  const filters = { contains: byId("store-contains").value, within: byId("store-within").value, ...(label && { label }) };
  let [store, offset] = [null, starts.at(-1)];
  while (offset !== null && samples.length < PAGE) {
    if (store) show(byId("store-place"), `Searching from row ${figure(offset)}…`);
    const query = new URLSearchParams({ ...filters, offset, limit: PAGE - samples.length });
    store = await getJson(`${libraryRoute("stores", name)}?${query}`, signal);
    samples.push(...store.samples);
    offset = store.next;
  }
  [next, shown] = [offset, store];
  describe(store);
  byId("store-rows").replaceChildren(...samples.map((sample) => sampleCard(sample, store.identity)));
  const [first, last] = [samples[0], samples.at(-1)].map((sample) => sample && figure(sample.row));
  const matching = `${counted(store.count, "row")} in all${store.counted_to === null ? "" : ` up to row ${figure(store.counted_to)}`}`;
  const isSearch = label || filters.contains;
  show(byId("store-place"), samples.length ? `Rows ${first} to ${last}${isSearch ? `; the search finds ${matching}` : ""}` : "No rows match.");
  byId("store-back").disabled = starts.length === 1;
  byId("store-on").disabled = next === null;
}

function labelButtons(sample, identity, flags) {
  const route = libraryRoute("stores", name);
  const error = element("p", { class: "error", role: "alert" });
  const buttons = Object.entries(LABELS).map(([text, label]) => {
    const button = element("button", { type: "button", class: `label-${label}` }, text);
    button.onclick = action(error, async () => {
      if (label === sample.label) return;
      const body = { identity, row: sample.row, id: sample.id, label };
      Object.assign(sample, await json(await request(route, { method: "PATCH", body })));
      update();
      describe(await getJson(`${route}?limit=1`, inView));
    });
    return button;
  });
  function update() {
    Object.values(LABELS).forEach((label, place) => (buttons[place].ariaPressed = label === sample.label));
    const source = sample.label_source && `${sample.label === null ? "undecided " : ""}by ${[sample.label_source, sample.label_reason].filter(Boolean).join(": ")}`;
    show(flags, sample.corrected ? badge("corrected", "succeeded") : source && element("small", {}, source));
  }
  update();
  return [element("div", { class: "row", role: "group", "aria-label": `Label of ${sample.id}` }, ...buttons), error];
}

function sampleCard(sample, identity) {
  const { row, id, question, text, references, choices, columns, fields, spans, target, hit_cap } = sample;
  const flags = element("span", { role: "status" });
  const heading = element("h2", {}, id, " ", element("span", { class: "muted" }, `row ${figure(row)}`));
  const parts = {
    ...fields,
    question,
    [question === null ? "text" : "answer"]: element("span", {}, ...marked(text, spans)),
    references: references && (references.join("; ") || "none: it has no answer"),
    target,
  };
  const own = tree(Object.fromEntries(Object.entries(parts).filter(([, value]) => (value ?? null) !== null)), String);
  const others = { ...(choices && { choices }), ...columns };
  const folded = element("details", {}, element("summary", {}, "Other columns"), tree(others, String));
  const labels = hit_cap ? [element("p", {}, badge("cut off", "capped"), " so it has no label")] : labelButtons(sample, identity, flags);
  const top = element("div", { class: "row" }, heading, flags);
  return element("li", { class: "card" }, top, own, ...(Object.keys(others).length ? [folded] : []), ...(target === null ? labels : []));
}

async function turnTo(pages, focus = true) {
  starts = pages;
  show(byId("store-error"));
  await loadPage().catch((error) => showError(byId("store-error"), error));
  if (focus) byId("store-place").focus();
}

byId("store-on").onclick = () => starts.at(-1) !== next && turnTo([...starts, next]);
byId("store-back").onclick = () => starts.length > 1 && turnTo(starts.slice(0, -1));
byId("store-label").onchange = byId("store-within").onchange = () => byId("store-search").requestSubmit();
byId("store-search").onsubmit = (event) => {
  event.preventDefault();
  const query = new URLSearchParams(SEARCH.map((part) => [part, byId(`store-${part}`).value]));
  history.replaceState(null, "", `${libraryHash("stores", name)}?${query}`);
  turnTo([byId("store-from").valueAsNumber || 0], false);
};
byId("store-delete").onclick = action(byId("store-error"), async () => {
  if (await remove("stores", name)) location.hash = "library";
});
