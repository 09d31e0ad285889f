// What is wrong with a deployment: each with a colour, a few words for the header, and a sentence.

import { count, counted, duration, moment, percent } from "./format.js";

export function problems(status) {
  const { partitions, live_partitions: live, stalls, misfits } = status;
  const found = [
    !status.live_trainer && ["bad", "no trainer", "No trainer is reporting, so nothing is learned. The workers serve the last version."],
    live < partitions && ["bad", "workers missing", `${partitions - live} of ${partitions} partitions have no worker, so their users get no new lists.`],
    status.held && [
      "bad",
      "model held",
      `The newest model is clearly worse, and is held back. The workers serve version ${count(status.model_version)}. \`freshrank rollback\` returns to a good one.`,
    ],
    status.click_fall !== null && [
      "bad",
      "clicks fell",
      `Clicks have suddenly fallen to ${percent(status.click_fall)} of their rate. Check their producer, and whether impressions are sent twice.`,
    ],
    ...stalls.map((stall) => ["bad", "stalled", stall]),
    // On Kafka an outage is one of the stalls.
    status.click_outage && !stalls.length && ["bad", "no clicks", "Impressions are coming, but clicks have stopped."],
    status.paused && ["warn", "paused", "Learning is paused. `freshrank resume` goes on."],
    status.stopped.length && ["warn", "feedback stopped", `None of this feedback is coming: ${status.stopped.join(", ")}.`],
    status.label_wait_ms && ["warn", "late feedback", `Feedback comes late, so each impression waits ${duration(status.label_wait_ms / 1000)} beyond its window.`],
    status.overdue_for_lists && ["warn", "lists overdue", `New lists are overdue for ${counted(status.overdue_for_lists, "user")}. Add workers if this lasts.`],
    status.rekeying_waits && ["warn", "re-keying waits", `Re-keying waits: ${status.rekeying_waits}.`],
    ...misfits.map((misfit) => ["warn", "does not fit", misfit]),
    status.warm_up_left && ["other", "warming up", `A changed model must learn ${counted(status.warm_up_left, "more impression")} before it is served.`],
    // These are in the past, and so stay out of the header.
    status.dropped_updates && ["faint", "dropped updates", `${counted(status.dropped_updates, "update")} left out for not being finite.`],
    status.drifts && ["faint", "drift", `The prediction error has drifted up ${counted(status.drifts, "time")}.`],
    ...status.notices.toReversed().map(({ at_ms, text }) => ["faint", moment(at_ms), text]),
  ];
  return found.filter(Boolean).map(([colour, name, sentence]) => ({ colour, name, sentence }));
}
