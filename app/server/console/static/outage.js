// One notice while the server is away, hung or loading, which goes when it is back.

import { refusals, request } from "./api.js";
import { byId, rest, show } from "./dom.js";

const PATIENCE_MS = 8000;
const RESTING_SECONDS = 3;

refusals.addEventListener("outage", ({ detail }) => show(byId("outage"), detail));

// A call to a hung server never fails by itself, so the page keeps asking one that has a deadline.
(async () => {
  for (;;) {
    const failure = await request("health", { signal: AbortSignal.timeout(PATIENCE_MS) }).then(() => null, (error) => error);
    show(byId("outage"), failure?.message);
    await rest(failure ? 1 : RESTING_SECONDS);
  }
})();
