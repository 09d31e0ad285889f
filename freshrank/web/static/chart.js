// A card with the latest value of each series above its curve.

import { duration, element } from "./page.js";

function drawing(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

/** Round ends, with a round middle, that hold all the values. */
function scale(values, fromZero) {
  const low = fromZero ? 0 : Math.min(...values);
  const high = Math.max(...values);
  if (!(high > low)) return high > 0 ? [0, 2 * high] : [0, 2];
  for (let power = 10 ** Math.floor(Math.log10((high - low) / 2)); ; power *= 10) {
    for (const step of [1, 2, 3, 5].map((digit) => digit * power)) {
      const bottom = Math.floor(low / step) * step;
      if (bottom + 2 * step >= high) return [bottom, bottom + 2 * step];
    }
  }
}

/** Each series has a `colour`, perhaps a `name`, and `read(point, index, points)`. */
export function chart({ title, note, series, format, fromZero = true, ideal, ceiling = Infinity }, points) {
  const curves = series.map(({ read }) =>
    points.map((point, index) => [point.at_ms, read(point, index, points)]).filter(([, value]) => value != null),
  );
  const values = curves.flat().map(([, value]) => Math.min(value, ceiling));
  const [low, high] = scale(ideal ? [...values, ideal] : values, fromZero);
  const end = points.at(-1)?.at_ms ?? 0;
  const span = Math.max(end - (points[0]?.at_ms ?? 0), 10000);
  const x = (ms) => (100 * (1 - (end - ms) / span)).toFixed(2);
  const y = (value) => ((100 * (high - Math.min(value, ceiling))) / (high - low)).toFixed(2);

  const svg = drawing("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true });
  svg.append(drawing("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }));
  if (ideal) svg.append(drawing("path", { class: "ideal", d: `M0 ${y(ideal)}H100` }));
  const latest = series.map(({ name, colour }, index) => {
    const curve = curves[index];
    if (curve.length) {
      const line = `M${curve.map(([ms, value]) => `${x(ms)} ${y(value)}`).join("L")}h0`;
      if (series.length === 1) svg.append(drawing("path", { class: `area ${colour}`, d: `${line}V100H${x(curve[0][0])}` }));
      svg.append(drawing("path", { class: colour, d: line }));
    }
    const value = curve.length ? format(curve.at(-1)[1]) : "–";
    return element("span", {}, element(`b.${colour}`, {}, value), name && element("small", {}, name));
  });

  const labels = (texts) => texts.map((text) => element("span", {}, text));
  return element(
    "section.card.chart",
    {},
    element("div.title", {}, element("h2", {}, title), element("div.now", {}, ...latest)),
    element("p.faint", {}, note),
    element(
      "div.plot",
      {},
      element("div.ticks", {}, ...labels(values.length ? [high, (low + high) / 2, low].map((tick) => (tick ? format(tick) : "0")) : [])),
      element("div.canvas", {}, svg),
      element("div.span", {}, ...labels([`${duration(span / 1000)} ago`, "now"])),
    ),
  );
}
