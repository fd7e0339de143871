// The files, stores and verifiers on the server.

import { getJson, libraryRoute, request } from "./api.js";
import { action, badge, byId, confirmed, counted, element, figure, poll, show, size, when } from "./dom.js";
import { names, refreshNames } from "./names.js";
import { afterTraffic, libraryHash } from "./steps.js";
import { placeUpload } from "./upload.js";

const PAGE = 50;
const CONSEQUENCES = {
  files: "This cannot be undone.",
  stores: "Its answers, labels and states go for good.",
  verifiers: "Requests that name it will fail, and its report goes with it. This cannot be undone.",
};
let offset = 0;
let latest = 0;

export function showLibrary(signal) {
  placeUpload(byId("library-upload"), refresh);
  show(byId("library-error"));
  poll(signal, async () => (await refresh(signal), 5));
}

/** Asks first, with what depends on it, and says whether it is gone. */
export async function remove(kind, name, noun = kind.slice(0, -1)) {
  const { refusal, dependents, files, kept } = await getJson(libraryRoute(`deletion/${kind}`, name));
  if (refusal) throw new Error(refusal);
  const lines = [noun === "folder" && `It holds ${counted(files, "file")}.`, CONSEQUENCES[kind], ...dependents, kept.length && `These stay: ${kept.join(", ")}.`];
  if (!(await confirmed(`Delete the ${noun} ${name}?`, lines.filter(Boolean).join("\n")))) return false;
  await request(libraryRoute(kind, name), { method: "DELETE" });
  return true;
}

function deleteButton(name, heading, work) {
  const button = element("button", { type: "button", class: "quiet end", "aria-label": `Delete ${name}` }, "Delete");
  button.onclick = action(byId("library-error"), async () => {
    if (!(await work())) return;
    await refresh();
    byId(heading).focus();
  });
  return button;
}

function folderRow(name) {
  const button = deleteButton(`the folder ${name}`, "files-heading", () => remove("files", name, "folder"));
  return element("li", {}, element("div", { class: "row unbroken" }, `${name}/`, button));
}

function trafficRow({ answers, feedback, bytes, error }) {
  const button = deleteButton("the recorded traffic", "files-heading", async () => {
    const consequence = "Its questions, answers and feedback go for good, and no audit can draw on them. Stores that were collected from it stay.";
    return (await confirmed("Delete the recorded traffic?", consequence)) && request("admin/traffic", { method: "DELETE" });
  });
  const facts = error ?? `${counted(answers, "answer")} · ${figure(feedback)} with feedback · ${size(bytes)}`;
  return [element("p", { class: "muted" }, facts), element("div", { class: "row" }, ...afterTraffic(), button)];
}

export function storeFacts({ rows, right, wrong, bytes }) {
  const labels = right === null ? [] : [`${figure(right)} right`, `${figure(wrong)} wrong`];
  return [counted(rows, "row"), ...labels, size(bytes)];
}

const FACTS = {
  files: ({ bytes }) => [size(bytes)],
  stores: storeFacts,
  verifiers: ({ model, layer, version }) => [`version ${version}`, `layer ${layer} of ${model}`],
};

function row(kind, entry) {
  const { name, error, verdict, complete, modified_at } = entry;
  const button = deleteButton(name, `${kind}-heading`, () => remove(kind, name));
  const link = element("a", { href: libraryHash(kind, name) }, name);
  const flags = error ? [badge("damaged", "failed")] : complete === false ? [badge("unfinished", "running")] : [];
  const facts = error ?? [...FACTS[kind](entry), when(modified_at)].join(" · ");
  const below = [facts, verdict].filter(Boolean).map((text) => element("p", { class: "muted" }, text));
  return element("li", {}, element("div", { class: "row unbroken" }, link, ...flags, button), ...below);
}

async function refresh(signal) {
  const [turn, contains] = [++latest, byId("library-filter").value.trim()];
  const listing = await getJson(`admin/library?${new URLSearchParams({ contains, offset, limit: PAGE })}`, signal);
  await refreshNames(signal);
  if (turn !== latest) return;
  const folders = names.folders.filter((name) => name.toLowerCase().includes(contains.toLowerCase())).slice(0, PAGE);
  show(byId("folders-list"), ...folders.map(folderRow));
  show(byId("traffic"), ...(listing.traffic ? trafficRow(listing.traffic) : []));
  [byId("folders-list").parentNode.hidden, byId("traffic").parentNode.hidden] = [!folders.length, !listing.traffic];
  for (const kind in FACTS) {
    const none = element("li", { class: "muted" }, contains ? "None by that name." : offset ? "No more." : "None yet.");
    show(byId(`${kind}-list`), ...(listing[kind].length ? listing[kind].map((entry) => row(kind, entry)) : [none]));
  }
  byId("library-pages").hidden = !offset && !listing.more;
  byId("library-back").disabled = !offset;
  byId("library-on").disabled = !listing.more;
}

function turnTo(place) {
  offset = Math.max(place, 0);
  return refresh();
}

byId("library-back").onclick = action(byId("library-error"), () => turnTo(offset - PAGE));
byId("library-on").onclick = action(byId("library-error"), () => turnTo(offset + PAGE));
byId("library-filter").oninput = () => turnTo(0).catch(() => {}); // the next poll tells of a failure
