// Asks for a key.

import { session } from "../scripts/api.js";
import { h, reload, show } from "../scripts/dom.js";
import { field, form, problem } from "../scripts/widgets.js";

const ONLY_METRICS =
  "That is a monitor key, which only reads /metrics. The console needs one with the role infer, deploy or admin.";

export function signInPage() {
  const key = h("input", { type: "password", required: true, autofocus: true, autocomplete: "off" });
  const ended = problem(session.whyEnded && `You were signed out: ${session.whyEnded}`);
  async function submit() {
    show(ended);
    const text = key.value.trim();
    if (/[^ -~]/.test(text)) throw new Error("A key has only ASCII letters, digits and punctuation.");
    await session.start(text).catch((error) => {
      // Every other role may ask who it is.
      throw error.code === "forbidden" ? new Error(ONLY_METRICS) : error;
    });
    reload();
  }
  const why = h("p.quiet", "Give the admin key, or a key that was made with it. It is kept in this tab only.");
  const body = form(
    submit,
    [h("h1", "This server needs a key"), why, ended, field("Key", key)],
    h("button.primary", "Sign in"),
  );
  return h("div.card.narrow", body);
}
