// Turns the counters of /metrics into rates and quantiles.
//
// Behind a load balancer each reading may come from another server. Servers are told apart by their start time, a
// rate comes from two readings of the same one, and the rates of those heard from lately are added up.

import { call, paced, poll } from "./api.js";

export const KEPT = 120;
const PAUSE_MS = 1000;
const FORGET_AFTER_READINGS = 15;
const TIMEOUT_MS = 15_000;

// A key's name is a label, and may hold anything but a newline: quotes come escaped, and U+2028 as it is.
const SAMPLE = /^millrace_(\w+)(?:\{(.*)\})? (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)",?/gsy;

/** `history` has a list of server intervals for each reading, oldest first, or null where a reading failed. */
export const live = Object.assign(new EventTarget(), { history: [], latest: null, error: null });

export const secondsBetweenReadings = () => paced(PAUSE_MS) / 1000;

/** Where each series goes, in the counts of its version if it has one, and otherwise of its model. */
const TOTALS = {
  batch_size_count: "runs",
  batch_size_sum: "batched",
  version_duration_seconds_sum: "seconds",
};
const HISTOGRAMS = {
  request_duration_seconds_bucket: "latency",
  version_duration_seconds_bucket: "latency",
  version_time_to_first_token_seconds_bucket: "firstToken",
};

const newCounts = () => ({
  requests: 0,
  failures: 0,
  runs: 0,
  batched: 0,
  seconds: 0,
  latency: new Map(),
  firstToken: new Map(),
});
const newModel = () => ({ ...newCounts(), versions: new Map() });

function entry(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

function parse(text) {
  const reading = { at: performance.now(), models: new Map(), residentBytes: 0 };
  for (const line of text.split("\n")) {
    const [, metric, labels = "", figure] = line.match(SAMPLE) ?? [];
    const { model, version, status, le } = Object.fromEntries([...labels.matchAll(LABEL)].map((pair) => pair.slice(1)));
    const value = Number(figure);
    if (metric === "start_time_seconds") reading.server = figure;
    if (metric === "resident_bytes") reading.residentBytes += value;
    if (metric === "store_up") reading.isStoreUp = value === 1;
    if (!model) continue;
    const whole = entry(reading.models, model, newModel);
    const counts = version ? entry(whole.versions, Number(version), newCounts) : whole;
    if (metric in TOTALS) counts[TOTALS[metric]] = value;
    if (metric in HISTOGRAMS) counts[HISTOGRAMS[metric]].set(Number(le) || Infinity, value);
    for (const each of metric === "requests_total" ? [whole, counts] : []) {
      each.requests += value;
      if (status !== "200") each.failures += value;
    }
  }
  return reading;
}

/** Adds what counters gained, times `scale`. They fall when a version is deleted, which counts as no gain. */
function addGain(total, from = newCounts(), to, scale = 1) {
  const gain = (start = 0, end) => Math.max(0, end - start) * scale;
  for (const name of ["requests", "failures", ...Object.values(TOTALS)]) total[name] += gain(from[name], to[name]);
  for (const name of new Set(Object.values(HISTOGRAMS))) {
    for (const [bound, count] of to[name]) {
      total[name].set(bound, (total[name].get(bound) ?? 0) + gain(from[name].get(bound), count));
    }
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

/** The mean over some of the history, for a version, a model or all. Null if nothing was read then. */
export function summarise(readings, model, version) {
  const read = readings.filter((intervals) => intervals?.length);
  if (!read.length) return null;
  const total = newCounts();
  for (const { before, after } of read.flat()) {
    for (const name of model ? [model] : after.models.keys()) {
      const counts = ({ models }) => (version ? models.get(name)?.versions.get(version) : models.get(name));
      if (counts(after)) addGain(total, counts(before), counts(after), 1000 / (after.at - before.at));
    }
  }
  return {
    rate: total.requests / read.length,
    failureRate: total.failures / read.length,
    batch: total.runs ? total.batched / total.runs : null,
    p50: quantile(total.latency, 0.5),
    p99: quantile(total.latency, 0.99),
  };
}

/** What each version of a model has answered between the first and the last reading that it is given of each server. */
export class VersionTally {
  began = new Date();
  #servers = new Map();

  constructor(model) {
    this.model = model;
  }

  add(reading) {
    const versions = reading.models.get(this.model)?.versions ?? new Map();
    entry(this.#servers, reading.server, () => ({ first: versions })).last = versions;
  }

  /** Those that have answered any request. */
  versions() {
    const known = new Set([...this.#servers.values()].flatMap(({ last }) => [...last.keys()]));
    return [...known].filter((version) => this.of(version).requests);
  }

  of(version) {
    const total = newCounts();
    for (const { first, last } of this.#servers.values()) {
      if (last.has(version)) addGain(total, first.get(version), last.get(version));
    }
    const timed = total.latency.get(Infinity);
    return {
      requests: total.requests,
      errorShare: total.requests ? total.failures / total.requests : null,
      mean: timed ? total.seconds / timed : null,
      p50: quantile(total.latency, 0.5),
      p99: quantile(total.latency, 0.99),
      firstTokenP50: quantile(total.firstToken, 0.5),
      firstTokenP99: quantile(total.firstToken, 0.99),
    };
  }
}

export function watch(signal) {
  const servers = new Map();
  const forgetAfterMs = FORGET_AFTER_READINGS * paced(PAUSE_MS);
  Object.assign(live, { history: [], latest: null, error: null });
  poll(signal, PAUSE_MS, async () => {
    try {
      const after = parse(await (await call("metrics", { signal: AbortSignal.timeout(TIMEOUT_MS) })).text());
      for (const [id, server] of servers) if (after.at - server.after.at > forgetAfterMs) servers.delete(id);
      servers.set(after.server, { before: servers.get(after.server)?.after, after });
      live.history.push([...servers.values()].filter(({ before }) => before));
      live.latest = after;
      live.error = null;
    } catch (error) {
      live.history.push(null);
      live.error = error;
    }
    live.history = live.history.slice(-KEPT);
    live.dispatchEvent(new Event("reading"));
  });
}
