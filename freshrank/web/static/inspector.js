// One user's sequences and list. In the demo, the visitor reacts as that user.

import { count, duration, element, fill, json, meter, percent, table } from "./page.js";

const SHOWN = 10;
const REFRESH_MS = 3000;
const SEQUENCES = { clicks: "good", dislikes: "bad", unclicks: "faint" };

const list = document.getElementById("list");
const field = document.getElementById("user");
let user = null;
let playable = false;
let drawn = []; // the items as they were last drawn
let opened = null; // the item whose explanation is showing
let asked = 0;

const id = (name) => element("span.id", { title: name ?? "" }, name ?? "(name not kept)");
const signed = (number) => (number < 0 ? "−" : "+") + Math.abs(number).toFixed(2);

// Under an objective, a score may be negative, or of any size.
const figure = (number) => (Math.abs(number) >= 100 ? count(number) : number.toFixed(3));

function why({ p_click, p_dislike, explored, predicted, explanation }) {
  const kinds = Object.keys(predicted ?? {});
  const { wide, attention } = explanation ?? { wide: [], attention: [] };
  return element(
    "div.why",
    {},
    element("p", {}, `Click ${percent(p_click)}, dislike ${percent(p_dislike)}.`, explored && " Placed here by chance, to explore."),
    table(["kind", "predicted"], kinds.map((kind) => [kind, figure(predicted[kind])])),
    table(
      ["log-odds from", "click", "dislike", ...kinds],
      wide.map((one) => [one.feature, ...[one.click, one.dislike, ...kinds.map((kind) => one.feedback[kind])].map(signed)]),
    ),
    table(["attended to", "among", "weight"], attention.map((one) => [id(one.item), one.sequence, percent(one.weight)])),
  );
}

function movement({ item, explored }, position) {
  const was = drawn.indexOf(item);
  if (explored) return element("span.move.warn", {}, "exploring");
  if (!drawn.length || was === position) return null;
  if (was < 0) return element("span.move.other", {}, "new");
  return element(`span.move.${was > position ? "good" : "faint"}`, {}, `${was > position ? "▲" : "▼"}${Math.abs(was - position)}`);
}

function entry(scored, position, all) {
  const { item, score } = scored;
  const scores = all.map((one) => one.score);
  const [least, most] = [Math.min(0, ...scores), Math.max(1, ...scores)];
  const details = why(scored);
  details.hidden = item !== opened;
  const toggle = () => {
    opened = details.hidden ? item : null;
    for (const other of list.querySelectorAll(".why")) other.hidden = other !== details || opened === null;
  };
  const button = (name, colour, onclick) => element(`button.${colour}`, { onclick, ariaLabel: `${name} ${item}` }, name);
  const name = id(item);
  name.classList.add("item");
  const row = element(
    "div.row",
    {},
    element("span.position", {}, `${position + 1}`),
    name,
    movement(scored, position),
    meter((score - least) / (most - least), "good"),
    element("span.score", {}, figure(score)),
    button("Why", "faint", toggle),
    playable && button("Click", "good", () => react("click", position)),
    playable && button("Dislike", "bad", () => react("dislike", position)),
  );
  return element("li", {}, row, details);
}

function sequence(name, moments) {
  const rows = moments.map(({ item, age_s }) => element("li", {}, id(item), element("span.faint", {}, duration(age_s))));
  return element("div", { id: name }, element(`h3.${SEQUENCES[name]}`, {}, name), element("ol", {}, ...rows));
}

function facts(state) {
  if (state.as_of === null) return ["no events yet"];
  const variance = state.interval_variance;
  return [
    state.class.replace("_", "-"),
    variance === null ? "interval variance: needs 4 clicks" : `interval variance ${variance < 100 ? variance.toFixed(2) : count(variance)} s²`,
    `${count(state.blocked_items)} blocked`,
  ];
}

async function show(first) {
  const own = ++asked;
  const path = `users/${encodeURIComponent(user)}`;
  try {
    await first;
    const [state, ranked] = await Promise.all([json(path), json(`${path}/scores?explain=true`)]);
    if (own !== asked) return; // a later request has overtaken this one
    const items = ranked.items.slice(0, SHOWN);
    fill("trouble", []);
    fill("facts", [element("span.pill.other", {}, id(state.user)), ...facts(state).map((text) => element("span.pill.faint", {}, text))]);
    fill("list", items.map(entry));
    fill("sequences", Object.keys(SEQUENCES).map((name) => sequence(name, state[name])));
    drawn = items.map(({ item }) => item);
    if (!drawn.includes(opened)) opened = null;
  } catch (error) {
    if (own === asked) fill("trouble", [error.message]);
  }
}

async function react(kind, position) {
  if (list.ariaBusy) return; // these buttons belong to a list that is being replaced
  list.ariaBusy = "true";
  await show(json(`demo/${kind}`, { user, item: drawn[position], passed: drawn.slice(0, position) }));
  list.ariaBusy = null;
}

function inspect(name) {
  [user, drawn, opened, field.value] = [name, [], null, name];
  for (const part of ["facts", "list", "sequences"]) fill(part, []);
  if (!playable) fill("hint", []);
  show();
}

export function play() {
  if (playable) return;
  playable = true;
  fill("hint", ["Play this user: click or dislike an item, and watch the list change. Or look at a made-up one, such as user-007."]);
  inspect(user ?? "you");
}

document.getElementById("find").onsubmit = (event) => {
  event.preventDefault();
  inspect(field.value);
};

// Nothing moves while it is being pointed at, read or tabbed through.
setInterval(() => {
  const inUse = opened !== null || list.ariaBusy || document.querySelector(":is(#list, #sequences):hover, #list :focus-visible");
  if (user !== null && !inUse && !document.hidden) show();
}, REFRESH_MS);
