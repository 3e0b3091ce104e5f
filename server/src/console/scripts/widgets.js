// The pieces that pages are made of.

import { h, show } from "./dom.js";
import * as format from "./format.js";

const TOAST_MS = 4000;
const ROWS_AT_ONCE = 100;

export const card = (title, ...content) => h("section.card.stack", h("h2", title), content);
export const field = (label, control) => h("label.field", h("span", label), control);
export const name = (text) => h("bdi.name", text);
export const prose = (text) => h("bdi.prose", text);
export const badge = (text, tone) => h(tone ? `span.badge.${tone}` : "span.badge", text);
export const button = (label, onclick, kind = "") => h(`button${kind}`, { type: "button", onclick }, label);
export const empty = (title, text, ...rest) => h("section.card.stack.empty", h("h2", title), h("p", text), rest);
export const problem = (text) => h("p.problem", { role: "alert" }, text);
export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.map(([term, value]) => [h("dt", term), h("dd", value)]),
  );
export const tiles = (pairs) =>
  h(
    "dl.tiles",
    pairs.map(([term, value]) => h("div.card", h("dt", term), h("dd", value))),
  );
export const colour = (index) => `var(--series-${index % 4})`;
export const swatch = (paint, ...text) => h("span.swatch", { style: { "--colour": paint } }, text);

export function heading(title, ...actions) {
  return h("div.row.spread", h("h1", title), h("div.row", actions));
}

export function modelLink(model, tab = "overview", version = "") {
  return `#/models/${encodeURIComponent(model)}/${tab}${version && `/${version}`}`;
}

/** A link to a version, which is a {model, version}. */
export const versionLink = ({ model, version }) =>
  h("a", { href: modelLink(model, "overview", version) }, `${model} version ${version}`);

/** Options are [value, label] pairs. */
export function select(options, chosen, attributes = {}) {
  return h(
    "select",
    attributes,
    options.map(([value, label]) => h("option", { value, selected: value === chosen }, label)),
  );
}

/** A column's title starts with ">" if it holds numbers. A long table shows more rows on request. */
export function table(label, columns, items, cells) {
  const cell = (tag) => (content, index) => h(columns[index].startsWith(">") ? `${tag}.number` : tag, content);
  const body = h("tbody");
  const more = button("", extend);
  function extend() {
    const shown = body.rows.length;
    body.append(...items.slice(shown, 2 * shown + ROWS_AT_ONCE).map((item) => h("tr", cells(item).map(cell("td")))));
    show(more, `Show more (${format.number(items.length - body.rows.length)} left)`);
    more.hidden = body.rows.length === items.length;
  }
  extend();
  const head = h("thead", h("tr", columns.map((title) => title.replace(">", "")).map(cell("th"))));
  return [h("div.scroll", { role: "group", tabindex: 0, "aria-label": label }, h("table", head, body)), more];
}

/** A bar is empty at a score of 0 and full at 1. */
export function classTable(classes) {
  const bar = (score) => h("span.score", { style: { "--share": Math.min(1, Math.max(0, score)) } });
  return table("Classes", ["Label", ">Score"], classes, ({ label, score }) => [
    prose(label),
    [bar(score), format.score(score)],
  ]);
}

/** Says that a request which began at this time has succeeded. */
export function roundTrip(began) {
  const took = h("span.quiet", `round trip ${format.seconds((performance.now() - began) / 1000)}`);
  return h("p.row", { role: "status" }, badge("200 OK", "good"), took);
}

/** A form whose `submit` runs once at a time. What that throws is shown above the actions. */
export function form(submit, content, ...actions) {
  const failure = problem();
  function setBusy(state) {
    element.ariaBusy = state;
    for (const action of element.querySelectorAll("button.primary")) action.ariaDisabled = state;
  }
  async function onsubmit(event) {
    event.preventDefault();
    if (element.ariaBusy) return;
    setBusy("true");
    show(failure);
    try {
      await submit();
    } catch (error) {
      show(failure, error.message);
    }
    setBusy(null);
  }
  const element = h("form.stack", { onsubmit }, content, failure, actions.length > 0 && h("div.row.actions", actions));
  return element;
}

/** A form with boxes of several lines, in which Enter alone cannot send. */
export function sendingForm(submit, content, ...actions) {
  const element = form(submit, content, h("button.primary", "Send"), h("span.quiet", "or Ctrl+Enter"), actions);
  element.addEventListener(
    "keydown",
    (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && element.requestSubmit(),
  );
  return element;
}

export const curlDetails = (command) => h("details", h("summary", "The same with curl"), h("pre", command));

/** Opens a form in a dialog, which closes once `submit` has succeeded. `submit` gets a signal of its closing. */
export function dialog(title, content, action, submit) {
  const closed = new AbortController();
  const close = () => element.close();
  const body = form(
    () => submit(closed.signal).then(close),
    [h("h2", title), content],
    button("Cancel", close),
    action,
  );
  const element = h("dialog.card", { "aria-label": title }, body);
  element.addEventListener("close", () => {
    closed.abort();
    element.remove();
  });
  document.body.append(element);
  element.showModal();
}

export function confirmRemoval(title, consequence, verb, remove) {
  dialog(title, h("p", consequence), h("button.danger", verb), remove);
}

let toastTimer;

export function toast(text) {
  const element = show(document.getElementById("toast"), text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => show(element), TOAST_MS);
}

/** Each version's fraction of the requests that name none, as [version, fraction]. */
export function shares({ versions, weights }) {
  const weighted = versions.filter((version) => weights[version] > 0);
  const total = weighted.reduce((sum, version) => sum + weights[version], 0);
  return total ? weighted.map((version) => [version, weights[version] / total]) : [[versions.at(-1), 1]];
}

export function shareBar(model) {
  const parts = shares(model);
  const segment = ([version, share]) => h("span", { style: { "--colour": colour(version - 1), flex: share } });
  const label = ([version, share]) =>
    swatch(colour(version - 1), `v${version} `, h("span.quiet", format.percent(share)));
  return [h("div.shares", parts.map(segment)), h("div.row.legend", parts.map(label))];
}
