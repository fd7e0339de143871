// One file or one verifier of the library.

import { fileRoute, getBlob, getJson, getText, libraryRoute } from "./api.js";
import { action, badge, byId, element, framed, percent, poll, save, show, size, tree, when } from "./dom.js";
import { remove } from "./library.js";
import { afterFile, afterVerifier, promoteButton } from "./steps.js";

const card = (title, ...contents) => element("div", { class: "card" }, element("h2", {}, title), ...contents);
const clear = () => ["entry-facts", "entry-verdict", "entry-steps", "entry-versions", "entry-body"].forEach((part) => show(byId(part)));

/** Follows the thing as it changes, and shows nothing of it once it is gone. */
function follow(signal, kind, name, render) {
  let shown;
  show(byId("entry-title"), name);
  show(byId("entry-error"));
  clear();
  byId("entry-download").hidden = kind !== "files";
  byId("entry-delete").onclick = action(byId("entry-error"), async () => {
    if (await remove(kind, name)) location.hash = "library";
  });
  async function refresh() {
    const entry = await getJson(libraryRoute(kind, name), signal).catch((error) => {
      if (error.status === 404) clear();
      throw error;
    });
    if (JSON.stringify(entry) !== shown) await render(entry, refresh);
    shown = JSON.stringify(entry);
    return 5;
  }
  poll(signal, refresh);
}

export function showFile(signal, name) {
  byId("entry-download").onclick = action(byId("entry-error"), async () =>
    save(await getBlob(fileRoute(name)), name.split("/").pop()),
  );
  follow(signal, "files", name, async ({ bytes, modified_at, start }) => {
    const page = name.endsWith("report.html") && (await getText(fileRoute(name), signal));
    const opening = start && card("How it starts", element("pre", { class: "code block", tabindex: 0 }, start));
    show(byId("entry-facts"), `${size(bytes)} · ${when(modified_at)}`);
    show(byId("entry-steps"), ...afterFile(name));
    byId("entry-body").replaceChildren(...[page ? card("Report", framed(page)) : opening].filter(Boolean));
  });
}

function versionRow(name, { version, live, time, accuracies = [], error }, refresh) {
  const levels = accuracies.length ? `Offers ${accuracies.map((each) => percent(each.accuracy)).join(", ")}` : "Offers no level yet";
  const state = live ? badge("live", "succeeded") : error ? badge("damaged", "failed") : promoteButton(name, version, byId("entry-error"), refresh);
  const top = element("div", { class: "row" }, element("b", {}, `Version ${version}`), element("span", { class: "end" }, state));
  return element("li", {}, top, element("p", { class: "muted" }, error ?? `${levels} · ${when(1000 * time)}`));
}

export function showVerifier(signal, name) {
  follow(signal, "verifiers", name, async ({ about, report, verdict, versions, model, layer, modified_at }, refresh) => {
    const page = report && (await getText(fileRoute(report), signal));
    const isSet = ([, value]) => value !== null && value.length !== 0;
    const recipe = about.recipe && Object.entries(about.recipe).filter(isSet).map(([key, value]) => [key, JSON.stringify(value)]);
    const rows = versions.toReversed().map((each) => versionRow(name, each, refresh));
    show(byId("entry-facts"), `Layer ${layer} of ${model} · ${when(modified_at)}`);
    show(byId("entry-verdict"), !page && verdict); // the report opens with it
    show(byId("entry-steps"), ...afterVerifier(name, about));
    byId("entry-versions").replaceChildren(card("Versions", element("ul", { class: "lines" }, ...rows)));
    byId("entry-body").replaceChildren(
      ...(page ? [card("Report", framed(page))] : []),
      card("Recipe", recipe ? tree(Object.fromEntries(recipe)) : "None. Train it again from its store to give it one."),
    );
  });
}
