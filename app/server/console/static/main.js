// Asks for the keys, then shows the view that the address names.

import { getJson, keys, refusals } from "./api.js";
import { action, byId, show } from "./dom.js";
import { showFile, showVerifier } from "./entry.js";
import { showJob } from "./job.js";
import { showJobs } from "./jobs.js";
import { showLibrary } from "./library.js";
import "./outage.js";
import { showPlayground } from "./playground.js";
import { showReview } from "./review.js";
import { showStatus } from "./status.js";
import { showStore } from "./store.js";

// The address after "#", the section that it shows, and what fills that.
const ROUTES = [
  [/^jobs\/([\w-]+)$/, "job", showJob],
  [/^jobs$/, "jobs", showJobs],
  [/^library\/stores\/(.+)$/, "store", showStore],
  [/^library\/files\/(.+)$/, "entry", showFile],
  [/^library\/verifiers\/(.+)$/, "entry", showVerifier],
  [/^library$/, "library", showLibrary],
  [/^review(?:\/(.+))?$/, "review", showReview],
  [/^status$/, "status", showStatus],
  [/^/, "playground", showPlayground],
];
const STORED_KEYS = "lasttoken keys";
let leaving = new AbortController();

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function route() {
  const [address, query] = location.hash.slice(1).split("?");
  const [pattern, view, showView] = ROUTES.find(([pattern]) => pattern.test(address));
  const tab = view === "playground" ? view : address.split("/")[0];
  leaving.abort();
  leaving = new AbortController();
  show(byId("trouble"));
  byId("confirm").close();
  for (const [, name] of ROUTES) byId(`${name}-view`).hidden = name !== view;
  for (const link of byId("nav").children) link.ariaCurrent = link.hash === `#${tab}` ? "page" : null;
  const heading = byId(`${view}-view`).querySelector("h1");
  heading.focus({ preventScroll: true }); // first, since the view may take the focus on to a field
  scrollTo(0, 0);
  showView(leaving.signal, decoded(address.match(pattern)[1] ?? ""), new URLSearchParams(query));
  document.title = `${heading.textContent} · lasttoken`;
}

/** Reloading also clears whatever the page has shown. */
function forgetKeys() {
  sessionStorage.removeItem(STORED_KEYS);
  location.reload();
}

function lock() {
  sessionStorage.clear();
  location.reload();
}

async function unlock(given) {
  Object.assign(keys, given);
  await getJson("admin/jobs?limit=1").catch((error) => {
    throw error.status === 401 ? new Error("That is not this server's admin key.") : error;
  });
  await getJson("info").catch((error) => {
    if (error.status !== 401) return; // jobs work while the model loads
    byId("api-key-field").hidden = false;
    byId("api-key").focus();
    throw new Error(keys.api ? "That is not this server's API key." : "Enter the API key too.");
  });
  sessionStorage.setItem(STORED_KEYS, JSON.stringify(keys));
  byId("unlock").remove();
  byId("nav").hidden = byId("lock").hidden = false;
  byId("lock").onclick = lock;
  refusals.addEventListener("key", forgetKeys);
  addEventListener("hashchange", route);
  route();
}

function askForKeys() {
  byId("unlock").hidden = false;
  byId("unlock").onsubmit = action(byId("unlock-error"), () =>
    unlock({ admin: byId("admin-key").value.trim(), api: byId("api-key").value.trim() }),
  );
  byId("admin-key").focus();
}

const stored = JSON.parse(sessionStorage.getItem(STORED_KEYS));
if (stored) unlock(stored).catch(askForKeys);
else askForKeys();
