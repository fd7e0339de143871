// Building the page. A string only ever becomes a text node, never markup.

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

export const figure = (number) =>
  number.toLocaleString("en", Math.abs(number) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 });

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

const isScalar = (value) => value === null || typeof value !== "object";

/** Any JSON value as nested lists of names and values. */
export function tree(value, writeNumber = figure) {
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

/** A handler that runs once at a time and writes its failure into `errorBox`. */
export function action(errorBox, work) {
  let busy = false;
  return async (event) => {
    event.preventDefault();
    if (busy) return;
    const control = event.submitter ?? event.currentTarget;
    busy = true;
    control.ariaDisabled = true; // `disabled` would drop the keyboard's focus
    show(errorBox);
    try {
      await work();
    } catch (error) {
      show(errorBox, error.message);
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
      if (!signal.aborted) show(byId("outage"));
    } catch (error) {
      seconds = 2;
      if (!signal.aborted) show(byId("outage"), error.message);
    }
    if (!seconds) return;
    await new Promise((wake) => setTimeout(wake, seconds * 1000));
    await new Promise(requestAnimationFrame); // a hidden tab gets no frames, and so asks nothing
  }
}
