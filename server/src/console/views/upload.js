// Uploads a program with its files, chosen or dropped anywhere on the page.

import { session, upload } from "../scripts/api.js";
import { go, h, show } from "../scripts/dom.js";
import * as format from "../scripts/format.js";
import { dialog, field, modelLink, toast } from "../scripts/widgets.js";

const NAME = "[A-Za-z0-9][A-Za-z0-9_.\\-]{0,127}";

/** The rest go with it: external data, or a checkpoint's weights and tokeniser. */
function programAmong(files) {
  const ending = (pattern) => files.find((file) => pattern.test(file.name));
  return ending(/\.onnx$/i) ?? ending(/^config\.json$/) ?? ending(/\.json$/i) ?? files[0];
}

function nameFor(file) {
  // Every checkpoint has one, so it says nothing of the model.
  if (file.name === "config.json") return "";
  return file.name
    .replace(/\.[^.]*$/, "")
    .replace(/[^\w.-]+/g, "-")
    .replace(/^[_.-]+/, "")
    .slice(0, 128);
}

/** With a model's name, it offers a new version of that model. */
export function openUpload({ files = [], model = "" } = {}) {
  const picker = h("input", { type: "file", multiple: true, required: true, onchange: describeFiles });
  const name = h("input", {
    required: true,
    pattern: NAME,
    value: model,
    title: "Letters, digits, _ . and -",
    spellcheck: "false",
  });
  const settings = h("textarea", {
    rows: 3,
    "aria-label": "Settings, as JSON",
    placeholder: '{"order": "memory", "max_batch_requests": 8}',
  });
  const [bar, status] = [h("progress", { hidden: true, "aria-label": "Upload" }), h("p.quiet", { role: "status" })];
  let suggested = "";

  function describeFiles() {
    const chosen = [...picker.files];
    if (!chosen.length) return show(status, "A checkpoint's files, an ONNX file and its data, or a JSON program.");
    const program = programAmong(chosen);
    if (name.value === suggested) name.value = suggested = nameFor(program);
    const others = chosen.length > 1 ? ` and ${format.count(chosen.length - 1, "more file")}` : "";
    show(status, `${program.name}${others}, ${format.bytes(chosen.reduce((sum, file) => sum + file.size, 0))}`);
  }

  function showProgress(sent, total) {
    if (sent < total) bar.value = sent / total;
    else bar.removeAttribute("value");
    show(status, sent < total ? `Sent ${format.bytes(sent)} of ${format.bytes(total)}` : "Compiling and storing…");
  }

  async function submit(signal) {
    const [body, chosen] = [new FormData(), [...picker.files]];
    const program = programAmong(chosen);
    if (settings.value.trim()) body.append("settings", settings.value);
    for (const file of chosen) body.append(file === program ? "program" : "file", file);
    bar.hidden = false;
    try {
      const { name: stored, version, isNew } = await upload(name.value, body, signal, showProgress);
      toast(isNew ? `Uploaded ${stored} version ${version}` : `Nothing changed: that is already version ${version}`);
      go(modelLink(stored, "overview", version));
    } finally {
      bar.hidden = true;
      describeFiles();
    }
  }

  const transfer = new DataTransfer();
  for (const file of files) transfer.items.add(file);
  picker.files = transfer.files;
  describeFiles();
  const content = [
    field("Files", picker),
    field("Model name, new or existing", name),
    h("details", h("summary", "Settings"), settings),
    bar,
    status,
  ];
  dialog(model ? "Upload a version" : "Upload a model", content, h("button.primary", "Upload"), submit);
  if (files.length) name.focus();
}

export function acceptDrops() {
  const highlight = (isOn) => document.body.classList.toggle("dragging", isOn);
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    highlight(session.may("deploy"));
  });
  addEventListener("dragleave", (event) => event.relatedTarget || highlight(false));
  addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    highlight(false);
    if (!session.may("deploy")) return toast("Uploading needs a key with the role deploy");
    if (document.querySelector("dialog [aria-busy]")) return toast("Wait for this to finish, or cancel it");
    document.querySelector("dialog")?.close();
    const model = document.querySelector("[data-model]")?.dataset.model;
    openUpload({ files: [...event.dataTransfer.files], model });
  });
}
