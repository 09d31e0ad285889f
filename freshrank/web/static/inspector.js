// One user's list and history. In the demo, the visitor reacts as that user.

import { stopwatch, whileSeen } from "./age.js";
import { age, count, duration } from "./format.js";
import { byId, element, fill, json, meter, pill } from "./page.js";
import { figureFor, id, why } from "./why.js";

const SHOWN = 10;
const REFRESH_MS = 3000;
const STALE_MS = 8000;
const DOUBLE_CLICK_MS = 500;
const SEQUENCES = { clicks: ["good", "Clicked"], dislikes: ["bad", "Disliked"], unclicks: ["faint", "Passed over"] };
const CAN_POINT = matchMedia("(hover: hover)"); // a finger leaves :hover behind

const list = byId("list");
let user = null;
let demo = null; // the process of the demo, in which the visitor can react
let entries = []; // as they are drawn
let earlier = []; // the items of the list before
let opened = null; // the item whose explanation is showing
let reasons = null; // that explanation, as a function that draws it
let sinceRead = null;
let trouble = null;
let isServerLive = true;
let asked = 0;
let answered = 0;

function movement({ item, explored }, position) {
  const was = earlier.indexOf(item);
  if (explored) return element("span.move.warn", {}, "exploring");
  if (!earlier.length || was === position) return element("span.move", {});
  if (was < 0) return element("span.move.other", {}, "new");
  return element(`span.move.${was > position ? "good" : "faint"}`, {}, `${was > position ? "▲" : "▼"}${Math.abs(was - position)}`);
}

/** Every row has the same elements, so a button keeps the focus when another item takes its place. */
function entry(scored, position) {
  const { item, score } = scored;
  const scores = entries.map((one) => one.score);
  const [least, most] = [Math.min(0, ...scores), Math.max(0, ...scores)];
  const button = (label, colour, more) =>
    element(`button.${colour}`, { name: label.toLowerCase(), value: position, ariaLabel: `${label} ${item}`, ...more }, label);
  const reaction = (label, colour) => demo && button(label, colour, { ariaDisabled: list.ariaBusy });
  const row = element(
    "div.row",
    {},
    element("span.position", {}, `${position + 1}`),
    element("span.item", {}, item),
    element("span.standing", {}, movement(scored, position), meter((score - least) / (most - least || 1), "other"), element("span.score", {}, figureFor(entries)(score))),
    element("span.buttons", {}, button("Why", "faint", { ariaExpanded: `${item === opened}` }), reaction("Click", "good"), reaction("Dislike", "bad")),
  );
  return element("li", {}, row, item === opened && element("div.why", { ariaLive: "polite" }, ...reasons()));
}

function drawList() {
  const scores = entries.filter(({ explored }) => !explored).map(({ score }) => score);
  const isUnsorted = scores.some((score, position) => score > scores[position - 1]);
  fill(list, entries.map(entry));
  fill(byId("order"), [isUnsorted && "The order is not by score alone: a list also lifts items that the model is unsure of, seeks variety, and follows your rules."]);
}

function sequence(name, moments) {
  const [colour, title] = SEQUENCES[name];
  const rows = moments.map(({ item, age_s }) => element("li", {}, id(item), element("span.faint", {}, duration(age_s))));
  return element("div", { id: name }, element(`h3.${colour}`, {}, title), element("ol", { tabIndex: 0, ariaLabel: title }, ...rows));
}

function facts(state) {
  if (state.as_of === null) return ["no events yet"];
  const variance = state.interval_variance;
  const pace = `clicks at an ${state.class === "uniform" ? "even" : "uneven"} pace (variance ${variance < 100 ? variance?.toFixed(2) : count(variance)} s²)`;
  return [variance === null ? "too few clicks to tell a pace" : pace, `${count(state.blocked_items)} blocked`];
}

/** Nothing moves while it is being read, pointed at or tabbed through. */
function whyStill() {
  if (opened !== null) return "while Why is open";
  if (CAN_POINT.matches && document.querySelector(":is(#list, #sequences):hover")) return "while you point at it";
  return document.querySelector(":is(#list, #sequences) :focus-visible") && "while it has the focus";
}

