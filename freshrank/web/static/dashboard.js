// Fetches the deployment's figures once a second, and says how old they are.

import { stopwatch, whileSeen } from "./age.js";
import { drawArms } from "./arms.js";
import { Curves, FRESH_MS } from "./curves.js";
import { drawFeed } from "./feed.js";
import { age, count } from "./format.js";
import { drawHealth } from "./health.js";
import { noteServer, play } from "./inspector.js";
import { byId, element, fill, json, pill } from "./page.js";
import { problems } from "./problems.js";
import { drawQuality } from "./quality.js";

const curves = new Curves();
let last = null; // the last answer that had figures, with the time since it was asked for
let trouble = null; // why the latest request brought none
let unready = null;
let isAsking = false;

/** Marks the parts that come from the server, or only those from the trainer. */
function markAge(parts, words) {
  for (const part of document.querySelectorAll(parts)) {
    part.classList.toggle("stale", Boolean(words));
    fill(part.querySelector(".age"), [words && pill("warn", words)]);
  }
}

function state({ simulated, model, model_version }, alarms) {
  const pills = new Map(alarms.filter(({ colour }) => colour !== "faint").map(({ name, colour }) => [name, colour]));
  return [
    simulated && pill("warn", "simulated feed: made-up users and times"),
    model && pill("faint", `${model}, version ${count(model_version)}`),
    unready && pill("warn", unready),
    ...[...pills].map(([name, colour]) => element(`a.pill.${colour}`, { href: "#health" }, name)),
  ];
}

function draw() {
  if (!last) return fill(byId("live"), [pill("warn", trouble ?? "Connecting")]);
  const { overview: status, age_s, patience_ms: patienceMs, window_ms: windowMs, since } = last;
  const ageMs = since() + 1000 * age_s;
  const isLive = !trouble && ageMs <= FRESH_MS;
  // The server's clock, which need not agree with this computer's.
  const now = status.at_ms + (status.simulated && isLive ? 0 : ageMs);
  const reportedMs = status.trainer_reported_ms;
  const hasTrainer = status.live_trainer && status.at_ms - reportedMs <= patienceMs;
  const isTrained = isLive && hasTrainer;

  const cause = trouble ?? (since() > FRESH_MS ? "The server is not answering." : status.simulated ? "The simulation is behind." : "The server cannot read Kafka.");
  fill(byId("live"), [isLive ? pill(isTrained ? "good" : "warn", isTrained ? "Live" : "Partly live") : pill("bad", "Not live")]);
  fill(byId("outage"), isLive ? [] : [cause]);
  fill(byId("outage-age"), [!isLive && ` These figures are ${age(ageMs)} old.`]);
  fill(byId("state"), state(status, isLive ? problems(status) : []));
  document.title = isLive ? "freshrank" : "Not live · freshrank";
  document.body.classList.toggle("simulated", status.simulated);
  markAge(".from-server", !isLive && `${age(ageMs)} old`);
  const whose = hasTrainer ? "" : "the trainer's last report is ";
  markAge(".from-trainer", !isTrained && (reportedMs ? `${whose}${age(now - reportedMs)} old` : "no trainer has reported"));

  const reading = { now, patienceMs, windowMs };
  drawFeed(status, { ...reading, isLive: isTrained });
  drawArms(status);
  drawHealth(status, curves, { ...reading, isLive });
  drawQuality(status, curves, reading);
  noteServer(isLive);
  if (status.simulated) play(last.process);
}

async function ask() {
  isAsking = true;
  const since = stopwatch(); // an answer may have waited out a sleep
  try {
    const readings = await json(`overview${curves.query}`);
    curves.add(readings);
    unready = readings.unready;
    trouble = readings.overview ? null : `The server has no figures yet: ${unready ?? "starting"}.`;
    if (readings.overview) last = { ...readings, since };
  } catch (error) {
    [trouble, unready] = [`The server is not answering (${error.message}).`, null];
  }
  isAsking = false;
  draw();
}

// Only an answer can make the figures live, and only time can make them stale.
whileSeen(() => {
  if (isAsking || !last || last.since() + 1000 * last.age_s > FRESH_MS) draw();
  if (!isAsking) ask();
});
ask();
