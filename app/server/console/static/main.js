// Asks for the keys, then shows the view that the address names.

import { getJson, keys, refusals } from "./api.js";
import { action, byId, show } from "./dom.js";
import { showJob } from "./job.js";
import { showJobs } from "./jobs.js";
import { showPlayground } from "./playground.js";
import { showStatus } from "./status.js";

const VIEWS = { playground: showPlayground, jobs: showJobs, job: showJob, status: showStatus };
const STORED_KEYS = "lasttoken keys";
let leaving = new AbortController();

function route() {
  const [, tab = "playground", jobId] = location.hash.match(/^#(jobs|status)(?:(?<=jobs)\/([\w-]+))?$/) ?? [];
  const view = jobId ? "job" : tab;
  leaving.abort();
  leaving = new AbortController();
  show(byId("outage"));
  for (const name in VIEWS) byId(`${name}-view`).hidden = name !== view;
  for (const link of byId("nav").children) link.ariaCurrent = link.hash === `#${tab}` ? "page" : null;
  VIEWS[view](leaving.signal, jobId);
  const heading = byId(`${view}-view`).querySelector("h1");
  document.title = `${heading.textContent} · lasttoken`;
  heading.focus({ preventScroll: true });
  scrollTo(0, 0);
}

/** Reloading also clears whatever the page has shown. */
function lock() {
  sessionStorage.removeItem(STORED_KEYS);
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
  refusals.addEventListener("key", lock);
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
