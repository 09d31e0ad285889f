// The section on health: problems, lag and delays, dead letters, and what became of the events.

import { Chart } from "./chart.js";
import { FRESH_MS } from "./curves.js";
import { compact, count, duration, percent } from "./format.js";
import { byId, element, fill, meter, pill, prose } from "./page.js";
import { problems } from "./problems.js";

const chart = (title, note, format, range) => new Chart(byId("health-charts"), { title, note, format, range, series: [{ colour: "other" }] });
const lag = chart("Lag", "records not yet applied", compact, (_, low, high) => [0, Math.max(1.12 * high, 4)]);
const throughput = chart("Throughput", "events learned a second", compact);
const toList = chart("Feedback to list", "median delay, in this process", duration);
const toWeights = chart("Window to weights", "median delay, in this process", duration);

/** Over the last few reports, since the trainer learns in bursts. */
const pace = (point, [first]) => [first && (1000 * (point.events - first.events)) / (point.reported_ms - first.reported_ms)];

const facts = (pairs) => pairs.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);

function outcomes({ learned, open_impressions, skipped }) {
  const reasons = Object.entries(skipped).filter(([, number]) => number);
  const counts = [
    ["shown", learned.impressions],
    ["clicked", learned.clicks],
    ["disliked", learned.dislikes],
    ...Object.entries(learned.actions),
    ...(learned.undos ? [["undone", learned.undos]] : []),
    ["window open", open_impressions],
    ...reasons.map(([reason, number]) => [`skipped: ${reason.replaceAll("_", " ")}`, number]),
  ];
  return facts(counts.map(([name, number]) => [name, count(number)]));
}

function inputs(status) {
  const shares = [
    [status.join_rate, "of feedback meets its impression"],
    [status.items_with_attributes, "of shown items have attributes"],
    [status.users_with_attributes, "of users have attributes"],
    [status.users ? status.uniform_users / status.users : null, `of ${count(status.users)} users click at an even pace`],
    [status.items ? status.frequent_items / status.items : null, `of ${count(status.items)} items are clicked often`],
  ];
  return shares.flatMap(([part, words]) => [
    element("p", {}, `${part === null ? "–" : percent(part)} `, element("span.faint", {}, words)),
    meter(part ?? 0, "other"),
  ]);
}

function letters({ dead_letters: total, latest_dead_letters: latest = [] }) {
  return [
    element(total ? "b.bad" : "b", {}, count(total)),
    !total && element("p.faint", {}, "Records that cannot be used are listed here, with the reason."),
    ...latest.map(({ reason, topic, partition, offset }) =>
      element("p", {}, `${reason} `, element("span.faint", {}, `${topic}, partition ${partition}, offset ${offset}`)),
    ),
  ];
}

export function drawHealth(status, curves, { now, patienceMs, isLive }) {
  const { simulated } = status;
  const found = problems(status).map(({ colour, name, sentence }) => element("li", {}, pill(colour, name), element("span", {}, ...prose(sentence))));
  const none = element("li.faint", {}, isLive ? "No problem is reported." : "No problem had been reported at the last reading.");
  fill(byId("problems"), found.length ? found : [none]);
  const own = { now, simulated, freshMs: FRESH_MS };
  lag.draw(curves.ofServer((point) => [point.lag]), own);
  throughput.draw(curves.ofTrainer(pace, patienceMs), { ...own, freshMs: patienceMs });
  toList.draw(curves.ofServer((point) => [point.feedback_to_list_s]), own);
  toWeights.draw(curves.ofServer((point) => [point.window_to_weights_s]), own);
  fill(byId("letters"), letters(status));
  fill(byId("outcomes"), outcomes(status));
  fill(byId("inputs"), inputs(status));
}
