// The names that forms offer to pick, by the list of admin/library/names that has them.

import { getJson } from "./api.js";
import { byId, element, show } from "./dom.js";

const lists = new Map();
export let names = {};

/** The id of a datalist that follows the server. */
export function listOf(among) {
  if (!lists.has(among)) {
    lists.set(among, document.body.appendChild(element("datalist", { id: `names-${among}` })));
    fillLists();
  }
  return lists.get(among).id;
}

/** For a field that takes several names: each one that is picked goes to `add`. */
export function picker(among, label, add) {
  const select = element("select", { "data-among": among, "aria-label": `Add to ${label}` });
  select.oninput = () => {
    add(select.value);
    select.value = "";
  };
  return fillPicker(select);
}

const options = (among) => (names[among] ?? []).map((name) => element("option", { value: name }, name));

function fillPicker(select) {
  show(select, element("option", { value: "" }, "Pick…"), ...options(select.dataset.among));
  return select;
}

export function fillLists() {
  for (const [among, list] of lists) show(list, ...options(among));
  byId("settings").querySelectorAll("[data-among]").forEach(fillPicker);
}

export async function refreshNames(signal) {
  names = await getJson("admin/library/names", signal);
  names.paths = [...names.stores, ...names.folders, ...names.files];
  fillLists();
}
