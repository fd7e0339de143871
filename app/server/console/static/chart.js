// Small line charts: one for each loss term, since their scales differ, and one of a promise over time.

import { element, figure, fill, percent, when } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [300, 140, 52, 294, 8, 120];

const shape = (tag, ...contents) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...contents);

const short = (value) => (value && (Math.abs(value) < 0.01 || Math.abs(value) >= 1000) ? value.toExponential(1) : value.toPrecision(3));

/** `series` maps names to lists of [x, y]. Each axis is {low, high, write}. */
function chart(title, series, across, up, level) {
  const x = (value) => LEFT + ((RIGHT - LEFT) * (value - across.low)) / (across.high - across.low || 1);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * (value - up.low)) / (up.high - up.low || 1);
  const label = (text, x, y, anchor = "end") => shape("text", { x, y, "text-anchor": anchor }, text);
  const drawing = shape(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title}, up to ${across.write(across.high)}` },
    shape("path", { class: "axis", d: `M${LEFT} ${TOP}V${BOTTOM}H${RIGHT}${level ? `M${LEFT} ${y(level)}H${RIGHT}` : ""}` }),
    label(up.write(up.high), LEFT - 5, TOP + 6),
    label(up.write(up.low), LEFT - 5, BOTTOM),
    label(across.write(across.low), LEFT, HEIGHT - 4, "start"),
    label(across.high > across.low ? across.write(across.high) : "", RIGHT, HEIGHT - 4),
  );
  const caption = element("figcaption", { class: "row" }, element("b", {}, title));
  for (const [name, points] of series.filter(([, points]) => points.length)) {
    const [lastX, lastY] = points.at(-1);
    const line = shape("polyline", { points: points.map(([along, value]) => `${x(along)},${y(value)}`).join(" ") });
    drawing.append(shape("g", { class: name }, line, shape("circle", { cx: x(lastX), cy: y(lastY), r: 2.5 })));
    caption.append(element("small", { class: name }, `${name} ${up.write(lastY)}`));
  }
  return element("figure", {}, caption, drawing);
}

const seriesOf = (points, along, name) => points.filter((point) => typeof point[name] === "number").map((point) => [point[along], point[name]]);

function lossChart(term, curves) {
  const series = Object.entries(curves).map(([name, points]) => [name, seriesOf(points, "step", term)]);
  const [steps, values] = [0, 1].map((axis) => series.flatMap(([, points]) => points.map((point) => point[axis])));
  const across = { low: 0, high: Math.max(...steps), write: (step) => `step ${figure(step)}` };
  return chart(term, series, across, { low: Math.min(...values), high: Math.max(...values), write: short });
}

/** The bound is the least that the accuracy can plausibly be. A line marks the promised level. */
export function historyChart(points, level) {
  const series = ["accuracy", "bound", "coverage", "unfamiliar"].map((name) => [name, seriesOf(points, "time", name)]);
  const across = { low: points[0].time, high: points.at(-1).time, write: (time) => when(1000 * time) };
  return chart(`Promised: ${percent(level)}`, series, across, { low: 0, high: 1, write: percent }, level);
}

/** `curves` has `train` and `validation`, each a list of `{step, ...terms}`. */
export function lossCharts(curves) {
  const terms = Object.keys(curves.train[0] ?? {}).filter((name) => name !== "step");
  return [...new Set(["total", ...terms])].map((term) => lossChart(term, curves));
}
