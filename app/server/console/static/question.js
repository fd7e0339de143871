// The playground's form: the prompt and its settings, which a verifier's recipe fills in.

import { getJson, openapi } from "./api.js";
import { byId, element, show } from "./dom.js";
import { draft, keepDraft } from "./drafts.js";
import { SchemaForm } from "./form.js";

const LEADING = ["n", "temperature", "max_new_tokens", "token_scores", "prune"];
const WRAPPING = ["prompt_template", "system_prompt"];
const NOT_SHOWN = ["mode", "layers", "every", "encoding"];
const AT_FIRST = { n: 4, temperature: 0.8, max_new_tokens: 128 };
// The settings that each of the other modes takes.
const TAKEN = { answer: ["seed"], embed: ["prompt_template", "max_length"] };
const PLACEHOLDER = /(?<!\\[a-z]{2,})\{([\p{L}_][\p{L}\p{N}_ .-]*)\}/giu;
const OWN = ["question", "text"];
const columns = new Map(); // a field for each of the template's other names
let verifiers = new Map();
let isFromRecipe = false;
export let form;

export async function loadQuestion(signal, wanted) {
  const [described, listed] = await Promise.all([openapi(), getJson("verifiers", signal)]);
  verifiers = new Map(listed.verifiers.filter(({ error }) => !error).map((each) => [each.name, each]));
  const kept = form ? null : draft("playground");
  form ??= settingsForm(described);
  offer(byId("verifier"), [["", "(none)"], ...[...verifiers.keys()].map((name) => [name, name])], wanted ?? kept?.verifier);
  if (kept) {
    form.load(kept.settings);
    [byId("mode").value, isFromRecipe] = [kept.mode, kept.isFromRecipe];
    for (const [name, text] of kept.columns) columnField(name).control.value = text;
  }
  if (wanted) applyRecipe();
  arrange(kept?.accuracy);
  if (wanted) remember();
}

/** The settings of /predict that a recipe can hold, and the two that wrap a question. */
function settingsForm({ components, paths }) {
  const all = components.schemas.Parameters.properties;
  const recipe = paths["/admin/jobs/collect"].post.requestBody.content["application/json"].schema.properties;
  const names = Object.keys(all).filter((name) => LEADING.includes(name) || (name in recipe && !NOT_SHOWN.includes(name)));
  const properties = Object.fromEntries([...names.map((name) => [name, all[name]]), ...WRAPPING.map((name) => [name, recipe[name]])]);
  properties.prompt_template = { ...recipe.prompt_template, description: "Wraps the prompt, which {question} stands for." };
  const made = new SchemaForm({ properties }, components.schemas, [...LEADING, "prompt_template"]);
  made.load(AT_FIRST);
  byId("parameters").replaceChildren(made.node);
  return made;
}

/** Keeps the choice, if it is still on offer. */
function offer(select, options, chosen = select.value) {
  show(select, ...options.map(([value, text]) => element("option", { value }, text)));
  const value = options.some(([each]) => String(each) === chosen) ? chosen : "";
  if (select.value !== value) select.value = value;
}

function applyRecipe() {
  const { recipe, trained_on, token_scores } = verifiers.get(byId("verifier").value) ?? {};
  const { seed } = form.values();
  if (recipe) form.load({ ...recipe, seed, temperature: recipe.temperature ?? (recipe.n > 1 ? 0.8 : 0) });
  else if (isFromRecipe) form.load({ ...AT_FIRST, seed });
  form.suggest({ token_scores });
  isFromRecipe = Boolean(recipe);
  if (trained_on === "texts") byId("mode").value = "embed";
  else if (byId("mode").value === "embed" && recipe) byId("mode").value = "generate";
}

function columnField(name) {
  if (!columns.has(name)) {
    const control = element("textarea", { id: `column-${columns.size}`, rows: 1, dir: "auto" });
    const node = element("div", { class: "field" }, element("label", { for: control.id }, name), control);
    columns.set(name, { node, control });
  }
  return columns.get(name);
}

/** In answer mode the server fills in the recipe's template, unless that needs more than the question. */
function template() {
  if (byId("mode").value !== "answer") return form?.values().prompt_template ?? "{question}";
  const { prompt_template, from_rows = [] } = verifiers.get(byId("verifier").value)?.recipe ?? {};
  return from_rows.some((name) => prompt_template?.includes(`{${name}}`)) ? prompt_template : "{question}";
}

const otherNames = () => [...new Set([...template().matchAll(PLACEHOLDER)].map(([, name]) => name))].filter((name) => !OWN.includes(name));
const isTaken = (name) => TAKEN[byId("mode").value]?.includes(name) ?? name !== "max_length";

/** Shows the fields that the mode and the verifier have a use for. */
function arrange(accuracy) {
  const verifier = verifiers.get(byId("verifier").value);
  const levels = (verifier?.accuracies ?? []).map(({ accuracy, coverage }) => [
    accuracy,
    `${Number((100 * accuracy).toFixed(1))}% right, answering about ${Math.round(100 * coverage)}%`,
  ]);
  offer(byId("accuracy"), [["", "Always answer"], ...levels], accuracy);
  byId("accuracy-field").hidden = byId("mode").value !== "answer";
  const isOffered = { token_scores: Boolean(verifier?.token_scores), prune: Boolean(verifier?.prune_horizon) };
  for (const [name, { node }] of form.fields) node.hidden = !isTaken(name) || isOffered[name] === false;
  const hint = verifier ? (verifier.recipe ? "Its recipe is filled in." : "It has no recipe.") : "Scores each answer.";
  show(byId("verifier-hint"), verifiers.size ? hint : "None trained yet.");
  const [wanted, holder] = [otherNames().map((name) => columnField(name).node), byId("columns")];
  if (wanted.length !== holder.children.length || wanted.some((node, place) => node !== holder.children[place])) {
    holder.replaceChildren(...wanted);
  }
  const needsPrompt = OWN.some((name) => template().includes(`{${name}}`)) || !wanted.length;
  [byId("prompt").required, byId("prompt").parentNode.hidden] = [needsPrompt, !needsPrompt];
}

export function requestBody() {
  const [mode, verifier, accuracy] = ["mode", "verifier", "accuracy"].map((id) => byId(id).value);
  const shown = Object.entries(form?.values() ?? AT_FIRST).filter(([name]) => !form?.fields.get(name).node.hidden);
  const { prompt_template, system_prompt, ...parameters } = Object.fromEntries(shown);
  if (mode !== "generate") parameters.mode = mode;
  if (verifier) parameters.verifier = verifier;
  if (mode === "answer" && accuracy) parameters.accuracy = Number(accuracy);
  const valueOf = (whole, name) => (OWN.includes(name) ? byId("prompt").value : (columns.get(name)?.control.value ?? whole));
  const prompt = template().replace(PLACEHOLDER, valueOf);
  const turns = [{ role: "system", content: system_prompt }, { role: "user", content: prompt }];
  return { inputs: system_prompt ? turns : prompt, parameters };
}

function remember() {
  keepDraft("prompt", byId("prompt").value);
  if (!form) return;
  const [mode, verifier, accuracy] = ["mode", "verifier", "accuracy"].map((id) => byId(id).value);
  const texts = [...columns].map(([name, { control }]) => [name, control.value]);
  keepDraft("playground", { mode, verifier, accuracy, isFromRecipe, settings: form.values(), columns: texts });
}

byId("prompt").value = draft("prompt") ?? "";
byId("ask").addEventListener("input", ({ target }) => {
  if (form && target === byId("verifier")) applyRecipe();
  if (form) arrange();
  remember();
});
