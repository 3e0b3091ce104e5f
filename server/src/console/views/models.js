// The list of models.

import { allModels, call, curl, poll, session } from "../scripts/api.js";
import { h, show } from "../scripts/dom.js";
import * as format from "../scripts/format.js";
import { button, empty, heading, modelLink, problem, shareBar, table, toast } from "../scripts/widgets.js";
import { onReading, recent } from "./activity.js";
import { openUpload } from "./upload.js";

const REFRESH_MS = 3000;

async function uploadExample() {
  try {
    openUpload({ files: [new File([await (await call("console/digits.json")).blob()], "digits.json")] });
  } catch (error) {
    toast(error.message);
  }
}

function welcome() {
  if (!session.may("deploy")) return empty("No models to show", "None has been uploaded that this key may use.");
  const element = empty(
    "Drop a model here",
    "An ONNX file with any external data, or a JSON program. It is stored, compiled and served with no configuration.",
    h(
      "div.row",
      button("Choose files", () => openUpload(), ".primary"),
      button("Use an example", uploadExample),
    ),
    h("pre", curl("v1/models/my-model/versions", "--data-binary @model.onnx")),
  );
  element.classList.add("drop");
  return element;
}

export async function modelsPage(signal) {
  let models = await allModels();
  const [list, failure, figures] = [h("div"), problem(), new Map()];
  const filter = h("input", {
    type: "search",
    placeholder: "Filter by name",
    "aria-label": "Filter by name",
    oninput: draw,
  });
  const measures = session.may("admin") ? [">Requests a second", ">Median", ">99th percentile"] : [];

  function measure(cells, model) {
    const { rate, p50, p99 } = recent(model);
    const texts = [format.number(rate), format.seconds(p50), format.seconds(p99)];
    for (const [index, cell] of cells.entries()) show(cell, texts[index]);
  }

  function row(model) {
    const cells = measures.map(() => h("span"));
    figures.set(model.name, cells);
    measure(cells, model.name);
    const link = h("a", { href: modelLink(model.name) }, model.name);
    return [link, format.number(model.versions.length), h("div.row", shareBar(model)), ...cells];
  }

  function draw() {
    figures.clear();
    filter.hidden = !models.length;
    const matching = models.filter(({ name }) => name.toLowerCase().includes(filter.value.trim().toLowerCase()));
    if (!models.length) show(list, welcome());
    else if (!matching.length) show(list, empty("No match", `No model's name contains “${filter.value}”.`));
    else show(list, h("div.card.stack", table("Models", ["Name", "Versions", "Traffic", ...measures], matching, row)));
  }

  draw();
  onReading(signal, () => figures.forEach(measure));
  poll(signal, REFRESH_MS, async () => {
    const fresh = await allModels().catch((error) => void show(failure, error.message));
    if (!fresh) return;
    show(failure);
    if (JSON.stringify(fresh) === JSON.stringify(models)) return;
    models = fresh;
    draw();
  });
  const upload = session.may("deploy") && button("Upload a model", () => openUpload(), ".primary");
  return [heading("Models", filter, upload), failure, list];
}
