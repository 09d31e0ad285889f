// The section on arms: each one's state, and its difference from the control with the interval.

import { count, counted, moment, percent } from "./format.js";
import { TONES, balanceOf, clearChanges, interval, kindsIn, relative, toneOf } from "./kinds.js";
import { byId, code, element, fill, mark, pill, prose } from "./page.js";

const STATES = { serving: "good", promoted: "good", warming: "warn", failed: "bad", held: "bad", shadow: "faint", external: "other" };
const REACHES = [0.02, 0.05, 0.1, 0.2, 0.5, 1];

/** One scale for all the intervals, in few steps so that it seldom moves. */
function reachOf(results) {
  const differences = results.flatMap((result) => Object.values(result.differences));
  const farthest = Math.max(0, ...differences.flatMap(({ low, high }) => (low === null ? [] : [-low, high ?? 1])));
  return REACHES.find((reach) => reach >= farthest) ?? 1;
}

function drawn(difference, reach) {
  const { change, low, high } = difference;
  const at = (value) => 0.5 + Math.max(-1, Math.min(1, value / reach)) / 2;
  const span = mark("i", at(low), at(high ?? Infinity));
  span.classList.toggle("runs-on", !(high !== null && high <= reach));
  return element(`span.balance.interval.${toneOf(difference)}`, { ariaHidden: "true" }, span, change !== null && change <= reach && mark("u", at(change), at(change)));
}

function rates(result, feed, reach) {
  const rows = kindsIn(result.rates, feed).map(({ name, title, format }) => {
    const difference = result.differences[name];
    const isKnown = difference && difference.low !== null;
    const words = isKnown && [difference.change !== null && element(`b.${toneOf(difference)}`, {}, `${relative(difference.change)} `), element("span.faint", {}, `(${interval(difference)})`)];
    return element(
      "li",
      {},
      element("span.faint", {}, title),
      element("b", {}, result.rates[name] === undefined ? "–" : format(result.rates[name])),
      isKnown && drawn(difference, reach),
      difference && element("span.difference", {}, ...(words || [element("span.faint", {}, "no interval yet")])),
    );
  });
  return element("ul.rates", {}, ...rows);
}

function verdict({ differences, mismatch }, feed) {
  if (mismatch || Object.values(differences).some((one) => one.verdict === "mismatch")) {
    return element("p.verdict.bad", {}, "No verdict: the arms' users do not match their shares. Check that every arm's impressions arrive.");
  }
  if (!Object.keys(differences).length) return null;
  const [balance, changes] = [balanceOf(differences), clearChanges(differences, feed)];
  const words = {
    better: "Better than the control",
    worse: "Worse than the control",
    mixed: "Better than the control in one way, and worse in another",
    early: "Too early to tell",
    same: changes ? "Differs from the control" : "No clear difference from the control so far",
  }[balance];
  return element(`p.verdict.${TONES[balance]}`, {}, changes ? `${words}: ${changes}.` : `${words}.`);
}

function condition({ state, warm_up_left, failure }) {
  const warming = warm_up_left > 0 && `It must learn ${counted(warm_up_left, "more label")} before it takes users.`;
  const words = {
    shadow: "It learns from every example and serves nobody, so it has no rates.",
    external: "Your own system serves its users, who are only measured here.",
    failed: `It has failed, and takes no users. ${failure}`,
    held: `Its newest weights are held back. ${failure}`,
  }[state];
  return element("p.faint", {}, [words, warming].filter(Boolean).join(" "));
}

/** What to do next with an arm: its aim, and the argument of `promote`. */
function nextStep({ name, state, warm_up_left, result }) {
  if (state === "promoted") return ["undo the promotion", "--undo"];
  if (name === "control" || warm_up_left > 0 || !["serving", "shadow"].includes(state)) return null;
  return result && balanceOf(result.differences) === "worse" ? ["give all users to the control", "control"] : ["give it all users", name];
}

function command(arm, simulated) {
  const [aim, argument] = nextStep(arm) ?? [];
  return aim && element("p.command", {}, element("span.faint", {}, `To ${aim}${simulated ? ", in a deployment" : ""}: `), code(`freshrank promote ${argument}`));
}

function none(simulated) {
  const words = simulated
    ? "This demo has no arms. `freshrank demo --arms` compares three with the control."
    : "No arms are set. A trend also follows your audience and your catalogue; to learn what a model itself is worth, give it some users under `[arms.NAME]`.";
  return element("p.faint", {}, ...prose(words));
}

export function drawArms({ arms, tests, feed, simulated }) {
  // After a promotion no test runs, and the last one is the evidence for it.
  const isRunning = arms.some((arm) => arm.result);
  const test = isRunning ? tests[0] : tests.find(({ results }) => Object.values(results).some((result) => result.impressions));
  const resultOf = ({ name, result }) => (isRunning ? result : test && Object.hasOwn(test.results, name) && test.results[name]);
  const reach = reachOf(arms.map(resultOf).filter(Boolean));
  const cards = arms.map((arm) => {
    const { name, model, state, share, log_loss } = arm;
    const result = resultOf(arm);
    const facts = [
      model,
      `${percent(share)} of users`,
      result && `${count(result.impressions)} shown to about ${counted(result.users, "user")}`,
      log_loss !== null && `prediction error ${log_loss.toFixed(4)}`,
    ];
    return element(
      "article.arm",
      { ariaLabel: name },
      element("div.title", {}, element("h3", {}, name), pill(STATES[state], state), element("span.faint", {}, facts.filter(Boolean).join(" · "))),
      condition(arm),
      result && verdict(result, feed),
      result && rates(result, feed, reach),
      command(arm, simulated),
    );
  });
  const at = (ms) => (ms > 0 ? moment(ms, simulated) : "the start");
  const note = test && [
    isRunning ? `This test has run since ${at(test.since_ms)}.` : `No test is running. These rates are from the last, which ran from ${at(test.since_ms)} until ${test.ended_by} at ${at(test.until_ms)}.`,
    `A bar is the interval of the difference from the control, on a scale from ${relative(-reach)} to ${relative(reach)}. It holds however often you look.`,
  ];
  fill(byId("arm-list"), arms.length ? [...cards, note && element("p.faint.note", {}, note.join(" "))] : [none(simulated)]);
}
