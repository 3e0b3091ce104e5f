// One model: its heading, its tabs, and the version that they show.

import { call, get, modelPath, session } from "../scripts/api.js";
import { go, h } from "../scripts/dom.js";
import { badge, button, modelLink, problem, select, shares } from "../scripts/widgets.js";
import { chatTab } from "./chat.js";
import { mediaTab } from "./media.js";
import { overviewTab } from "./overview.js";
import { planTab } from "./plan.js";
import { requestTab } from "./request.js";
import { textTab } from "./text.js";
import { trafficTab } from "./traffic.js";
import { openUpload } from "./upload.js";

const TABS = [
  { id: "overview", title: "Overview", draw: overviewTab },
  { id: "try", title: "Try it", draw: tryTab },
  { id: "tensors", title: "Tensors", draw: requestTab, isFor: ({ task }) => task },
  { id: "plan", title: "Plan", draw: planTab },
  { id: "versions", title: "Versions and traffic", draw: trafficTab },
];

function tryTab(page) {
  if (!page.version.task) return requestTab(page);
  if (page.version.takes !== "text") return mediaTab(page);
  return page.version.task === "generate" ? chatTab(page) : textTab(page);
}

export async function modelPage(signal, name, tabId, chosen) {
  const model = await get(modelPath(name));
  const tab = TABS.find(({ id }) => id === tabId) ?? TABS[0];
  const [busiest] = shares(model).reduce((most, next) => (next[1] >= most[1] ? next : most));
  const number = chosen ?? busiest;
  const [version, trouble] = await Promise.all([
    get(modelPath(name, number)),
    call(`${modelPath(name, number, "v2")}/ready`).then(
      () => null,
      // A 429 is about the key, and says nothing of the model.
      (error) => (error.status === 429 ? Promise.reject(error) : error.message),
    ),
  ]);

  const versions = model.versions.toReversed().map((each) => [each, `Version ${each}`]);
  const onchange = ({ target }) => go(modelLink(name, tab.id, target.value));
  const link = ({ id, title }) =>
    h("a", { id: `tab-${id}`, href: modelLink(name, id, chosen), "aria-current": id === tab.id && "page" }, title);
  return [
    h(
      "div.row.spread",
      { "data-model": name },
      h("div.row", h("h1", name), trouble ? badge("not ready", "bad") : badge("ready", "good")),
      h(
        "div.row",
        select(versions, version.version, { id: "version", "aria-label": "Version", onchange }),
        session.may("deploy") && button("Upload a version", () => openUpload({ model: name })),
      ),
    ),
    h("nav.tabs", { "aria-label": "This model" }, TABS.filter(({ isFor }) => !isFor || isFor(version)).map(link)),
    trouble && problem(trouble),
    await tab.draw({ signal, model, version }),
  ];
}
