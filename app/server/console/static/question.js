// The playground's form. A verifier's recipe fills in what has not been typed, and the server renders the question.

import { getJson, openapi } from "./api.js";
import { byId, element, offer, percent, show } from "./dom.js";
import { draft, keepDraft } from "./drafts.js";
import { SchemaForm } from "./form.js";
import { names, refreshNames } from "./names.js";

const LEADING = ["n", "temperature", "max_new_tokens", "token_scores", "prune"];
const NOT_SHOWN = ["mode", "layers", "every", "encoding"];
const AT_FIRST = { n: 4, temperature: 0.8, max_new_tokens: 128 };
// The settings that each of the other modes takes.
const TAKEN = { answer: ["seed"], check: [], embed: ["max_length"] };
const CHOICES = ["mode", "verifier", "accuracy", "fallback"];
const IN_THE_PROMPT = ["choices", "messages"];
const columns = new Map(); // a field for each thing that a recipe's questions bring along
let verifiers = new Map();
export let form;

const chosen = () => verifiers.get(byId("verifier").value);
const decides = () => ["answer", "check"].includes(byId("mode").value);

export async function loadQuestion(signal, wanted) {
  const [described, listed] = await Promise.all([openapi(), getJson("verifiers", signal), refreshNames(signal)]);
  verifiers = new Map(listed.verifiers.filter(({ error }) => !error).map((each) => [each.name, each]));
  const kept = form ? null : draft("playground");
  form ??= settingsForm(described);
  const plain = (list) => [["", "(none)"], ...list.map((name) => [name, name])];
  offer(byId("verifier"), plain([...verifiers.keys()]), wanted?.verifier ?? kept?.verifier);
  offer(byId("fallback"), plain(names.upstreams), kept?.fallback);
  if (kept) {
    form.restore(kept.settings);
    byId("mode").value = kept.mode;
    for (const [name, text] of kept.columns) columnField(name).control.value = text;
  }
  if (wanted) chooseMode();
  if (wanted?.accuracy && byId("mode").value === "generate") byId("mode").value = "answer";
  arrange(wanted?.accuracy?.toString() ?? kept?.accuracy);
  if (wanted) remember();
}

/** The settings of /predict that a recipe can hold. */
function settingsForm({ components, paths }) {
  const all = components.schemas.Parameters.properties;
  const recipe = paths["/admin/jobs/collect"].post.requestBody.content["application/json"].schema.properties;
  const shown = Object.keys(all).filter((name) => LEADING.includes(name) || (name in recipe && !NOT_SHOWN.includes(name)));
  const properties = { ...Object.fromEntries(shown.map((name) => [name, all[name]])), system_prompt: recipe.system_prompt };
  const made = new SchemaForm({ properties }, components.schemas, LEADING);
  byId("parameters").replaceChildren(made.node);
  return made;
}

function chooseMode() {
  const { mode, recipe, trained_on } = chosen() ?? {};
  if (trained_on === "texts") byId("mode").value = "embed";
  else if (mode === "check") byId("mode").value = "check";
  else if (recipe && ["embed", "check"].includes(byId("mode").value)) byId("mode").value = "generate";
}

function usualSettings() {
  const { recipe, token_scores } = chosen() ?? {};
  const own = recipe ? { ...recipe, temperature: recipe.temperature ?? (recipe.n > 1 ? 0.8 : 0) } : AT_FIRST;
  return { ...own, token_scores };
}

function columnField(name) {
  if (!columns.has(name)) {
    const control = element("textarea", { id: `column-${columns.size}`, rows: 1, dir: "auto" });
    const node = element("div", { class: "field" }, element("label", { for: control.id }, name), control);
    columns.set(name, { node, control });
  }
  return columns.get(name);
}

const columnNames = () => (chosen()?.recipe?.from_rows ?? []).filter((name) => !IN_THE_PROMPT.includes(name));
const isTaken = (name) => TAKEN[byId("mode").value]?.includes(name) ?? name !== "max_length";

