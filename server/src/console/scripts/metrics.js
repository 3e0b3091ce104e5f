// Turns the counters of /metrics into rates and quantiles.
//
// Behind a load balancer each reading may come from another server. Servers are told apart by their start time, a
// rate comes from two readings of the same one, and the rates of those heard from lately are added up.

import { call, poll } from "./api.js";

export const KEPT = 120;
const PAUSE_MS = 1000;
const FORGET_AFTER_MS = 15_000;

/** `history` has a list of server intervals for each reading, oldest first, or null where a reading failed. */
export const live = Object.assign(new EventTarget(), { history: [], error: null });

const newCounts = () => ({ requests: 0, failures: 0, runs: 0, batched: 0, buckets: new Map() });

function parse(text) {
  const reading = { at: performance.now(), models: new Map(), residentBytes: 0 };
  for (const [, metric, labels = "", figure] of text.matchAll(/^millrace_(\w+)(?:\{(.*)\})? (\S+)$/gm)) {
    const label = (name) => labels.match(`\\b${name}="([^"]*)"`)?.[1];
    const [value, model] = [Number(figure), label("model")];
    if (metric === "start_time_seconds") reading.server = figure;
    if (metric === "resident_bytes") reading.residentBytes += value;
    if (metric === "store_up") reading.isStoreUp = value === 1;
    if (!model) continue;
    if (!reading.models.has(model)) reading.models.set(model, newCounts());
    const counts = reading.models.get(model);
    if (metric === "requests_total") counts.requests += value;
    if (metric === "requests_total" && label("status") !== "200") counts.failures += value;
    if (metric === "batch_size_count") counts.runs = value;
    if (metric === "batch_size_sum") counts.batched = value;
    if (metric === "request_duration_seconds_bucket") counts.buckets.set(Number(label("le")) || Infinity, value);
  }
  return reading;
}

/** Adds what one model's counters gained a second. They fall when a version is deleted, which counts as no gain. */
function addRates(total, model, { before, after }) {
  const [from, to] = [before.models.get(model) ?? newCounts(), after.models.get(model)];
  const rate = (start, end) => (Math.max(0, end - start) * 1000) / (after.at - before.at);
  for (const name of ["requests", "failures", "runs", "batched"]) total[name] += rate(from[name], to[name]);
  for (const [bound, count] of to.buckets) {
    total.buckets.set(bound, (total.buckets.get(bound) ?? 0) + rate(from.buckets.get(bound) ?? 0, count));
  }
}

/** Interpolated within cumulative buckets, as Prometheus does. */
function quantile(buckets, fraction) {
  const rank = fraction * (buckets.get(Infinity) ?? 0);
  let [lower, below] = [0, 0];
  for (const [upper, count] of rank ? buckets : []) {
    if (count >= rank) return upper === Infinity ? lower : lower + ((upper - lower) * (rank - below)) / (count - below);
    [lower, below] = [upper, count];
  }
  return null;
}

/** The mean over some of the history, for one model or for all. Null if nothing was read then. */
export function summarise(readings, model) {
  const read = readings.filter((intervals) => intervals?.length);
  if (!read.length) return null;
  const total = newCounts();
  for (const interval of read.flat()) {
    const models = model ? [model].filter((name) => interval.after.models.has(name)) : interval.after.models.keys();
    for (const name of models) addRates(total, name, interval);
  }
  return {
    rate: total.requests / read.length,
    failureRate: total.failures / read.length,
    batch: total.runs ? total.batched / total.runs : null,
    p50: quantile(total.buckets, 0.5),
    p99: quantile(total.buckets, 0.99),
  };
}

export function watch(signal) {
  const servers = new Map();
  live.history = [];
  poll(signal, PAUSE_MS, async () => {
    try {
      const after = parse(await (await call("metrics", { signal: AbortSignal.timeout(FORGET_AFTER_MS) })).text());
      for (const [id, server] of servers) if (after.at - server.after.at > FORGET_AFTER_MS) servers.delete(id);
      servers.set(after.server, { before: servers.get(after.server)?.after, after });
      live.history.push([...servers.values()].filter(({ before }) => before));
      live.error = null;
    } catch (error) {
      live.history.push(null);
      live.error = error;
    }
    live.history = live.history.slice(-KEPT);
    live.dispatchEvent(new Event("reading"));
  });
}
