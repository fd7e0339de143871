// One small chart for each loss term, since their scales differ.

import { element, figure, fill } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [300, 140, 52, 294, 8, 120];

const shape = (tag, ...contents) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...contents);

const short = (value) => (value && (Math.abs(value) < 0.01 || Math.abs(value) >= 1000) ? value.toExponential(1) : value.toPrecision(3));

function chart(term, curves) {
  const series = Object.entries(curves).filter(([, points]) => points.length && term in points[0]);
  const all = series.flatMap(([, points]) => points);
  const lastStep = Math.max(...all.map((point) => point.step));
  const [low, high] = [Math.min, Math.max].map((extreme) => extreme(...all.map((point) => point[term])));
  const x = (point) => LEFT + ((RIGHT - LEFT) * point.step) / lastStep;
  const y = (point) => BOTTOM - ((BOTTOM - TOP) * (point[term] - low)) / (high - low || 1);
  const label = (text, x, y, anchor = "end") => shape("text", { x, y, "text-anchor": anchor }, text);

  const drawing = shape(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${term} over ${lastStep} steps` },
    shape("path", { class: "axis", d: `M${LEFT} ${TOP}V${BOTTOM}H${RIGHT}` }),
    label(short(high), LEFT - 5, TOP + 6),
    label(short(low), LEFT - 5, BOTTOM),
    label("0", LEFT, HEIGHT - 4, "start"),
    label(`step ${figure(lastStep)}`, RIGHT, HEIGHT - 4),
  );
  const caption = element("figcaption", { class: "row" }, element("b", {}, term));
  for (const [name, points] of series) {
    const last = points.at(-1);
    const line = shape("polyline", { points: points.map((point) => `${x(point)},${y(point)}`).join(" ") });
    drawing.append(shape("g", { class: name }, line, shape("circle", { cx: x(last), cy: y(last), r: 2.5 })));
    caption.append(element("small", { class: name }, `${name} ${short(last[term])}`));
  }
  // One point is no curve, and the caption has its value.
  return element("figure", {}, caption, ...(series.some(([, points]) => points.length > 1) ? [drawing] : []));
}

/** `curves` has `train` and `validation`, each a list of `{step, ...terms}`. */
export function lossCharts(curves) {
  const terms = Object.keys(curves.train[0] ?? {}).filter((name) => name !== "step");
  return [...new Set(["total", ...terms])].map((term) => chart(term, curves));
}
