// The first section: whether the feed is getting better, and each kind's rate over time.

import { Chart, rowsOf } from "./chart.js";
import { age, duration, moment } from "./format.js";
import { TONES, balanceOf, clearChanges, interval, kindOf, kindsIn, relative, toneOf } from "./kinds.js";
import { byId, element, fill, pill } from "./page.js";

const QUIET_MS = 60_000; // beyond the wait for labels

const charts = new Map();
let chosen = 0; // of the histories
let redraw;

/** The latest trend; or, if a young feed's clicks have levelled off, how far it has come. */
function leading({ trends, since_start: sinceStart = {} }) {
  const isClear = (changes) => changes.click?.better != null;
  const isOverall = !isClear(trends) && isClear(sinceStart) && !["worse", "mixed"].includes(balanceOf(trends));
  return { isOverall, changes: isOverall ? sinceStart : trends };
}

function headline(feed, isCurrent) {
  const [is, has] = isCurrent ? ["is", "has"] : ["was", "had"];
  if (!Object.keys(feed.rates).length) return "No feedback has been measured yet.";
  const { isOverall, changes } = leading(feed);
  const [balance, clear] = [balanceOf(changes), clearChanges(changes, feed)];
  if (balance === "early") return `There ${is} not yet enough feedback to tell whether the feed ${is} getting better.`;
  if (isOverall) return `The feed ${has} ${{ better: "improved", worse: "got worse", mixed: "changed both ways" }[balance]} since it began: ${clear}.`;
  const state = { better: "getting better", worse: "getting worse", mixed: "changing both ways", same: "holding steady" }[balance];
  return `The feed ${is} ${state}: ${clear || "no clear change in feedback"}.`;
}

/** The click rate of the first tenth of the impressions. The first step alone may have only a few. */
function opening({ impressions, rates }) {
  const enough = impressions.reduce((sum, count) => sum + count, 0) / 10;
  let [shown, clicks] = [0, 0];
  for (let at = 0; shown < enough; at++) [shown, clicks] = [shown + impressions[at], clicks + impressions[at] * rates.click[at]];
  return clicks / shown;
}

function basis(feed, simulated, quietMs) {
  const [whole] = feed.history;
  const first = whole?.rates.click?.findIndex((rate) => rate !== null) ?? -1;
  if (first < 0 || feed.rates.click === undefined) return ["An impression counts here once its window has closed."];
  const [span, { format }] = [`${duration(feed.span_ms / 1000)}${simulated ? " of simulated time" : ""}`, kindOf("click", feed)];
  return [
    quietMs && element("b.warn", {}, `The newest impression here was shown ${age(quietMs)} ago. `),
    `This compares the last ${span} with ${leading(feed).isOverall ? "the first tenth of the feed's life" : "the stretch before"}. `,
    `Since ${moment(whole.start_ms + first * whole.step_ms, simulated)}, the click rate has gone from ${format(opening(whole))} to ${format(feed.rates.click)}.`,
  ];
}

function rows({ start_ms, step_ms, rates }, name, until) {
  const steps = (rates[name] ?? []).flatMap((rate, at) => (rate === null ? [] : [{ rate, at }]));
  const middle = (start) => (start + Math.min(start + step_ms, Math.max(until, start))) / 2;
  return rowsOf(steps, ({ rate, at }) => [middle(start_ms + at * step_ms), rate], (one, next) => next.at > one.at + 1);
}

function trend(found) {
  if (!found || found.verdict === "too early") return pill("faint", "no clear trend yet");
  const words = { rising: "▲", falling: "▼", steady: "no clear change:" }[found.verdict];
  const amount = found.change === null ? "from none" : relative(found.change);
  return element("span", {}, pill(toneOf(found), `${words} ${amount}`), found.low !== null && element("small", {}, interval(found)));
}

function ranges(history) {
  const button = ({ step_ms, impressions }, index) =>
    element("button", { value: index, ariaPressed: `${index === chosen}` }, `Last ${duration((step_ms * impressions.length) / 1000)}`);
  return history.length > 1 ? history.map(button) : [];
}

export function drawFeed(status, reading) {
  redraw = () => drawFeed(status, reading);
  const [{ feed, simulated }, { now, windowMs, isLive }] = [status, reading];
  const freshMs = windowMs + status.label_wait_ms + QUIET_MS;
  const quietMs = feed.until_ms && now - feed.until_ms > freshMs ? now - feed.until_ms : 0;
  const [isCurrent, { changes }] = [isLive && !quietMs, leading(feed)];
  fill(byId("headline"), [headline(feed, isCurrent)]);
  byId("verdict").className = `card ${isCurrent ? TONES[balanceOf(changes)] : "faint"}`;
  fill(byId("basis"), basis(feed, simulated, quietMs));
  if (!feed.history[chosen]) chosen = 0;
  fill(byId("ranges"), ranges(feed.history));

  const [kinds, series] = [kindsIn(feed.rates, feed), feed.history[chosen]];
  for (const [name, chart] of charts) {
    if (!kinds.some((kind) => kind.name === name)) charts.delete(name) && chart.remove();
  }
  // Events may be far older than the clock, so the axis runs only a little way past them.
  const until = series ? Math.min(now, feed.until_ms + (feed.until_ms - series.start_ms) / 4) : now;
  for (const { name, title, unit, colour, format } of kinds) {
    const note = simulated ? `${unit}, simulated` : unit;
    if (!charts.has(name)) charts.set(name, new Chart(byId("feed-charts"), { title, note, format, series: [{ colour }] }));
    const latest = feed.until_ms ? [feed.until_ms, feed.rates[name]] : [];
    const period = feed.span_ms && `over the last ${duration(feed.span_ms / 1000)}`;
    charts.get(name).draw(series ? rows(series, name, feed.until_ms) : [], { now, until, simulated, freshMs, latest, period, change: trend(changes[name]) });
  }
}

byId("ranges").onclick = ({ target }) => {
  if (!target.matches("button")) return;
  chosen = Number(target.value);
  redraw();
};
