// Making, listing and revoking keys.

import { get, remove, send } from "../scripts/api.js";
import { h, reload, show } from "../scripts/dom.js";
import * as format from "../scripts/format.js";
import {
  badge,
  button,
  card,
  confirmRemoval,
  empty,
  field,
  form,
  heading,
  name,
  select,
  table,
} from "../scripts/widgets.js";

const ROLES = [
  ["infer", "infer: reads and runs models"],
  ["deploy", "deploy: also changes them"],
  ["admin", "admin: everything"],
];

function row(key) {
  const revoke = () =>
    confirmRemoval(`Revoke ${key.name}?`, "Whatever uses this key stops working within 2 seconds.", "Revoke", () =>
      remove(`v1/keys/${encodeURIComponent(key.id)}`).then(reload),
    );
  return [
    name(key.name),
    badge(key.role),
    name(key.models.join(", ")),
    format.date(key.created_at),
    button("Revoke", revoke, ".small.danger"),
  ];
}

async function listKeys() {
  const { keys } = await get("v1/keys");
  if (!keys.length)
    return empty("No keys yet", "Make one for each application, so that none of them holds the admin key.");
  return h("div.card.stack", table("Keys", ["Name", "Role", "Models", "Made", ">Actions"], keys, row));
}

export async function keysPage() {
  const [label, role, models] = [
    h("input", { required: true }),
    select(ROLES),
    h("input", { required: true, value: "*" }),
  ];
  const [list, made] = [h("div", await listKeys()), h("div.stack", { role: "status" })];
  async function submit() {
    const patterns = models.value.split(/[\s,]+/).filter(Boolean);
    const { key } = await send("POST", "v1/keys", { name: label.value, role: role.value, models: patterns });
    show(made, h("p", "Copy this key now. It cannot be shown again."), h("pre", key));
    show(list, await listKeys());
  }
  const fields = [field("Name", label), field("Role", role), field("Models, as in team-a-*", models)];
  return [
    heading("Keys"),
    card("Make a key", form(submit, h("div.row.fields", fields, h("button.primary", "Make key"))), made),
    list,
  ];
}
