// The section on the model's predictions. It keeps clear of the colours of clicks and dislikes.

import { Chart } from "./chart.js";
import { byId, fill, table } from "./page.js";

const error = new Chart(byId("quality-charts"), {
  title: "Prediction error",
  note: "log-loss; lower is better",
  format: (loss) => loss.toFixed(3),
  range: (_, low, high) => (high ? [0.95 * low, 1.05 * high] : [0, 1]),
  series: [{ colour: "model" }],
});
const calibration = new Chart(byId("quality-charts"), {
  title: "Calibration",
  note: "predicted ÷ observed, so nearer 1 is better",
  format: (ratio) => `${ratio.toFixed(2)}×`,
  // It holds the latest values, and not all: a new model is far out, and would flatten all that follows.
  range: ({ data: [, ...curves] }) => [0, Math.max(2, ...curves.map((curve) => 1.1 * (curve.at(-1) ?? 0)))],
  ideal: 1,
  series: [
    { name: "clicks", colour: "model" },
    { name: "dislikes", colour: "faint" },
    { name: "first place", colour: "other", dash: [6, 3] },
  ],
});

function kinds({ learned, losses, calibration, stopped }) {
  const names = new Set(["click", "dislike", ...Object.keys(learned.actions), ...stopped]);
  const figure = (values, name, digits) => (Object.hasOwn(values, name) ? values[name].toFixed(digits) : "–");
  const rows = [...names].map((name) => [
    stopped.includes(name) ? `${name} (stopped)` : name,
    figure(losses, name, 3),
    figure(calibration, name, 2),
  ]);
  return [table(["Predicting", "Error", "Predicted ÷ observed"], rows)];
}

export function drawQuality(status, curves, { now, patienceMs }) {
  const shown = { now, simulated: status.simulated, freshMs: patienceMs };
  const ratios = ({ calibration: { click, dislike }, served_calibration }) => [click, dislike, served_calibration];
  error.draw(curves.ofTrainer((point) => [point.log_loss], patienceMs), shown);
  calibration.draw(curves.ofTrainer(ratios, patienceMs), shown);
  fill(byId("kinds"), kinds(status));
}
