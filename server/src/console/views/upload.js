// Uploads a program with its files, chosen or dropped anywhere on the page.

import { session, upload } from "../scripts/api.js";
import { go, h, show } from "../scripts/dom.js";
import { chosenFiles, droppedFolder, modelAmong } from "../scripts/files.js";
import * as format from "../scripts/format.js";
import { dialog, field, modelLink, toast } from "../scripts/widgets.js";

const NAME = "[A-Za-z0-9][A-Za-z0-9_.\\-]{0,127}";

function nameFor(program, folder) {
  // Every checkpoint has one, so it says nothing of the model.
  return (folder || (program === "config.json" ? "" : program.replace(/\.[^.]*$/, "")))
    .replace(/[^\w.-]+/g, "-")
    .replace(/^[_.-]+/, "")
    .slice(0, 128);
}

function put(picker, files) {
  const transfer = new DataTransfer();
  for (const file of files) transfer.items.add(file);
  picker.files = transfer.files;
}

/** With a model's name, it offers a new version of that model. A `folder` is a name and its [path, file] pairs. */
export function openUpload({ files = [], folder, model = "" } = {}) {
  const picker = h("input", { type: "file", multiple: true, onchange: () => pick(picker) });
  const folderPicker = h("input", { type: "file", webkitdirectory: true, onchange: () => pick(folderPicker) });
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
  let chosen, isSent;

  function pick(used) {
    (used === picker ? folderPicker : picker).value = "";
    choose(chosenFiles(used.files), used.files[0]?.webkitRelativePath.split("/")[0]);
  }

  function choose(all, folderName) {
    chosen = modelAmong(all, Boolean(folderName));
    if (chosen && name.value === suggested) name.value = suggested = nameFor(chosen.program[0], folderName);
    describeFiles();
  }

  function describeFiles() {
    if (!chosen) return show(status, "A checkpoint, an ONNX file and its data, or a JSON program.");
    const { program, files } = chosen;
    const others = files.length ? ` and ${format.count(files.length, "more file")}` : "";
    const bytes = [program, ...files].reduce((sum, [, file]) => sum + file.size, 0);
    show(status, `${program[0]}${others}, ${format.bytes(bytes)}`);
  }

  function showProgress(sent, total) {
    if (sent >= total) return showWait();
    bar.value = sent / total;
    show(status, `Sent ${format.bytes(sent)} of ${format.bytes(total)}`);
  }

  function showWait(trouble) {
    isSent = true;
    bar.removeAttribute("value");
    const text = trouble ? `Still waiting to hear how it ends: ${trouble.message}` : "Compiling and storing…";
    if (status.textContent !== text) show(status, text);
  }

  async function submit(signal) {
    if (!chosen) throw new Error("Choose a model's files, or a folder with a config.json or an ONNX file at its top.");
    const body = new FormData();
    if (settings.value.trim()) body.append("settings", settings.value);
    body.append("program", chosen.program[1]);
    for (const [path, file] of chosen.files) body.append("file", file, path);
    bar.hidden = false;
    isSent = false;
    const stored = name.value;
    const warn = () => isSent && toast(`The server has the files, and may still store them as ${stored}`);
    signal.addEventListener("abort", warn);
    try {
      const { version, isNew } = await upload(stored, body, signal, { onProgress: showProgress, onWait: showWait });
      toast(isNew ? `Uploaded ${stored} version ${version}` : `Nothing changed: that is already version ${version}`);
      go(modelLink(stored, "overview", version));
    } finally {
      signal.removeEventListener("abort", warn);
      bar.hidden = true;
      describeFiles();
    }
  }

  put(picker, files);
  choose(folder?.files ?? chosenFiles(files), folder?.name);
  const content = [
    field("Files", picker),
    field("Or a folder", folderPicker),
    field("Model name, new or existing", name),
    h("details", h("summary", "Settings"), settings),
    bar,
    status,
  ];
  dialog(model ? "Upload a version" : "Upload a model", content, h("button.primary", "Upload"), submit);
  if (chosen) name.focus();
}

export function acceptDrops() {
  const highlight = (isOn) => document.body.classList.toggle("dragging", isOn);
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  // The picker of a page that tries a model on a file.
  const trying = () => !document.querySelector("dialog") && document.querySelector("[data-drop]");
  addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    highlight(session.may("deploy") || Boolean(trying()));
  });
  addEventListener("dragleave", (event) => event.relatedTarget || highlight(false));
  addEventListener("drop", async (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    highlight(false);
    const [files, folder, picker] = [[...event.dataTransfer.files], droppedFolder(event.dataTransfer), trying()];
    if (picker && files.length === 1 && !folder && !/\.(onnx|json)$/i.test(files[0].name)) {
      put(picker, files);
      return picker.dispatchEvent(new Event("change"));
    }
    if (!session.may("deploy")) return toast("Uploading needs a key with the role deploy");
    if (document.querySelector("dialog [aria-busy]")) return toast("Wait for this to finish, or cancel it");
    // Its own handler would remove it only after the next one has opened.
    document.querySelector("dialog")?.close();
    document.querySelector("dialog")?.remove();
    const model = document.querySelector("[data-model]")?.dataset.model;
    try {
      openUpload(folder ? { folder: { name: folder.name, files: await folder.read() }, model } : { files, model });
    } catch (error) {
      toast(`The folder cannot be read: ${error.message}`);
    }
  });
}
