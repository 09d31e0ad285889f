// Numbers and times as the dashboard writes them.

const digits = (options) => new Intl.NumberFormat("en", options).format;

export const count = digits({ maximumFractionDigits: 0 });
export const compact = digits({ notation: "compact", maximumSignificantDigits: 3 });
export const counted = (number, thing) => `${count(number)} ${thing}${number === 1 ? "" : "s"}`;

/** With enough digits for rare feedback: 21.3%, 0.84%, 0.0031%. */
export const percent = digits({
  style: "percent",
  maximumFractionDigits: 1,
  maximumSignificantDigits: 2,
  roundingPriority: "morePrecision",
});

/** How to write scores or means of about this size: with three digits, and below 100 with at least three decimals. */
export function figuresLike(size) {
  const decimals = Math.min(8, Math.max(3, 2 - Math.floor(Math.log10(Math.abs(size) || 1))));
  return (number) => (Math.abs(size) >= 100 ? count(number) : number.toFixed(decimals)).replace("-", "−");
}

export const signed = (number, format) => (number < 0 ? "−" : "+") + format(Math.abs(number));

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 100) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return seconds < 259200 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} d`;
}

export const age = (ms) => (ms < 1000 ? "0 s" : duration(Math.floor(ms / 1000)));

const DAY = { month: "short", day: "numeric" };
const MINUTE = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const SECOND = { ...MINUTE, second: "2-digit" };

/** An axis's label, as fine as its step. A simulated clock begins at midnight, UTC. */
export function tick(ms, stepMs, simulated) {
  const date = new Date(ms);
  if (simulated) return date.toLocaleString("en", { ...SECOND, timeZone: "UTC" });
  const isMidnight = stepMs >= 3_600_000 && date.getHours() === 0;
  return date.toLocaleString("en", isMidnight ? DAY : stepMs < 60_000 ? SECOND : MINUTE);
}

/** A time in full: with its day unless that is today, and its year unless that is this one. */
export function moment(ms, simulated) {
  const [date, today] = [new Date(ms), new Date()];
  if (simulated || date.toDateString() === today.toDateString()) return tick(ms, 0, simulated);
  return date.toLocaleString("en", { ...DAY, ...MINUTE, year: date.getFullYear() === today.getFullYear() ? undefined : "numeric" });
}
