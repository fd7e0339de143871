// A form made from a JSON schema. It sends only what was filled in, and leaves all checking to the server.

import { element, fill, show } from "./dom.js";
import { listOf, picker } from "./names.js";

let fieldCount = 0;

/** What is no number, or one that JavaScript would round, goes as text: the server reads it, or names the mistake. */
function readNumber(text) {
  return Math.abs(Number(text)) <= Number.MAX_SAFE_INTEGER ? Number(text) : text.trim();
}

function readJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

function readTexts(text) {
  const list = readJson(text);
  const isList = Array.isArray(list) && list.every((item) => typeof item === "string");
  return isList ? list : text.split("\n").filter(Boolean);
}

const isNumeric = (schema) => ["integer", "number"].includes(schema.type);
const written = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** Follows a reference, and takes the first of several alternatives. */
function simplify(schema, definitions) {
  const { $ref, anyOf, ...own } = schema;
  const base = $ref ? definitions[$ref.split("/").pop()] : anyOf?.[0];
  return base ? { ...simplify(base, definitions), ...own } : schema;
}

function choice(values, preset) {
  const control = element("select", {}, ...values.map((value) => element("option", {}, written(value))));
  if (preset === undefined) control.prepend(element("option", { value: "" }, "(unset)"));
  control.value = written(preset ?? "");
  const read = () => values.find((value) => written(value) === control.value && value !== preset);
  return { control, read, write: (value) => (control.value = written(value ?? preset ?? "")) };
}

/** One per line, where that reads back the same. */
function writeTexts(value) {
  const texts = [value].flat();
  return String(readTexts(texts.join("\n"))) === String(texts) ? texts.join("\n") : JSON.stringify(texts);
}

function typed(tag, parse, attributes, note, format = written) {
  const control = element(tag, { autocapitalize: "off", spellcheck: false, ...attributes });
  const isBlank = () => !(attributes.inputmode ? control.value.trim() : control.value);
  const write = (value) => (control.value = value === undefined || value === null ? "" : format(value));
  return { control, note, write, read: () => (isBlank() ? undefined : parse(control.value)) };
}

/** The element for one setting, a `note` on how to type it, and `read` and `write`; undefined is the default. */
function editor(schema, required) {
  const preset = schema.default ?? undefined;
  if (schema.enum) return choice(schema.enum, preset);
  if (schema.type === "boolean") return choice([true, false], preset);
  const placeholder = typeof preset === "object" ? undefined : preset;
  const area = { rows: 1, placeholder };
  if (isNumeric(schema)) return typed("input", readNumber, { placeholder, inputmode: "decimal" });
  if (schema.type === "array" && isNumeric(schema.items)) {
    const readNumbers = (text) => (text.match(/[^\s,[\]]+/g) ?? []).map(readNumber);
    return typed("input", readNumbers, {}, "Separate with commas.", (numbers) => [numbers].flat().join(", "));
  }
  if (schema.type === "array") {
    const orJson = schema.pick || schema.items.format === "path" ? "" : ', or JSON such as ["\\n"]';
    return typed("textarea", readTexts, area, `One per line${orJson}.`, writeTexts);
  }
  if (schema.type !== "string") return typed("textarea", readJson, area, "As JSON.");
  if (schema.pick || schema.format === "path") return typed("input", String, { placeholder, list: listOf(schema.pick ?? "paths") });
  if (required || schema.pattern) return typed("input", String, { placeholder });
  if (schema.minLength) return typed("textarea", String, area);
  return typed("textarea", (text) => (text === '""' ? "" : text), area, 'Type "" for empty.', (text) => text || '""');
}

