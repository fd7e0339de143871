// Building the page. A string only ever becomes a text node, never markup.

import { Outage } from "./api.js";

export const byId = (id) => document.getElementById(id);

/** Sets the attributes that are not undefined, and appends the children. */
export function fill(node, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

export const element = (tag, ...contents) => fill(document.createElement(tag), ...contents);

/** Leaves equal content alone, so that a refresh keeps the reader's selection and is not announced again. */
export function show(parent, ...children) {
  const next = fill(parent.cloneNode(), {}, ...children.filter(Boolean));
  if (!next.isEqualNode(parent)) parent.replaceChildren(...next.childNodes);
}

export const badge = (text, tone = text) => element("span", { class: `badge ${tone}` }, text);

export const fact = (name, value) => element("span", { class: name }, `${name} `, element("b", {}, value));
export const percent = (share) => `${Number((100 * share).toFixed(1))}%`;

/** A text with its spans highlighted. Their offsets count code points, and a string's count UTF-16 units. */
export function marked(text, spans) {
  const [characters, pieces] = [[...text], []];
  let done = 0;
  for (const { start, end, score } of (spans ?? []).toSorted((one, other) => one.start - other.start)) {
    const title = score === undefined ? undefined : `${percent(score)} likely to be right`;
    const from = Math.max(start, done);
    pieces.push(characters.slice(done, from).join(""), element("mark", { title }, characters.slice(from, end).join("")));
    done = Math.max(end, done);
  }
  return [...pieces, characters.slice(done).join("")];
}

/** Sets a select's options, each [value, text]. It keeps the choice, if that is still among them. */
export function offer(select, options, chosen = select.value) {
  show(select, ...options.map(([value, text]) => element("option", { value }, text)));
  const value = options.some(([each]) => each === chosen) ? chosen : "";
  if (select.value !== value) select.value = value;
}

export const figure = (number) =>
  number.toLocaleString("en", Math.abs(number) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 });

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

const isScalar = (value) => value === null || typeof value !== "object";

/** Any JSON value as nested lists of names and values. */
export function tree(value, writeNumber = figure) {
  if (value instanceof Node) return value;
  if (isScalar(value)) return typeof value === "number" ? writeNumber(value) : String(value ?? "none");
  if (!Object.keys(value).length) return "none";
  if (Array.isArray(value) && value.every(isScalar)) {
    return value.map((item) => tree(item, writeNumber)).join(typeof value[0] === "string" ? "\n" : "; ");
  }
  const list = element("dl", { class: "tree" });
  for (const [name, item] of Object.entries(value)) {
    list.append(element("div", {}, element("dt", {}, name), element("dd", {}, tree(item, writeNumber))));
  }
  return list;
}

export const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
export const counted = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;
export const isQuiet = (error) => error instanceof Outage || error.name === "AbortError";

/** A message that is off the screen is not read. */
export function showError(box, error) {
  show(box, !isQuiet(error) && error.message);
  if (!error.isBesideItsField) box.scrollIntoView({ block: "nearest" });
}

/** Resolves to whether the user agreed. The focus starts on Keep. */
export function confirmed(question, consequence, verb = "Delete") {
  const dialog = byId("confirm");
  show(byId("confirm-question"), question);
  show(byId("confirm-consequence"), consequence);
  show(dialog.querySelector(".danger"), verb);
  dialog.returnValue = "";
  for (const button of dialog.querySelectorAll("button")) {
    button.onclick = (event) => event.detail > 1 || dialog.close(button.value);
  }
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "delete")));
}

export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** The frame runs no script and loads nothing, whatever the page holds. */
export function framed(page) {
  const frame = element("iframe", { src: "console/report.html", sandbox: "allow-same-origin", title: "Full report" });
  frame.onload = () => (frame.contentDocument.documentElement.innerHTML = page);
  return frame;
}

/** A handler that runs once at a time and writes its failure into `errorBox`. */
export function action(errorBox, work) {
  let busy = false;
  return async (event) => {
    event.preventDefault();
    if (busy || (event.type === "click" && event.detail > 1)) return;
    const control = event.submitter ?? event.currentTarget;
    busy = true;
    control.ariaDisabled = true; // `disabled` would drop the keyboard's focus
    show(errorBox);
    try {
      await work(event);
    } catch (error) {
      showError(errorBox, error instanceof Outage ? new Error(`This may not have been saved. ${error.message}`) : error);
    } finally {
      busy = false;
      control.ariaDisabled = null;
    }
  };
}

/** Calls `refresh` until `signal` aborts, resting for the seconds that it returns. It ends by returning none. */
export async function poll(signal, refresh) {
  let seconds = 0;
  while (!signal.aborted) {
    try {
      seconds = await refresh();
      if (!signal.aborted) show(byId("trouble"));
    } catch (error) {
      seconds = 2;
      if (!signal.aborted) show(byId("trouble"), !isQuiet(error) && error.message);
      if (error.status === 404) return;
    }
    if (!seconds) return;
    await rest(seconds);
  }
}

export async function rest(seconds) {
  await new Promise((wake) => setTimeout(wake, seconds * 1000));
  await new Promise(requestAnimationFrame); // a hidden tab gets no frames, and so asks nothing
}
