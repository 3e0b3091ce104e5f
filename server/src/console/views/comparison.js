// A model's versions side by side, so that a canary can be judged against the version that it replaces.

import { session } from "../scripts/api.js";
import { h, show } from "../scripts/dom.js";
import * as format from "../scripts/format.js";
import { VersionTally, live } from "../scripts/metrics.js";
import { badge, button, card, colour, problem, shares, swatch } from "../scripts/widgets.js";
import { onReading, recent } from "./activity.js";

const TITLE = "Versions side by side";
/** With fewer, a 99th percentile is only the slowest request, and one error is more than 1%. */
const ENOUGH_REQUESTS = 100;

const ROWS = [
  ["Requests a second, now", "rate", format.number],
  ["Requests", "requests", format.number],
  ["Errors", "errorShare", format.percent],
  ["Mean latency", "mean", format.seconds],
  ["Median latency", "p50", format.seconds],
  ["99th percentile", "p99", format.seconds],
];
const GENERATION_ROWS = [
  ["First token, median", "firstTokenP50", format.seconds],
  ["First token, 99th percentile", "firstTokenP99", format.seconds],
];

const hasTooFew = ({ requests }) => requests < ENOUGH_REQUESTS;

function figures(columns) {
  const title = (column) =>
    h("th.number", { scope: "col" }, swatch(colour(column.version - 1), `Version ${column.version}`));
  const cell = (column, field, describe) =>
    h("td.number", field === "requests" && hasTooFew(column) && [badge("too few"), " "], describe(column[field]));
  const row = ([label, field, describe]) =>
    h(
      "tr",
      h("th", { scope: "row" }, label),
      columns.map((column) => cell(column, field, describe)),
    );
  const generates = columns.some(({ firstTokenP50 }) => firstTokenP50 !== null);
  return h(
    "table.comparison",
    { style: { "--versions": columns.length } },
    h("thead", h("tr", h("td"), columns.map(title))),
    h("tbody", ROWS.map(row), generates && GENERATION_ROWS.map(row)),
  );
}

function caution(columns) {
  const few = columns.filter(hasTooFew).map(({ version }) => `version ${version}`);
  if (!few.length) return "";
  return `Too few requests to judge ${new Intl.ListFormat("en").format(few)}: it takes at least ${ENOUGH_REQUESTS}.`;
}

export function comparison(signal, model) {
  if (!session.may("admin")) return card(TITLE, h("p.quiet", "Live figures need a key with the role admin."));
  const table = h("div.scroll", { role: "group", tabindex: 0, "aria-label": TITLE });
  const [failure, verdict, period] = [problem(), h("p", { role: "status" }), h("p.quiet")];
  const routed = shares(model).map(([version]) => version);
  // A screen reader would read it out again at every reading.
  const say = (element, text) => element.textContent === text || show(element, text);
  let tally = new VersionTally(model.name);

  function draw() {
    // After a failure the latest reading may be old, and would start the count too early.
    if (live.latest && !live.error) tally.add(live.latest);
    const versions = [...new Set([...routed, ...tally.versions()])].sort((a, b) => a - b);
    const columns = versions.map((version) => ({ ...recent(model.name, version), ...tally.of(version), version }));
    show(table, figures(columns));
    say(verdict, caution(columns));
    say(failure, live.error?.message ?? "");
    const method = "Latencies are of the requests that succeeded. The mean is exact, and the others are estimates.";
    say(period, `Counted since ${tally.began.toLocaleTimeString()}. ${method}`);
  }

  function restart() {
    tally = new VersionTally(model.name);
    draw();
  }

  onReading(signal, draw);
  return card(TITLE, failure, table, verdict, h("div.row.spread", period, button("Count from now", restart, ".small")));
}
