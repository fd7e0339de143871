// One file or one verifier of the library.

import { fileRoute, getBlob, getJson, getText, libraryRoute } from "./api.js";
import { action, byId, element, framed, poll, save, show, size, tree, when } from "./dom.js";
import { remove } from "./library.js";
import { afterFile, afterVerifier } from "./steps.js";

const card = (title, ...contents) => element("div", { class: "card" }, element("h2", {}, title), ...contents);

function open(kind, name) {
  show(byId("entry-title"), name);
  for (const part of ["entry-error", "entry-facts", "entry-verdict", "entry-steps", "entry-body"]) show(byId(part));
  byId("entry-download").hidden = kind !== "files";
  byId("entry-delete").onclick = action(byId("entry-error"), async () => {
    if (await remove(kind, name)) location.hash = "library";
  });
}

export function showFile(signal, name) {
  open("files", name);
  byId("entry-download").onclick = action(byId("entry-error"), async () =>
    save(await getBlob(fileRoute(name)), name.split("/").pop()),
  );
  poll(signal, async () => {
    const { bytes, modified_at, start } = await getJson(libraryRoute("files", name), signal);
    show(byId("entry-facts"), `${size(bytes)} · ${when(modified_at)}`);
    show(byId("entry-steps"), ...afterFile(name));
    show(byId("entry-body"), start && card("How it starts", element("pre", { class: "code block", tabindex: 0 }, start)));
  });
}

export function showVerifier(signal, name) {
  open("verifiers", name);
  poll(signal, async () => {
    const { about, report, verdict, model, layer, modified_at } = await getJson(libraryRoute("verifiers", name), signal);
    const page = report && (await getText(fileRoute(report), signal));
    const isSet = ([, value]) => value !== null && value.length !== 0;
    const recipe = about.recipe && Object.entries(about.recipe).filter(isSet).map(([key, value]) => [key, JSON.stringify(value)]);
    show(byId("entry-facts"), `Layer ${layer} of ${model} · ${when(modified_at)}`);
    show(byId("entry-verdict"), !page && verdict); // the report opens with it
    show(byId("entry-steps"), ...afterVerifier(name));
    show(
      byId("entry-body"),
      page && card("Report", framed(page)),
      card("Recipe", recipe ? tree(Object.fromEntries(recipe)) : "None. Train it again from its store to give it one."),
    );
  });
}
