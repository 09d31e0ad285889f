// The deployment's figures, fetched once a second.

import { chart } from "./chart.js";
import { play } from "./inspector.js";
import { count, duration, element, fill, json, meter, percent, table } from "./page.js";

const MAX_POINTS = 600;
const SMOOTHED_POINTS = 5; // the trainer reports in bursts
const STALE_S = 10;

function throughput(point, index, points) {
  const before = points[Math.max(index - SMOOTHED_POINTS, 0)];
  const seconds = (point.at_ms - before.at_ms) / 1000;
  return seconds > 0.5 ? (point.events - before.events) / seconds : null;
}

const curve = (field, colour) => [{ colour, read: (point) => point[field] }];
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const CHARTS = [
  { title: "Throughput", note: "events learned a second", format: compact, series: [{ colour: "good", read: throughput }] },
  { title: "Lag", note: "records in Kafka that are not yet applied", format: compact, series: curve("lag", "other") },
  { title: "Feedback to list", note: "median delay, in this process", format: duration, series: curve("feedback_to_list_s", "other") },
  { title: "Closed window to weights", note: "median delay, in this process", format: duration, series: curve("window_to_weights_s", "other") },
  {
    title: "Log-loss",
    note: "of clicks, each predicted before its label",
    format: (loss) => loss.toFixed(3),
    fromZero: false,
    series: curve("log_loss", "good"),
  },
  {
    title: "Calibration",
    note: "predicted over observed; 1 is right",
    format: (ratio) => ratio.toFixed(2),
    fromZero: false,
    ideal: 1,
    ceiling: 2, // a new model is far out, and would flatten all that follows
    series: [
      { name: "click", colour: "good", read: (point) => point.calibration.click },
      { name: "dislike", colour: "bad", read: (point) => point.calibration.dislike },
      { name: "served first", colour: "other", read: (point) => point.served_calibration },
    ],
  },
];

const pill = (colour, text) => element(`span.pill.${colour}`, {}, text);

function state({ overview, age_s, unready }) {
  if (!overview) return [pill("warn", unready ?? "starting")];
  const { partitions, live_partitions: live } = overview;
  const alarms = [
    unready && pill("warn", unready),
    age_s > STALE_S && pill("bad", `figures are ${duration(age_s)} old`),
    live < partitions && pill("bad", `${partitions - live} of ${partitions} partitions have no worker`),
    !overview.live_trainer && pill("bad", "no trainer"),
    overview.paused && pill("warn", "learning is paused"),
    overview.held && pill("bad", "a worse model is held back"),
    overview.click_fall !== null && pill("bad", `clicks fell to ${Math.round(100 * overview.click_fall)}%`),
    ...overview.stalls.map((stall) => pill("bad", stall)),
    // On Kafka an outage is one of the stalls.
    overview.click_outage && !overview.stalls.length && pill("bad", "clicks have stopped"),
  ].filter(Boolean);
  return [
    overview.simulated && pill("warn", "simulated feed: made-up users, no broker"),
    overview.model && pill("faint", `${overview.model}, version ${count(overview.model_version)}`),
    ...(alarms.length ? alarms : [pill("good", "learning")]),
    overview.warm_up_left > 0 && pill("faint", `a changed model warms up for ${count(overview.warm_up_left)} more impressions`),
    overview.label_wait_ms > 0 && pill("warn", `feedback is ${duration(overview.label_wait_ms / 1000)} late`),
    overview.misfits.length > 0 && pill("warn", "some inputs do not fit"),
    overview.drifts > 0 && pill("warn", `loss drifts: ${count(overview.drifts)}`),
    overview.dropped_updates > 0 && pill("warn", `dropped updates: ${count(overview.dropped_updates)}`),
  ];
}

function share(part, whole, name, things, colour) {
  const fraction = whole ? part / whole : 0;
  return [
    element("p", {}, `${percent(fraction)} ${name} `, element("span.faint", {}, `of ${count(whole)} ${things}`)),
    meter(fraction, colour),
  ];
}

function outcomes({ learned, open_impressions, skipped }) {
  const reasons = Object.entries(skipped).filter(([, number]) => number);
  return [
    ["shown", learned.impressions],
    ["clicked", learned.clicks],
    ["disliked", learned.dislikes],
    ...Object.entries(learned.actions),
    ...(learned.undos ? [["undone", learned.undos]] : []),
    ["window open", open_impressions],
    ...reasons.map(([reason, number]) => [`skipped: ${reason.replaceAll("_", " ")}`, number]),
  ].flatMap(([name, number]) => [element("dt", {}, name), element("dd", {}, count(number))]);
}

function kinds({ learned, losses, calibration, stopped }) {
  const names = new Set(["click", "dislike", ...Object.keys(learned.actions), ...stopped]);
  const figure = (values, name, digits) => (Object.hasOwn(values, name) ? values[name].toFixed(digits) : "–");
  const rows = [...names].map((name) => [
    stopped.includes(name) ? `${name} (stopped)` : name,
    figure(losses, name, 3),
    figure(calibration, name, 2),
  ]);
  return [table(["kind", "loss", "predicted over observed"], rows)];
}

function inputs({ items_with_attributes, users_with_attributes, join_rate, misfits }) {
  const shares = [
    [items_with_attributes, "of shown items have attributes"],
    [users_with_attributes, "of users have attributes"],
    [join_rate, "of feedback meets its impression"],
  ].map(([part, words]) =>
    element("div", {}, element("p", {}, `${part === null ? "–" : percent(part)} `, element("span.faint", {}, words)), meter(part ?? 0, "other")),
  );
  return [element("div.trio", {}, ...shares), ...misfits.map((misfit) => element("p.warn", {}, misfit))];
}

function letters({ dead_letters: total, latest_dead_letters: latest }) {
  return [
    element(total ? "b.bad" : "b", {}, count(total)),
    !total && element("p.faint", {}, "Records that cannot be used are listed here, with the reason."),
    ...latest.map(({ reason, topic, partition, offset }) =>
      element("p", {}, `${reason} `, element("span.faint", {}, `${topic}, partition ${partition}, offset ${offset}`)),
    ),
  ];
}

let points = [];

async function refresh() {
  const readings = await json(`overview?after=${points.at(-1)?.at_ms ?? 0}`);
  const { overview } = readings;
  points = [...points, ...readings.points].slice(-MAX_POINTS);
  fill("state", state(readings));
  fill("charts", CHARTS.map((one) => chart(one, points)));
  if (!overview) return;
  fill("classes", [
    ...share(overview.uniform_users, overview.users, "uniform", "users", "good"),
    ...share(overview.frequent_items, overview.items, "frequent", "items", "other"),
  ]);
  fill("outcomes", outcomes(overview));
  fill("kinds", kinds(overview));
  fill("inputs", inputs(overview));
  fill("letters", letters(overview));
  if (overview.simulated) play();
}

for (;;) {
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    points = []; // a process that comes back counts from its own start
    fill("state", [pill("bad", `no answer: ${error.message}`)]);
  }
  await new Promise((done) => setTimeout(done, 1000));
}
