// A card with the latest value of each series above its curve, which uPlot draws.

import { age, moment, tick } from "./format.js";
import { element, fill } from "./page.js";

const LEAST_SPAN_MS = 10_000;
const DARK = matchMedia("(prefers-color-scheme: dark)");
const PROBE = document.body.appendChild(element("i", { hidden: true }));
const FONT = `11px ${getComputedStyle(document.body).fontFamily}`;

/** A canvas cannot use the style sheet's colours until an element has resolved them. */
function colourOf(name, opacity = 1) {
  return () => {
    PROBE.className = name;
    return getComputedStyle(PROBE).color.replace("rgb(", "rgba(").replace(")", `, ${opacity})`);
  };
}

const [FAINT, GRID] = [colourOf("faint"), colourOf("faint", 0.16)];

/** Rows of a time and values, with an empty one wherever `isBreak` parts two readings. */
export function rowsOf(readings, row, isBreak) {
  return readings.flatMap((reading, index) => {
    const own = row(reading, index);
    return index && isBreak(readings[index - 1], reading) ? [[own[0] - 0.5], own] : [own];
  });
}

/** The values that no line leads on from, each of which gets a dot. */
const ends = (plot, series) => plot.data[series].flatMap((value, at, all) => (value !== null && all[at + 1] == null ? [at] : []));

function options({ series, format, range, ideal }, isSimulated) {
  const axis = { stroke: FAINT, font: FONT, ticks: { show: false }, gap: 6 };
  const curves = series.map(({ colour, dash }) => ({
    stroke: colourOf(colour),
    fill: series.length === 1 && !range ? colourOf(colour, 0.1) : undefined,
    width: 2,
    dash,
    points: { show: false, filter: ends, size: 5, fill: colourOf(colour) },
  }));
  const rule = { stroke: FAINT, width: 1, dash: [3, 4], spanGaps: true, points: { show: false } };
  return {
    width: 0,
    height: 0,
    ms: 1,
    padding: [8, 24, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, points: { show: false }, bind: { dblclick: () => null } },
    scales: { y: { range: range ?? ((_, low, high) => [0, 1.12 * high || 1]) } },
    series: [{}, ...curves, ...(ideal ? [rule] : [])],
    axes: [
      { ...axis, size: 22, space: 84, grid: { show: false }, values: (_, at, __, ___, step) => at.map((ms) => tick(ms, step, isSimulated())) },
      { ...axis, size: 54, space: 28, grid: { stroke: GRID, width: 1 }, values: (_, at) => at.map((value) => (value ? format(value) : "0")) },
    ],
  };
}

/**
 * The design has a `title`, a `note`, a `format` for values, and `series`, each with a `colour` and
 * perhaps a `name` and a `dash`. `range` replaces an axis from zero, and `ideal` draws a rule.
 */
export class Chart {
  #design;
  #plot;
  #rows = [];
  #shown = {};
  #values = element("div.values", {});
  #change = element("span.change", {});
  #when = element("span.when", {});
  #canvas = element("div.plot", { tabIndex: 0, role: "img" });
  #readout = element("div.readout", {}, this.#values, this.#change, this.#when);
  #resizing = new ResizeObserver(([{ contentRect: box }]) => this.#plot.setSize({ width: box.width, height: box.height }));
  #redraw = () => this.#plot.redraw();

  constructor(parent, design) {
    const { title, note } = (this.#design = design);
    this.card = element("figure.card.chart", {}, element("figcaption", {}, element("h3", {}, title), element("p", {}, note)), this.#readout, this.#canvas);
    parent.append(this.card);
    const hooks = { setCursor: [() => this.#drawValues()] };
    this.#plot = new uPlot({ ...options(design, () => this.#shown.simulated), hooks }, this.#columns(), this.#canvas);
    this.#resizing.observe(this.#canvas);
    DARK.addEventListener("change", this.#redraw);
    this.#canvas.onkeydown = (event) => this.#step(event);
    this.#canvas.onblur = () => {
      this.#readout.ariaLive = null;
      this.#plot.setCursor({ left: -10, top: -10 });
    };
  }

  /** The axis runs to `until`, or `now`. The row `latest`, or the last, shows its age past `freshMs`. */
  draw(rows, shown) {
    [this.#rows, this.#shown] = [rows, shown];
    const max = Math.max(shown.until ?? shown.now, rows.at(-1)?.[0] ?? 0);
    this.#plot.batch(() => {
      this.#plot.setData(this.#columns());
      this.#plot.setScale("x", { min: Math.min(rows[0]?.[0] ?? max, max - LEAST_SPAN_MS), max });
    });
    this.#canvas.ariaLabel = this.#inWords();
    this.#drawValues();
  }

  remove() {
    this.#resizing.disconnect();
    DARK.removeEventListener("change", this.#redraw);
    this.#plot.destroy();
    this.card.remove();
  }

  #columns() {
    const { series, ideal } = this.#design;
    const column = (index) => this.#rows.map((row) => row[index] ?? null);
    return [column(0), ...series.map((_, index) => column(index + 1)), ...(ideal ? [this.#rows.map(() => ideal)] : [])];
  }

  #filled() {
    return this.#rows.filter((row) => row.slice(1).some((value) => value != null));
  }

  #drawValues() {
    const { series, format } = this.#design;
    const { now, freshMs, simulated, latest, period, change } = this.#shown;
    const pointed = this.#rows[this.#plot?.cursor.idx];
    const [ms, ...values] = pointed ?? latest ?? this.#filled().at(-1) ?? [];
    const written = series.map(({ name, colour }, index) =>
      element("span", {}, element(`b.${colour}`, {}, values[index] == null ? "–" : format(values[index])), name && element("small", {}, name)),
    );
    const isOld = !pointed && now - ms > freshMs;
    fill(this.#values, written);
    fill(this.#when, [pointed ? `at ${moment(ms, simulated)}` : isOld ? `${age(now - ms)} ago` : period]);
    fill(this.#change, [!pointed && change]);
    this.card.classList.toggle("old", isOld);
  }

  #inWords() {
    const { title, series, format } = this.#design;
    const { simulated } = this.#shown;
    const curves = series.map(({ name }, index) => {
      const points = this.#rows.map((row) => [row[0], row[index + 1]]).filter(([, value]) => value != null);
      if (!points.length) return `${name ?? ""} No values yet.`;
      const values = points.map(([, value]) => value);
      const [first, last] = [points[0], points.at(-1)].map(([ms, value]) => `${format(value)} at ${moment(ms, simulated)}`);
      return `${name ?? ""} From ${first} to ${last}; lowest ${format(Math.min(...values))}, highest ${format(Math.max(...values))}.`;
    });
    const gaps = this.#rows.filter((row) => row.length === 1).length;
    const notes = [gaps && `Gaps with no data: ${gaps}.`, simulated && "Times are simulated.", "The arrow keys read each value."];
    return [`${title}.`, ...curves, ...notes].filter(Boolean).join(" ");
  }

  #step(event) {
    const rows = this.#filled();
    const last = rows.length - 1;
    const pointed = rows.indexOf(this.#rows[this.#plot.cursor.idx]);
    const at = { ArrowLeft: pointed < 0 ? last : pointed - 1, ArrowRight: pointed < 0 ? last : pointed + 1, Home: 0, End: last }[event.key];
    if (!rows[at] || event.altKey) return;
    event.preventDefault();
    this.#readout.ariaLive = "polite";
    this.#plot.setCursor({ left: this.#plot.valToPos(rows[at][0], "x"), top: 0 });
  }
}
