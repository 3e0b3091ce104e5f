// Finds a model's files among those that were chosen or dropped. Each is a [path, file] pair.

/** Beside its weights, a checkpoint may hold the same in other formats, and the checkpoints of its training. */
const CHECKPOINT_FILE =
  /^(\d+_[^/]*\/|additional_chat_templates\/)?([^/]*\.(json|txt|jinja|model)|model([.-][^/]*)?\.safetensors)$/;

const isHidden = (name) => name.startsWith(".");

/** From a picker of files, or of a folder. */
export function chosenFiles(files) {
  const inside = (file) => file.webkitRelativePath.split("/").slice(1);
  return [...files].filter((file) => !inside(file).some(isHidden)).map((file) => [inside(file).join("/") || file.name, file]);
}

async function filesIn(folder, prefix = "") {
  const [reader, found] = [folder.createReader(), []];
  // Each read gives only some of the entries.
  for (let entries; (entries = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
    for (const entry of entries.filter(({ name }) => !isHidden(name))) {
      if (entry.isDirectory) found.push(...(await filesIn(entry, `${prefix}${entry.name}/`)));
      else found.push([prefix + entry.name, await new Promise((...ends) => entry.file(...ends))]);
    }
  }
  return found;
}

/** The folder that a drop holds, if that is all. It must be asked for while the event lasts. */
export function droppedFolder({ items }) {
  const entry = items.length === 1 && items[0].webkitGetAsEntry();
  return entry?.isDirectory && { name: entry.name, read: () => filesIn(entry) };
}

/** The program, and the files that go with it: external data, or a checkpoint's weights and descriptions. */
export function modelAmong(all, isFolder) {
  const named = (pattern) => all.find(([path]) => pattern.test(path));
  const [onnx, config] = [named(/^[^/]*\.onnx$/i), named(/^config\.json$/)];
  const hasWeights = config && named(/^model\.safetensors(\.index\.json)?$/);
  // An ONNX file that was picked out by hand is meant.
  if (hasWeights && (isFolder || !onnx)) {
    return { program: config, files: all.filter((each) => each !== config && CHECKPOINT_FILE.test(each[0])) };
  }
  const program = onnx ?? config ?? named(/^[^/]*\.json$/i) ?? (isFolder ? null : all[0]);
  return program && { program, files: all.filter((each) => each !== program) };
}
