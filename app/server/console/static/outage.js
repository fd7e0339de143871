// One notice while the server is away or loading, which goes when it is back.

import { Outage, refusals, request } from "./api.js";
import { byId, rest, show } from "./dom.js";

let isWatching = false;

refusals.addEventListener("outage", async ({ detail }) => {
  show(byId("outage"), detail);
  if (isWatching) return;
  isWatching = true;
  do await rest(1);
  while ((await request("health").catch((error) => error)) instanceof Outage);
  isWatching = false;
  show(byId("outage"));
});
