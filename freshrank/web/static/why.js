// Why an item has its score: the whole model's reasons, and beneath them some of its weights.

import { figuresLike, percent, signed } from "./format.js";
import { element, mark, table } from "./page.js";

/** One format for a list's scores and their parts, however rare clicks are. */
export const figureFor = (entries) => figuresLike(Math.max(...entries.map(({ score }) => Math.abs(score))));

export const id = (name) => element("span.id", { title: name ?? "" }, name ?? "(name not kept)");

function reason({ name, meaning, part, mostly }, largest, figure) {
  const isNil = figure(Math.abs(part)) === figure(0);
  const colour = isNil ? "faint" : part < 0 ? "bad" : "good";
  return element(
    "li",
    {},
    element("span.name", {}, name),
    element(`span.balance.${colour}`, {}, mark("i", 0.5, 0.5 + part / largest / 2)),
    element(`span.part.${colour}`, {}, isNil ? figure(0) : signed(part, figure)),
    element("span.meaning", {}, meaning, !isNil && mostly !== "click" && ` It acts mostly on the predicted ${mostly}.`),
  );
}

function weights({ wide, attention }, kinds) {
  const inLogOdds = (one) => [one.click, one.dislike, ...kinds.map((kind) => one.feedback[kind])].map((value) => signed(value, (size) => size.toFixed(2)));
  return element(
    "details",
    {},
    element("summary", {}, "Single weights"),
    element("p.faint", {}, "The largest weights of the linear part, in log-odds. They are a small piece of the model, and do not add up to the score."),
    table(["Feature", "click", "dislike", ...kinds], wide.map((one) => [one.feature, ...inLogOdds(one)])),
    attention.length > 0 && element("p.faint", {}, "The items of this user's history that the network looked at most."),
    table(["Item", "among", "attention"], attention.map((one) => [id(one.item), one.sequence, percent(one.weight)])),
  );
}

/** `listed` is the entry as the list has it, `figure` writes the list's scores, and the rest is the answer of `/rank`. */
export function why(listed, figure, { items: [ranked], dropped }) {
  if (!ranked) return [element("p.warn", {}, `This item would no longer be listed (${dropped[0].reason}).`)];
  const { score, p_click, p_dislike, predicted = {}, explanation } = ranked;
  const kinds = Object.keys(predicted);
  const chances = [`click ${percent(p_click)}`, `dislike ${percent(p_dislike)}`, ...kinds.map((kind) => `${kind} ${figuresLike(predicted[kind])(predicted[kind])}`)];
  const largest = Math.max(...explanation.reasons.map(({ part }) => Math.abs(part))) || 1;
  const now = figure(score) === figure(listed.score) ? "" : ` now (${figure(listed.score)} when the list was made)`;
  return [
    listed.explored && element("p.warn", {}, "It is in this place by chance, so that the model learns about it."),
    element("p", {}, `For this user a typical item scores ${figure(explanation.typical)}, and this one ${figure(score)}${now}. The difference comes from:`),
    element("ul.reasons", {}, ...explanation.reasons.map((one) => reason(one, largest, figure))),
    element("p", {}, `The score weighs these predictions: ${chances.join(", ")}.`),
    weights(explanation, kinds),
  ];
}