/** Shows the fields that the mode and the verifier have a use for. */
function arrange(accuracy = byId("accuracy").value) {
  const [verifier, mode] = [chosen(), byId("mode").value];
  const levels = (verifier?.accuracies ?? []).map((each) => [
    String(each.accuracy),
    `${percent(each.accuracy)} right, answering about ${Math.round(100 * each.coverage)}%`,
  ]);
  // A level that was chosen never turns into "Always answer" by itself.
  if (accuracy && !levels.some(([level]) => level === accuracy)) levels.push([accuracy, `${percent(accuracy)}: not on offer`]);
  offer(byId("accuracy"), [["", mode === "check" ? "No promise" : "Always answer"], ...levels], accuracy);
  byId("accuracy-field").hidden = !decides();
  byId("fallback-field").hidden = mode !== "answer" || !names.upstreams.length;
  byId("supplied-field").hidden = !(byId("supplied").required = mode === "check");

  const replaced = form.fillUntyped(usualSettings());
  const isOffered = { token_scores: Boolean(verifier?.token_scores), prune: Boolean(verifier?.prune_horizon) };
  for (const [name, { node }] of form.fields) node.hidden = !isTaken(name) || isOffered[name] === false;
  const differing = verifier?.recipe ? replaced.filter((name) => name !== "seed" && !form.fields.get(name).node.hidden) : [];
  const filled = differing.length ? `Its recipe is filled in, but for what you typed: ${differing.join(", ")}.` : "Its recipe is filled in.";
  show(byId("verifier-hint"), !verifiers.size ? "None trained yet." : !verifier ? "Scores each answer." : verifier.recipe ? filled : "It has no recipe.");
  byId("use-recipe").hidden = !differing.length;

  const [wanted, holder] = [columnNames().map((name) => columnField(name).node), byId("columns")];
  if (wanted.length !== holder.children.length || wanted.some((node, place) => node !== holder.children[place])) {
    holder.replaceChildren(...wanted);
  }
  const needsPrompt = !wanted.length || /\{(question|text)\}/i.test(verifier.recipe.prompt_template ?? "{question}");
  [byId("prompt").required, byId("prompt").parentNode.hidden] = [needsPrompt, !needsPrompt];
}

export function requestBody() {
  const [mode, verifier, accuracy, fallback] = CHOICES.map((id) => byId(id).value);
  const shown = Object.entries(form?.values() ?? AT_FIRST).filter(([name]) => !form?.fields.get(name).node.hidden);
  const { system_prompt, ...parameters } = Object.fromEntries(shown);
  if (mode !== "generate") parameters.mode = mode;
  if (verifier) parameters.verifier = verifier;
  if (decides() && accuracy) parameters.accuracy = Number(accuracy);
  if (mode === "answer" && fallback) parameters.fallback = fallback;
  if (mode === "check") parameters.answers = [byId("supplied").value];
  const question = byId("prompt").required ? byId("prompt").value : undefined;
  const fields = columnNames().map((name) => [name, columnField(name).control.value]).filter(([, text]) => text);
  if (columnNames().length) return { inputs: { question, system: system_prompt, ...Object.fromEntries(fields) }, parameters };
  const turns = [{ role: "system", content: system_prompt }, { role: "user", content: question }];
  return { inputs: system_prompt ? turns : question, parameters };
}

function remember() {
  for (const id of ["prompt", "supplied"]) keepDraft(id, byId(id).value);
  if (!form) return;
  const texts = [...columns].map(([name, { control }]) => [name, control.value]);
  const choices = Object.fromEntries(CHOICES.map((id) => [id, byId(id).value]));
  keepDraft("playground", { ...choices, settings: form.typedValues(), columns: texts });
}

for (const id of ["prompt", "supplied"]) byId(id).value = draft(id) ?? "";
byId("ask").addEventListener("input", ({ target }) => {
  if (target === byId("verifier")) chooseMode();
  if (form) arrange();
  remember();
});
byId("use-recipe").onclick = () => {
  form.restore({ seed: form.values().seed });
  arrange();
  remember();
  byId("verifier").focus();
};
