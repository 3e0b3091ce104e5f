// Sends a picture or a sound to a model that takes one, and shows what it makes of it.

import { call, curl, modelPath, quoted } from "../scripts/api.js";
import { h, show } from "../scripts/dom.js";
import * as format from "../scripts/format.js";
import { card, classTable, curlDetails, facts, field, form, prose, roundTrip, table } from "../scripts/widgets.js";

const SHOWN_NUMBERS = 64;

function embedding(vector) {
  const rest = vector.length - SHOWN_NUMBERS;
  const numbers = vector.slice(0, SHOWN_NUMBERS).map(format.score).join(", ");
  return [
    facts([
      ["Dimensions", format.number(vector.length)],
      ["Norm", format.score(Math.sqrt(vector.reduce((sum, number) => sum + number * number, 0)))],
    ]),
    h("pre", numbers, rest > 0 && `, … and ${format.number(rest)} more`),
  ];
}

function transcript({ text, language, duration, segments }, player) {
  function play(seconds) {
    player.currentTime = seconds;
    // That the browser cannot play it is said beside the player.
    player.play().catch(() => {});
  }
  function row({ start, end, text }) {
    const from = format.clock(start);
    const attributes = { type: "button", "aria-label": `Play from ${from}`, onclick: () => play(start) };
    return [h("button.small", attributes, from), format.clock(end), prose(text.trim())];
  }
  return [
    facts([
      ["Language", language || "none"],
      ["Length", format.clock(duration)],
    ]),
    text.trim() ? h("p.transcript", { tabindex: 0 }, prose(text.trim())) : h("p.quiet", "It heard no speech."),
    segments.length > 0 && table("Segments", ["From", "To", "Text"], segments, row),
  ];
}

/** By what a model takes: its element, its other fields, the path, body and curl flags of a file, and its reply. */
const MEDIA = {
  picture: ({ task }) => ({
    label: "Picture",
    accept: "image/*",
    preview: h("img.preview", { alt: "The picture that was chosen" }),
    request: (model, file) => [`${modelPath(model)}/predict`, file, `--data-binary ${quoted(`@${file.name}`)}`],
    draw: (answer) => (task === "embed" ? embedding(answer[0]) : classTable(answer)),
  }),
  sound() {
    const preview = h("audio.preview", { controls: true, "aria-label": "The recording that was chosen" });
    const language = h("input", { placeholder: "detect it", spellcheck: "false" });
    function request(model, file) {
      const all = Object.entries({ model, response_format: "verbose_json", language: language.value.trim() });
      const [parts, body] = [all.filter(([, value]) => value), new FormData()];
      for (const part of [...parts, ["file", file]]) body.append(...part);
      // curl gives a meaning to commas and semicolons in a name that is not in double quotes.
      const flags = [
        ...parts.map((part) => `--form-string ${quoted(part.join("="))}`),
        `-F ${quoted(`file=@"${file.name.replace(/["\\]/g, "\\$&")}"`)}`,
      ];
      return ["v1/audio/transcriptions", body, flags.join(" ")];
    }
    const fields = field("Language, as a code such as en", language);
    const draw = (answer) => transcript(answer, preview);
    return { label: "Recording", accept: "audio/*,video/mp4,video/webm", preview, fields, request, draw };
  },
};

export function mediaTab({ signal, version }) {
  const { label, accept, preview, fields, request, draw } = MEDIA[version.takes](version);
  const picker = h("input", { type: "file", accept, required: true, "data-drop": true, onchange: choose });
  const [about, reply] = [h("p.quiet", { role: "status" }), h("div.stack")];
  let sending;

  function forget() {
    sending?.abort();
    URL.revokeObjectURL(preview.src);
    preview.pause?.();
  }

  function choose() {
    const [file] = picker.files;
    forget();
    preview.hidden = !file;
    if (file) preview.src = URL.createObjectURL(file);
    show(about, file ? [prose(file.name), `, ${format.bytes(file.size)}`] : "Choose a file, or drop one on the page.");
    show(reply, h("p.quiet", `Send a ${label.toLowerCase()} to see the reply here.`));
    show(element.querySelector(".problem"));
  }

  async function submit() {
    const [path, body, flags] = request(`${version.name}:${version.version}`, picker.files[0]);
    const [own, began] = [new AbortController(), performance.now()];
    sending = own;
    show(reply, h("p.quiet", "No reply yet."));
    try {
      const answer = await (await call(path, { method: "POST", body, signal: own.signal })).json();
      show(reply, roundTrip(began), draw(answer), curlDetails(curl(path, flags)));
    } catch (error) {
      // Another file has been chosen since.
      if (!own.signal.aborted) throw error;
    }
  }

  preview.addEventListener("error", () => {
    preview.hidden = true;
    about.append(". This browser cannot open it, but the server may.");
  });
  signal.addEventListener("abort", forget);
  const element = form(submit, [field(label, picker), preview, about, fields], h("button.primary", "Send"));
  choose();
  return h("div.columns", card("Request", element), card("Reply", reply));
}
