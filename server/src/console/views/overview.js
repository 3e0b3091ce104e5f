// What a version takes and gives, and how it was stored.

import { session } from "../scripts/api.js";
import { h } from "../scripts/dom.js";
import * as format from "../scripts/format.js";
import { badge, card, facts, name, table, versionLink } from "../scripts/widgets.js";
import { activity } from "./activity.js";

function tensors(title, list) {
  const row = (tensor) => [name(tensor.name), badge(tensor.datatype), name(format.shape(tensor.shape))];
  return card(title, list.length ? table(title, ["Name", "Type", "Shape"], list, row) : h("p.quiet", "None."));
}

export function overviewTab({ signal, version }) {
  const setting = ([key, value]) => [key, name(typeof value === "string" ? value : JSON.stringify(value))];
  const stored = [
    version.task && ["Task", badge(version.task)],
    version.takes && ["Takes", version.takes],
    version.calls.length > 0 && ["Calls", version.calls.map((callee) => h("p", versionLink(callee)))],
    ["Uploaded", format.date(version.created_at)],
    ["Size", format.bytes(version.size_bytes)],
    ["Digest", name(version.digest)],
    ...version.files.map((file) => [name(file.name), format.bytes(file.size_bytes)]),
  ];
  return [
    session.may("admin") && activity(signal, version.name),
    h(
      "div.columns",
      tensors("Inputs", version.inputs),
      tensors("Outputs", version.outputs),
      card("Program", facts(stored.filter(Boolean))),
      card("Settings", facts(Object.entries(version.settings).map(setting))),
    ),
  ];
}
