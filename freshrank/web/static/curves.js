// The last ten minutes of readings, kept across a restart of the server, as rows for charts.

import { rowsOf } from "./chart.js";

const MAX_POINTS = 600;
export const FRESH_MS = 5000; // readings come once a second

export class Curves {
  #points = [];
  #process = null;

  /** For the next request: the points that are not here yet. */
  get query() {
    return this.#process ? `?after=${this.#points.at(-1)?.at_ms ?? 0}&process=${this.#process}` : "";
  }

  add({ points, process, overview }) {
    // Another process's clock may be behind: a demo's always starts again.
    const start = points[0]?.at_ms ?? Infinity;
    const kept = overview?.simulated && process !== this.#process ? [] : this.#points.filter(({ at_ms }) => at_ms < start);
    this.#points = [...kept, ...points.map((point) => ({ ...point, process }))].slice(-MAX_POINTS);
    this.#process = process;
  }

  /** What the server measures itself. */
  ofServer(values) {
    const isBreak = (one, next) => one.process !== next.process || next.at_ms - one.at_ms > FRESH_MS;
    return rowsOf(this.#points, (point) => [point.at_ms, ...values(point)], isBreak);
  }

  /** What the trainer reports, at the time of its report. `values` also gets the unbroken run before. */
  ofTrainer(values, patienceMs) {
    let newest = this.#points[0]?.at_ms - patienceMs; // a long dead trainer's report would stretch the axis
    const reports = this.#points.filter(({ reported_ms }) => reported_ms > newest && (newest = reported_ms));
    const isBreak = (one, next) => one.process !== next.process || next.reported_ms - one.reported_ms > patienceMs;
    let began = 0;
    const row = (point, index) => {
      if (index && isBreak(reports[index - 1], point)) began = index;
      return [point.reported_ms, ...values(point, reports.slice(Math.max(began, index - 5), index))];
    };
    return rowsOf(reports, row, isBreak);
  }
}
