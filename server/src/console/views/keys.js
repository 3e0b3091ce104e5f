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
  ["monitor", "monitor: only reads metrics"],
];
const LIMITS = [
  { id: "requests_per_minute", label: "Requests a minute", noun: "request", per: "a minute" },
  { id: "tokens_per_minute", label: "Tokens a minute", noun: "token", per: "a minute" },
  { id: "concurrent_requests", label: "Requests at once", noun: "request", per: "at once" },
];
const COLUMNS = ["Name", "Role", "Models", "Limits", "Made", "Expires", ">Actions"];

function describeLimits(limits) {
  const lines = LIMITS.filter(({ id }) => limits[id]).map(({ id, noun, per }) =>
    h("div", `${format.count(limits[id], noun)} ${per}`),
  );
  return lines.length ? lines : h("span.quiet", "none");
}

function describeExpiry(time) {
  if (!time) return h("span.quiet", "never");
  return [h("div", format.date(time)), new Date(time) <= Date.now() && badge("expired", "bad")];
}

function row(key) {
  const revoke = () =>
    confirmRemoval(`Revoke ${key.name}?`, "Whatever uses this key stops working within 2 seconds.", "Revoke", () =>
      remove(`v1/keys/${encodeURIComponent(key.id)}`).then(reload),
    );
  return [
    name(key.name),
    badge(key.role),
    name(key.models.join(", ")),
    describeLimits(key.limits),
    format.date(key.created_at),
    describeExpiry(key.expires_at),
    button("Revoke", revoke, ".small.danger"),
  ];
}

async function listKeys() {
  const { keys } = await get("v1/keys");
  if (!keys.length)
    return empty("No keys yet", "Make one for each application, so that none of them holds the admin key.");
  return h("div.card.stack", table("Keys", COLUMNS, keys, row));
}

export async function keysPage() {
  const [label, role, models] = [
    h("input", { required: true }),
    select(ROLES),
    h("input", { required: true, value: "*" }),
  ];
  const expiry = h("input", { type: "datetime-local", max: "9999-01-01T00:00" });
  const limitInput = () => h("input.wide", { type: "number", min: 1, max: 2 ** 32 - 1, placeholder: "no limit" });
  const limits = LIMITS.map(limitInput);
  const [list, made] = [h("div", await listKeys()), h("div.stack", { role: "status" })];
  async function submit() {
    const chosen = LIMITS.map(({ id }, index) => [id, limits[index].valueAsNumber]).filter(([, limit]) => limit);
    const { key } = await send("POST", "v1/keys", {
      name: label.value,
      role: role.value,
      models: models.value.split(/[\s,]+/).filter(Boolean),
      expires_at: expiry.value ? new Date(expiry.value).toISOString() : null,
      limits: Object.fromEntries(chosen),
    });
    show(made, h("p", "Copy this key now. It cannot be shown again."), h("pre", key));
    show(list, await listKeys());
  }
  const limitFields = LIMITS.map(({ label }, index) => field(label, limits[index]));
  const fields = [
    h("div.row.fields", field("Name", label), field("Role", role), field("Models, as in team-a-*", models)),
    h("div.row.fields", field("Expires, in your time zone", expiry), limitFields),
    h("p.quiet", "Expiry and limits are optional. Each server counts the limits for itself."),
  ];
  return [heading("Keys"), card("Make a key", form(submit, fields, h("button.primary", "Make key")), made), list];
}
