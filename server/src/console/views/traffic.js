// A model's versions: their shares of traffic, how each is doing, and deleting them.

import { get, modelPath, remove, send, session } from "../scripts/api.js";
import { go, h, reload, show } from "../scripts/dom.js";
import * as format from "../scripts/format.js";
import { button, card, confirmRemoval, form, modelLink, shareBar, table, toast } from "../scripts/widgets.js";
import { comparison } from "./comparison.js";

function deleteVersion(model, number) {
  const isLast = model.versions.length === 1;
  const consequence = isLast ? "It is the only version, so the model goes with it." : "Its number is never used again.";
  confirmRemoval(`Delete version ${number}?`, `${consequence} This cannot be undone.`, "Delete", async () => {
    await remove(modelPath(model.name, number));
    toast(`Deleted version ${number}`);
    go(isLast ? "#/models" : modelLink(model.name, "versions"));
  });
}

function deleteModel({ name, versions }) {
  const consequence = `Its ${format.count(versions.length, "version")} will be gone, and requests to it will fail. This cannot be undone.`;
  confirmRemoval(`Delete ${name}?`, consequence, "Delete", async () => {
    await remove(modelPath(name));
    toast(`Deleted ${name}`);
    go("#/models");
  });
}

export function trafficTab({ signal, model }) {
  const mayChange = session.may("deploy");
  const isPinned = Object.keys(model.weights).length > 0;
  const weights = isPinned ? { ...model.weights } : { [model.versions.at(-1)]: 100 };
  const bar = h("div.stack", shareBar(model));
  const highest = Math.max(100, ...Object.values(weights));

  function weightControls(number) {
    function oninput({ target }) {
      (target === slider ? exact : slider).value = target.value;
      weights[number] = target.valueAsNumber || 0;
      show(bar, shareBar({ ...model, weights }));
    }
    const common = { min: 0, value: weights[number] ?? 0, oninput };
    const slider = h("input", { type: "range", max: highest, "aria-label": `Slider for version ${number}`, ...common });
    const exact = h("input", { type: "number", "aria-label": `Weight of version ${number}`, ...common });
    return h("div.row", slider, exact);
  }

  function row(number) {
    const [uploaded, size] = [h("span"), h("span")];
    get(modelPath(model.name, number)).then(
      ({ created_at, size_bytes, files }) => {
        show(uploaded, format.date(created_at));
        show(size, format.bytes(files.reduce((sum, file) => sum + file.size_bytes, size_bytes)));
      },
      (error) => show(uploaded, error.message),
    );
    const link = h("a", { href: modelLink(model.name, "overview", number) }, `Version ${number}`);
    if (!mayChange) return [link, String(weights[number] ?? 0), uploaded, size];
    return [
      link,
      weightControls(number),
      uploaded,
      size,
      button("Delete", () => deleteVersion(model, number), ".small.danger"),
    ];
  }

  async function apply(chosen) {
    await send("PUT", `${modelPath(model.name)}/traffic`, { weights: chosen });
    toast("Traffic moved");
    reload();
  }

  async function submit() {
    const positive = Object.entries(weights).filter(([, weight]) => weight > 0);
    if (!positive.length) throw new Error("Give at least one version a weight above 0.");
    await apply(Object.fromEntries(positive));
  }

  const rule = isPinned
    ? "are shared by weight. A new version gets none until it is given some."
    : "go to the newest version.";
  const columns = ["Version", "Weight", "Uploaded", ">Size", ...(mayChange ? [">Actions"] : [])];
  const content = [
    h("p.quiet", `Requests that name no version ${rule}`),
    bar,
    table("Versions", columns, model.versions.toReversed(), row),
  ];
  const compared = comparison(signal, model);
  if (!mayChange)
    return [card("Traffic", content, h("p.quiet", "Changing this needs a key with the role deploy.")), compared];
  const follow =
    isPinned && button("Follow the newest version", () => apply({}).catch((error) => toast(error.message)));
  return [
    card("Traffic", form(submit, content, h("button.primary", { id: "apply" }, "Apply weights"), follow)),
    compared,
    h(
      "div.row",
      button("Delete this model", () => deleteModel(model), ".danger"),
    ),
  ];
}
