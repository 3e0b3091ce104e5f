// Sends a request that is made from the signature, and shows the reply.

import { call, curl, jsonFlag, modelPath } from "../scripts/api.js";
import { h, show } from "../scripts/dom.js";
import * as format from "../scripts/format.js";
import {
  guessSize,
  inputJson,
  namedSizes,
  outputText,
  parseReply,
  parseShape,
  sampleValues,
} from "../scripts/tensors.js";
import { badge, card, curlDetails, field, name, sendingForm } from "../scripts/widgets.js";

/** One input's shape and values. The values follow the shape until they are edited. */
function editor(input, sizes) {
  const shape = h("input.name", { oninput: refill, spellcheck: "false" });
  const values = h("textarea", { spellcheck: "false" });
  let sample = "";
  function refill() {
    const parsed = parseShape(shape.value);
    if (!parsed || values.value !== sample) return;
    values.value = sample = sampleValues(input.datatype, parsed);
    values.rows = Math.min(8, sample.split("\n").length + 1);
  }
  function resize() {
    const size = (each, axis) => sizes.get(each) ?? (each === -1 ? guessSize(input.shape, axis) : each);
    shape.value = input.shape?.map(size).join(", ") ?? "1";
    refill();
  }
  resize();
  const legend = h(
    "legend",
    name(input.name),
    " ",
    badge(input.datatype),
    " ",
    h("span.quiet", format.shape(input.shape)),
  );
  return {
    element: h("fieldset.stack", legend, field("Shape", shape), field("Values, or a single one to repeat", values)),
    json: () => inputJson(input, shape.value, values.value),
    follow: (dimension) => input.shape?.includes(dimension) && resize(),
  };
}

function describeReply(response, text, seconds) {
  const timings = [...(response.headers.get("Server-Timing") ?? "").matchAll(/(\w+);dur=([\d.]+)/g)];
  const parts = [...timings.map(([, part, ms]) => [part, ms / 1000]), ["round trip", seconds]];
  const output = (tensor) => [
    h("p", name(tensor.name), " ", badge(tensor.datatype), " ", h("span.quiet", format.shape(tensor.shape))),
    h("pre", outputText(tensor)),
  ];
  return [
    h(
      "p.row",
      { role: "status" },
      badge("200 OK", "good"),
      h("span.quiet", parts.map(([part, time]) => `${part} ${format.seconds(time)}`).join(" · ")),
    ),
    parseReply(text).outputs.map(output),
  ];
}

export function requestTab({ signal, version }) {
  const path = `${modelPath(version.name, version.version, "v2")}/infer`;
  const sizes = namedSizes(version, guessSize);
  const editors = version.inputs.map((input) => editor(input, sizes));
  const reply = h("div.stack", h("p.quiet", "Send a request to see its outputs here."));

  function sizeField([dimension, size]) {
    function oninput({ target }) {
      if (!target.validity.valid || !target.value) return;
      sizes.set(dimension, target.valueAsNumber);
      for (const each of editors) each.follow(dimension);
    }
    return field(dimension, h("input", { type: "number", min: 0, value: size, oninput }));
  }

  async function submit() {
    show(reply, h("p.quiet", "No reply yet."));
    // A model with state takes only requests of a sequence, so this is a whole one.
    const sequence = { sequence_id: `console-${Math.random()}`, sequence_start: true, sequence_end: true };
    const parameters = version.settings.state?.length ? `"parameters":${JSON.stringify(sequence)},` : "";
    const body = `{${parameters}"inputs":[${editors.map((each) => each.json()).join(",")}]}`;
    const began = performance.now();
    const response = await call(path, { method: "POST", body, signal });
    const text = await response.text();
    const described = describeReply(response, text, (performance.now() - began) / 1000);
    show(reply, described, curlDetails(curl(path, jsonFlag(body))));
  }

  const content = [sizes.size > 0 && h("div.row", [...sizes].map(sizeField)), editors.map(({ element }) => element)];
  return h("div.columns", card("Request", sendingForm(submit, content)), card("Reply", reply));
}
