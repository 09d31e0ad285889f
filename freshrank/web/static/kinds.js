// How a kind of feedback, its rate and a change in it are worded.

import { compact, count, percent, signed } from "./format.js";

const BUILT_IN = new Map([
  ["click", { things: "clicks", title: "Click rate", colour: "good" }],
  ["dislike", { things: "dislikes", title: "Dislike rate", colour: "bad" }],
]);

export function kindOf(name, { numeric }) {
  const isMean = numeric.includes(name);
  const declared = { things: name, title: isMean ? `Mean ${name}` : `${name} rate`, colour: "other" };
  return { name, format: isMean ? compact : percent, unit: isMean ? "for each shown item" : "of shown items", ...(BUILT_IN.get(name) ?? declared) };
}

/** The built-in kinds, and then the others that these rates have. */
export const kindsIn = (rates, feed) => [...new Set([...BUILT_IN.keys(), ...Object.keys(rates)])].map((name) => kindOf(name, feed));

export const size = (change) => (Math.abs(change) < 0.1 ? percent(Math.abs(change)) : `${count(Math.abs(100 * change))}%`);
export const relative = (change) => signed(change, size);
export const interval = ({ low, high }) => (high === null ? `${relative(low)} or more` : `${relative(low)} to ${relative(high)}`);
export const toneOf = ({ better }) => (better === null ? "faint" : better ? "good" : "bad");

/** "clicks up 31%, dislikes down 60%", of the kinds whose change is clear. */
export function clearChanges(changes, feed) {
  const directions = { rising: "up", higher: "up", falling: "down", lower: "down" };
  const clear = Object.entries(changes).filter(([, { verdict }]) => directions[verdict]);
  return clear.map(([name, { verdict, change }]) => `${kindOf(name, feed).things} ${directions[verdict]}${change === null ? "" : ` ${size(change)}`}`).join(", ");
}

/** What the changes come to together: better, worse, mixed, early or same. */
export function balanceOf(changes) {
  const all = Object.values(changes);
  const [gains, losses] = [true, false].map((way) => all.some(({ better }) => better === way));
  if (gains || losses) return gains && losses ? "mixed" : gains ? "better" : "worse";
  return (changes.click?.verdict ?? "too early") === "too early" ? "early" : "same";
}

export const TONES = { better: "good", worse: "bad", mixed: "warn", early: "faint", same: "faint" };
