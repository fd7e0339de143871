// The files, stores and verifiers on the server.

import { getJson, libraryRoute, request } from "./api.js";
import { action, badge, byId, confirmed, counted, element, figure, poll, show, size, when } from "./dom.js";
import { libraryHash } from "./steps.js";
import { placeUpload } from "./upload.js";

const PAGE = 50;
const CONSEQUENCES = {
  files: "This cannot be undone.",
  stores: "Its answers, labels and states go for good. Verifiers that were trained on it stay.",
  verifiers: "Requests that name it will fail, and its report goes with it. This cannot be undone.",
};
let offset = 0;
let latest = 0;

export function showLibrary(signal) {
  placeUpload(byId("library-upload"), refresh);
  show(byId("library-error"));
  poll(signal, async () => (await refresh(signal), 5));
}

/** Asks first, and says whether it is gone. */
export async function remove(kind, name) {
  if (!(await confirmed(`Delete the ${kind.slice(0, -1)} ${name}?`, CONSEQUENCES[kind]))) return false;
  await request(libraryRoute(kind, name), { method: "DELETE" });
  return true;
}

export function storeFacts({ rows, right, wrong, bytes }) {
  const labels = right === null ? [] : [`${figure(right)} right`, `${figure(wrong)} wrong`];
  return [counted(rows, "row"), ...labels, size(bytes)];
}

const FACTS = {
  files: ({ bytes }) => [size(bytes)],
  stores: storeFacts,
  verifiers: ({ model, layer }) => [`layer ${layer} of ${model}`],
};

function row(kind, entry) {
  const { name, error, verdict, complete, modified_at } = entry;
  const button = element("button", { type: "button", class: "quiet end", "aria-label": `Delete ${name}` }, "Delete");
  button.onclick = action(byId("library-error"), async () => {
    if (!(await remove(kind, name))) return;
    await refresh();
    byId(`${kind}-heading`).focus();
  });
  const link = element("a", { href: libraryHash(kind, name) }, name);
  const flags = error ? [badge("damaged", "failed")] : complete === false ? [badge("unfinished", "running")] : [];
  const facts = error ?? [...FACTS[kind](entry), when(modified_at)].join(" · ");
  const below = [facts, verdict].filter(Boolean).map((text) => element("p", { class: "muted" }, text));
  return element("li", {}, element("div", { class: "row unbroken" }, link, ...flags, button), ...below);
}

async function refresh(signal) {
  const [turn, contains] = [++latest, byId("library-filter").value.trim()];
  const listing = await getJson(`admin/library?${new URLSearchParams({ contains, offset, limit: PAGE })}`, signal);
  if (turn !== latest) return;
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