function drawAge() {
  const ms = sinceRead?.();
  const still = whyStill();
  const isCutOff = trouble || !isServerLive;
  const words = still && !isCutOff ? `Paused ${still}` : isCutOff || ms > STALE_MS ? "Not live" : "Live";
  fill(byId("pace"), [sinceRead && pill(words === "Live" ? "good" : "warn", `${words} · read ${age(ms)} ago`)]);
  fill(byId("trouble"), [trouble]);
  byId("inspector").classList.toggle("stale", words === "Not live");
}

/** `reaction` is a request that must end first. A refresh is dropped if the reader has arrived meanwhile. */
async function read({ reaction, isRefresh } = {}) {
  const own = ++asked;
  const path = `users/${encodeURIComponent(user)}`;
  try {
    await reaction;
    const started = stopwatch();
    const [state, ranked] = await Promise.all([json(path), json(`${path}/scores`)]);
    if (own !== asked || (isRefresh && whyStill())) return;
    [earlier, entries, sinceRead, trouble] = [entries.map(({ item }) => item), ranked.items.slice(0, SHOWN), started, null];
    if (!entries.some(({ item }) => item === opened)) opened = null;
    const others = [ranked.arm && `arm ${ranked.arm}`, ...facts(state), !entries.length && (ranked.external ? "served by your own system" : "no list")].filter(Boolean);
    fill(byId("facts"), [pill("other", id(state.user)), ...others.map((text) => pill("faint", text))]);
    drawList();
    const note = `Times count back from this user's newest event${demo ? ", in simulated time" : ""}.`;
    fill(byId("sequences"), [...Object.keys(SEQUENCES).map((name) => sequence(name, state[name])), element("p.faint", {}, note)]);
  } catch (error) {
    if (own === asked) trouble = `${reaction ? "That may not have been recorded" : "This user could not be read"}: ${error.message}`;
  } finally {
    answered = Math.max(answered, own);
    drawAge();
  }
}

/** The buttons rest until the list is new, and until a second click can no longer be part of the first. */
async function react(kind, position) {
  const items = entries.map(({ item }) => item);
  const reaction = json(`demo/${kind}`, { user, item: items[position], passed: items.slice(0, position) });
  [list.ariaBusy, opened] = ["true", null];
  drawList();
  await Promise.all([read({ reaction }), new Promise((done) => setTimeout(done, DOUBLE_CLICK_MS))]);
  list.ariaBusy = null;
  drawList();
}

/** Explaining is costly, so it is asked for one item, and only now. */
async function toggleWhy(listed) {
  const waiting = () => [element("p.faint", {}, "Asking the model…")];
  [opened, reasons] = [listed.item === opened ? null : listed.item, waiting];
  drawList();
  drawAge();
  if (opened === null) return;
  const draw = await json("rank?explain=true", { user, items: [opened] }).then(
    (ranked) => () => why(listed, figureFor(entries), ranked),
    (error) => () => [element("p.bad", {}, `No explanation: ${error.message}`)],
  );
  if (reasons !== waiting) return;
  reasons = draw;
  drawList();
}

function inspect(name) {
  [user, entries, opened, sinceRead, trouble, byId("user").value] = [name, [], null, null, null, name];
  for (const part of ["facts", "list", "order", "sequences"]) fill(byId(part), []);
  read();
}

export function noteServer(isLive) {
  isServerLive = isLive;
  drawAge();
}

/** A demo that starts again is another world, so nothing of the last one stays. */
export function play(process) {
  if (demo === process) return;
  demo = process;
  fill(byId("hint"), ["Play this user: click or dislike an item, and watch the list change. Or look at a made-up one, such as user-007."]);
  inspect(user ?? "you");
}

byId("find").onsubmit = (event) => {
  event.preventDefault();
  inspect(byId("user").value);
};

list.onclick = ({ target, detail }) => {
  if (!target.matches("button")) return;
  const position = Number(target.value);
  if (target.name === "why") toggleWhy(entries[position]);
  else if (detail < 2 && !list.ariaBusy) react(target.name, position);
};

list.onkeydown = (event) => {
  if (event.key === "Enter" && event.repeat) event.preventDefault(); // a held key presses once
};

for (const kind of ["pointerover", "pointerleave", "focusin", "focusout"]) byId("inspector").addEventListener(kind, drawAge);

whileSeen(() => {
  drawAge();
  const isDue = !sinceRead || trouble || sinceRead() > REFRESH_MS;
  if (user !== null && isDue && answered === asked && !list.ariaBusy && !whyStill()) read({ isRefresh: true });
});
