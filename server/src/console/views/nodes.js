// The servers that are alive.

import { get, poll } from "../scripts/api.js";
import { h, show } from "../scripts/dom.js";
import * as format from "../scripts/format.js";
import { badge, empty, facts, heading, name, problem, swatch } from "../scripts/widgets.js";

const REFRESH_MS = 2000;

function describe({ id, sidecar, devices }) {
  const device = ({ kind, name }) => [swatch(`var(--${kind})`, format.device(kind)), name];
  return h(
    "section.card.stack",
    h("div.row.spread", h("h2", name(id)), sidecar ? badge("takes ranks", "good") : badge("serves alone")),
    facts([["Sidecar", sidecar ? name(sidecar) : "none that is live"], ...devices.map(device)]),
  );
}

export function nodesPage(signal) {
  const [list, failure, total] = [h("div"), problem(), h("span.quiet", { role: "status" })];
  let drawn;
  poll(signal, REFRESH_MS, async () => {
    const reply = await get("v1/nodes").catch((error) => void show(failure, error.message));
    if (!reply) return;
    show(failure);
    if (drawn === JSON.stringify(reply)) return;
    drawn = JSON.stringify(reply);
    const { nodes } = reply;
    show(
      total,
      `${format.count(nodes.length, "live server")}, ${nodes.filter((node) => node.sidecar).length} with a sidecar`,
    );
    show(
      list,
      nodes.length
        ? h("div.gallery", nodes.map(describe))
        : empty("No nodes", "No server has reported to the database yet."),
    );
  });
  return [heading("Nodes", total), failure, list];
}
