// Asks for a key.

import { session } from "../scripts/api.js";
import { h, reload } from "../scripts/dom.js";
import { field, form } from "../scripts/widgets.js";

export function signInPage() {
  const key = h("input", { type: "password", required: true, autofocus: true, autocomplete: "off" });
  async function submit() {
    const text = key.value.trim();
    if (/[^ -~]/.test(text)) throw new Error("A key has only ASCII letters, digits and punctuation.");
    await session.start(text);
    reload();
  }
  const why = h("p.quiet", "Give the admin key, or a key that was made with it. It is kept in this tab only.");
  const body = form(
    submit,
    [h("h1", "This server needs a key"), why, field("Key", key)],
    h("button.primary", "Sign in"),
  );
  return h("div.card.narrow", body);
}
