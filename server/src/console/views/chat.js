// A conversation with a model that generates. What it writes is only ever shown as text.

import { call, chunks } from "../scripts/api.js";
import { h, show } from "../scripts/dom.js";
import * as format from "../scripts/format.js";
import { button, card, field, select, sendingForm } from "../scripts/widgets.js";

const MODES = [
  ["chat", "Chat"],
  ["text", "Continue the text"],
];

const turn = (speaker, ...content) => h("div.turn", h("p.quiet", speaker), content);

export function chatTab({ signal, version }) {
  const messages = [];
  const turns = h("div.stack");
  const log = h("div.log", { role: "log", tabindex: 0, "aria-label": "Conversation" }, turns);
  const box = h("textarea", { rows: 3, required: true });
  const mode = select(MODES, "chat");
  const temperature = h("input", { type: "number", min: 0, max: 2, step: "any", placeholder: "auto" });
  const longest = h("input", { type: "number", min: 1, placeholder: "auto" });
  let running = new AbortController();

  function request(text) {
    const options = {
      model: `${version.name}:${version.version}`,
      temperature: temperature.value ? temperature.valueAsNumber : null,
      max_tokens: longest.value ? longest.valueAsNumber : null,
      stream: true,
      stream_options: { include_usage: true },
    };
    return mode.value === "chat"
      ? ["v1/chat/completions", { ...options, messages: [...messages, { role: "user", content: text }] }]
      : ["v1/completions", { ...options, prompt: text }];
  }

  async function submit() {
    running = new AbortController();
    const [text, stopped, began] = [box.value, AbortSignal.any([signal, running.signal]), performance.now()];
    const [path, json] = request(text);
    try {
      const response = await call(path, { method: "POST", body: JSON.stringify(json), signal: stopped });
      // Only now, so that a message which is refused can be changed and sent again.
      if (box.value === text) box.value = "";
      const reply = { role: "assistant", content: "" };
      if (json.messages) messages.push(json.messages.at(-1), reply);
      await write(response, text, reply, began, stopped);
    } catch (error) {
      if (!stopped.aborted) throw error;
    }
  }

  async function write(response, asked, reply, began, stopped) {
    const [words, thoughts, figures] = [h("pre", { dir: "auto" }), h("pre", { dir: "auto" }), h("p.quiet")];
    const reasoning = h("details", { hidden: true }, h("summary", "Reasoning"), thoughts);
    turns.append(turn("You", h("pre.asked", { dir: "auto" }, asked)), turn(version.name, reasoning, words, figures));
    log.scrollTop = 0;
    stopped.addEventListener("abort", () => figures.textContent || show(figures, "Stopped"));
    let ending = "";
    for await (const { choices, usage } of chunks(response)) {
      const { delta = {}, text = delta.content ?? "", finish_reason } = choices[0] ?? {};
      reply.content += text;
      if (text) words.append(text);
      if (delta.reasoning_content) thoughts.append(delta.reasoning_content);
      reasoning.hidden &&= !delta.reasoning_content;
      if (finish_reason === "length") ending = ", cut at the limit";
      const took = format.seconds((performance.now() - began) / 1000);
      if (usage) show(figures, `${format.count(usage.completion_tokens, "token")} in ${took}${ending}`);
    }
  }

  function clear() {
    running.abort();
    messages.length = 0;
    show(turns);
  }

  const options = h("div.row", field("Mode", mode), field("Temperature", temperature), field("Most tokens", longest));
  const actions = [button("Stop", () => running.abort()), button("Clear", clear)];
  return card("Conversation", log, sendingForm(submit, [field("Message", box), options], ...actions));
}