function field(name, schema, required, definitions) {
  if (schema.properties) {
    const inner = new SchemaForm(schema, definitions, Object.keys(schema.properties));
    const read = () => (Object.keys(inner.values()).length ? inner.values() : undefined);
    const write = (values) => inner.load(values ?? {});
    return { node: element("fieldset", {}, element("legend", {}, name), inner.node), read, write };
  }
  const { control, read, write, note } = editor(schema, required);
  const id = `field-${++fieldCount}`;
  const hint = element("small", { id: `${id}-hint` }, [schema.description, note].filter(Boolean).join(" "));
  fill(control, { id, "aria-describedby": hint.id }).required = required;
  const isShort = isNumeric(schema) || control.tagName === "SELECT";
  const label = element("label", { for: id }, name);
  const refusal = element("small", { class: "error" });
  const node = element("div", { class: isShort ? "field short" : "field" }, label, control, refusal, hint);
  if (schema.pick && schema.type === "array") control.after(picker(schema.pick, name, (one) => write([...new Set([...(read() ?? []), one])])));
  return { node, refusal, read, write };
}

export class SchemaForm {
  /** The settings named in `leading` come first; the rest fold away. */
  constructor(schema, definitions, leading) {
    this.fields = new Map();
    this.typed = new Set();
    for (const [name, property] of Object.entries(schema.properties)) {
      const required = schema.required?.includes(name) ?? false;
      const made = field(name, simplify(property, definitions), required, definitions);
      this.fields.set(name, made);
      made.node.addEventListener("input", () => {
        this.typed.add(name);
        if (made.refusal) show(made.refusal);
      });
    }
    const grid = (names) => element("div", { class: "fields" }, ...names.map((name) => this.fields.get(name).node));
    const rest = [...this.fields.keys()].filter((name) => !leading.includes(name));
    this.node = element("div", { class: "stack" }, grid(leading));
    if (rest.length) this.node.append(element("details", {}, element("summary", {}, "More settings"), grid(rest)));
  }

  values() {
    const entries = [...this.fields].map(([name, { read }]) => [name, read()]);
    return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
  }

  /** Fills in those of the values that the form has a field for. */
  suggest(values) {
    for (const [name, { write }] of this.fields) if (name in values) write(values[name]);
  }

  /** The same, and every other field goes back to its default. */
  load(values) {
    for (const [name, { write }] of this.fields) write(values[name]);
  }

  /** Null for a field that was typed back to its default. */
  typedValues() {
    return Object.fromEntries([...this.typed].map((name) => [name, this.fields.get(name).read() ?? null]));
  }

  /** As if only these had been typed. */
  restore(values) {
    this.load(values);
    this.typed = new Set(Object.keys(values).filter((name) => this.fields.has(name) && values[name] !== undefined));
  }

  /** Loads the fields that nobody has typed in, and names the others where they differ. */
  fillUntyped(values) {
    for (const [name, { write }] of this.fields) if (!this.typed.has(name)) write(values[name]);
    const differs = ([name, value]) => value !== null && JSON.stringify(value) !== JSON.stringify(values[name]);
    return Object.entries(this.typedValues()).filter(differs).map(([name]) => name);
  }

  /** Unfolds the settings if one that is set would be out of sight. */
  reveal() {
    for (const { node, read } of this.fields.values()) if (read() !== undefined) unfold(node);
  }

  /** Takes the keyboard, and the message, to the setting that a server's message begins with or tells the user to set. */
  pointAt(error) {
    const names = [error.message.match(/^(?:parameters\.)?(\w*)[:.[]/), error.message.match(/\b[Ss]et(?:ting)? (\w+)/)];
    const meant = names.map((found) => this.fields.get(found?.[1])).find((each) => each && !each.node.hidden);
    if (!meant) return;
    unfold(meant.node);
    if (meant.refusal) show(meant.refusal, error.message);
    meant.node.querySelector("input, select, textarea").focus({ preventScroll: true });
    meant.node.scrollIntoView({ block: "center" });
    error.isBesideItsField = Boolean(meant.refusal);
  }

  clearRefusals() {
    for (const { refusal } of this.fields.values()) if (refusal) show(refusal);
  }
}

const unfold = (node) => node.closest("details")?.setAttribute("open", "");
