// What the compiler made of a version: its steps by device, region and model, and its memory under each order.

import { get, modelPath } from "../scripts/api.js";
import { chart } from "../scripts/chart.js";
import { h, show } from "../scripts/dom.js";
import * as format from "../scripts/format.js";
import { namedSizes } from "../scripts/tensors.js";
import { card, colour, field, name, problem, select, swatch, table, tiles, versionLink } from "../scripts/widgets.js";

const ORDERS = ["auto", "program", "memory", "priority"];
const TARGETS = [
  ["", "This server"],
  ["cpu", "CPU"],
  ["cuda", "GPU (CUDA)"],
];

const STEP_COLUMNS = ["Device", "Region", "A batch runs", "Nodes", ">Live memory"];
const MODEL_COLOURS = 6;

const paint = (device) => `var(--${device})`;
const label = ({ model, version }) => `${model}:${version}`;

/** A lane for each device, in which neighbouring regions differ in shade. */
function lanes({ steps, regions }) {
  return [...new Set(regions.map(({ device }) => device))].sort().map((device) => {
    const own = [...regions.keys()].filter((region) => regions[region].device === device);
    const block = (step, index) =>
      step.device === device ? { index, colour: paint(device), isOdd: own.indexOf(step.region) % 2 === 1 } : [];
    return { label: format.device(device), blocks: steps.flatMap(block) };
  });
}

/** The versions whose nodes a pipeline's steps do, in the order of their first steps. Any other plan has none. */
function sources({ steps }, { calls }) {
  const found = new Map(calls.length ? steps.flatMap(({ models }) => models.map((each) => [label(each), each])) : []);
  const painted = ([own, each], index) => [own, { ...each, colour: `var(--model-${index % MODEL_COLOURS})` }];
  return new Map([...found].map(painted));
}

/** A lane for each of them. A step that is fused across a border lies in both. */
function modelLanes({ steps }, models) {
  return [...models].map(([own, { colour }]) => ({
    label: own,
    blocks: steps.flatMap((step, index) => (step.models.map(label).includes(own) ? { index, colour } : [])),
  }));
}

function memoryChart(plans, shown, models) {
  const { element, draw } = chart("Live memory at each step", {
    format: format.bytes,
    isBinary: true,
    isStepped: true,
  });
  const series = plans.map((plan, index) => ({
    label: plan.order,
    colour: colour(index),
    values: plan.steps.map((step) => step.live_bytes),
    summary: `peak ${format.bytes(plan.memory.peak_live_bytes)}`,
    isFaint: plan !== shown,
  }));
  function describe(index) {
    const { op, device, region, nodes, models: own } = shown.steps[index];
    const from = models.size && own.length ? ` of ${own.map(label).join(" and ")}` : "";
    return `Step ${index + 1}: ${op}${from} on the ${format.device(device)}, region ${region} · ${nodes.join(", ")}`;
  }
  const hint = "Point at a step, or use the arrow keys. Orders that agree lie on one line.";
  const ends = ["step 1", `step ${shown.steps.length}`];
  draw({ series, lanes: [...lanes(shown), ...modelLanes(shown, models)], ends, describe, hint });
  const entries = [...models.values()].map((each) => swatch(each.colour, versionLink(each)));
  const legend = h("div.row.legend", { role: "group", "aria-label": "Models" }, "Steps come from", entries);
  return card("Memory over time, under each order", element, models.size > 0 && legend);
}

function describePlan(plans, order, version) {
  const shown = plans.find((plan) => plan.order === order);
  const { steps, regions, transfers, memory } = shown;
  const figures = tiles([
    ["Steps", format.number(steps.length)],
    ["Regions", format.number(regions.length)],
    ["Peak live memory", format.bytes(memory.peak_live_bytes)],
    ["Arena", format.bytes(memory.arena_bytes)],
    [shown.ranks > 1 ? `Weights on each of ${shown.ranks} ranks` : "Weights", format.bytes(memory.weights_bytes)],
  ]);
  if (!steps.length)
    return [
      figures,
      card("Steps", h("p.quiet", "Nothing is left to compute: every output is an input, a view or a constant.")),
    ];
  const place = (device) => swatch(paint(device), format.device(device));
  const models = sources(shown, version);
  const source = (each) => h("div", swatch(models.get(label(each)).colour, label(each)));
  const step = ([index, { op, nodes, device, region, merged, live_bytes, models: own }]) => [
    index + 1,
    h("strong", op),
    ...(models.size ? [own.map(source)] : []),
    place(device),
    region,
    merged ? "together" : "one by one",
    name(nodes.join(", ")),
    format.bytes(live_bytes),
  ];
  const transfer = ({ value, from, to }) => [name(value), place(from), place(to)];
  return [
    figures,
    shown.unsharded.length > 0 && card("Whole on every rank", ...shown.unsharded.map((reason) => h("p", reason))),
    memoryChart(plans, shown, models),
    transfers.length > 0 &&
      card("Copies between regions", table("Copies", ["Value", "From", "To"], transfers, transfer)),
    card(
      "Steps",
      table(
        "Steps",
        ["Step", "Operator", ...(models.size ? ["Model"] : []), ...STEP_COLUMNS],
        [...steps.entries()],
        step,
      ),
    ),
  ];
}

export function planTab({ version }) {
  const [result, failure] = [h("div.stack", h("p.quiet", "Planning…")), problem()];
  let plans, asked;
  const draw = () => plans && show(result, describePlan(plans, order.value, version));
  const target = select(TARGETS, "", { onchange: load });
  const order = select(
    ORDERS.map((each) => [each, each]),
    version.settings.order,
    { onchange: draw },
  );
  const sizeInput = ([dimension, value]) => [dimension, h("input", { type: "number", min: 0, value, onchange: load })];
  const sizes = [...namedSizes(version, (_, axis) => (axis === 0 ? 1 : 128))].map(sizeInput);

  async function load() {
    // A size that is left alone is the server's to choose, and its name may be one that a query cannot hold.
    const changed = sizes.filter(([, input]) => input.value && input.value !== input.defaultValue);
    const query = { dims: changed.map(([dimension, input]) => `${dimension}:${input.value}`).join(",") };
    if (target.value) query.target = target.value;
    const path = (order) =>
      `${modelPath(version.name, version.version)}/plan?${new URLSearchParams({ ...query, order })}`;
    const mine = Promise.all(ORDERS.map((each) => get(path(each))));
    asked = mine;
    const outcome = await mine.catch((error) => error);
    if (mine !== asked) return;
    plans = outcome instanceof Error ? null : outcome;
    show(failure, !plans && outcome.message);
    show(result);
    draw();
  }

  load();
  return [
    h(
      "div.row.fields",
      field("Target", target),
      field("Order", order),
      sizes.map((pair) => field(...pair)),
    ),
    failure,
    result,
  ];
}
