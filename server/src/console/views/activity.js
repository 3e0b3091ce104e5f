// Live request rate and latency, for the whole service or one model.

import { chart } from "../scripts/chart.js";
import { h, show } from "../scripts/dom.js";
import * as format from "../scripts/format.js";
import { KEPT, live, secondsBetweenReadings, summarise } from "../scripts/metrics.js";
import { card, colour, heading, problem, tiles } from "../scripts/widgets.js";

const RECENT_READINGS = 10;

export const recent = (model, version) => summarise(live.history.slice(-RECENT_READINGS), model, version) ?? {};

/** Calls `draw` now and after every reading. */
export function onReading(signal, draw) {
  live.addEventListener("reading", draw, { signal });
  draw();
}

export function activity(signal, model) {
  const [figures, failure] = [h("div"), problem()];
  const rates = chart("Requests a second", { format: format.number });
  const latencies = chart("Latency", { format: format.seconds });
  const summaries = new WeakMap();
  const summary = (reading) => {
    if (reading && !summaries.has(reading)) summaries.set(reading, summarise([reading], model));
    return reading && summaries.get(reading);
  };

  onReading(signal, () => {
    const points = [...Array(KEPT - live.history.length).fill(null), ...live.history].map(summary);
    const series = (label, field, paint) => ({ label, colour: paint, values: points.map((point) => point?.[field]) });
    const servers = live.history.at(-1) ?? [];
    const step = secondsBetweenReadings();
    const axis = {
      ends: [`${Math.round((KEPT * step) / 60)} min ago`, "now"],
      describe: (index) => `About ${Math.round((KEPT - 1 - index) * step)} s ago`,
    };
    rates.draw({
      ...axis,
      series: [
        series("answered", "rate", colour(0)),
        { ...series("failed", "failureRate", "var(--bad)"), isFaint: true },
      ],
      hint: servers.length > 1 ? `The sum over ${servers.length} servers.` : "Since this page was opened.",
    });
    const latency = [series("median", "p50", colour(0)), series("99th percentile", "p99", colour(1))];
    latencies.draw({
      ...axis,
      series: latency,
      hint: points.some((point) => point?.p50) ? "Estimated from a histogram." : "No requests yet.",
    });

    const { rate, failureRate, p50, p99, batch } = recent(model);
    const memory = servers.length ? servers.reduce((sum, { after }) => sum + after.residentBytes, 0) : null;
    const pairs = [
      ["Requests a second", format.number(rate)],
      ["Failures a second", format.number(failureRate)],
      ["Median latency", format.seconds(p50)],
      ["99th percentile", format.seconds(p99)],
      ["Mean batch", format.number(batch)],
    ];
    show(figures, tiles(model ? pairs : [...pairs, ["Memory in use", format.bytes(memory)]]));
    const isStoreDown = servers.some(({ after }) => !after.isStoreUp);
    const trouble =
      live.error?.message ??
      (isStoreDown ? "The database is down. Loaded models still answer; changes must wait." : "");
    if (failure.textContent !== trouble) failure.textContent = trouble;
  });
  return [
    failure,
    figures,
    h("div.columns", card("Requests a second", rates.element), card("Latency", latencies.element)),
  ];
}

export function activityPage(signal) {
  return [heading("Activity"), activity(signal)];
}
