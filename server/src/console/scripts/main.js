// Chooses the page for the address, and keeps the bar above it.

import { activityPage } from "../views/activity.js";
import { keysPage } from "../views/keys.js";
import { modelPage } from "../views/model.js";
import { modelsPage } from "../views/models.js";
import { nodesPage } from "../views/nodes.js";
import { signInPage } from "../views/sign-in.js";
import { acceptDrops } from "../views/upload.js";
import { session } from "./api.js";
import { h, reload, show } from "./dom.js";
import { watch } from "./metrics.js";
import { badge, button, empty, heading } from "./widgets.js";

// A page takes a signal of its end and the rest of the address, and gives its content.
const SECTIONS = [
  {
    id: "models",
    title: "Models",
    role: "infer",
    page: (signal, name, ...rest) => (name ? modelPage(signal, name, ...rest) : modelsPage(signal)),
  },
  { id: "activity", title: "Activity", role: "admin", page: activityPage },
  { id: "nodes", title: "Nodes", role: "admin", page: nodesPage },
  { id: "keys", title: "Keys", role: "admin", page: keysPage, needsKeys: true },
];
const FAILURES = { 0: "No answer", 403: "Not allowed", 404: "Not found", 429: "Too many requests" };

const main = document.querySelector("main");
let visit, watching;

function drawBar(current) {
  const offered = SECTIONS.filter(({ role, needsKeys }) => session.may(role) && (session.key || !needsKeys));
  const link = ({ id, title }) => h("a", { href: `#/${id}`, "aria-current": id === current && "page" }, title);
  show(document.getElementById("sections"), offered.map(link), h("a", { href: "docs" }, "API"));
  const signOut = button("Sign out", () => session.end(), ".small");
  const account = session.key && [session.role && badge(`${session.role} key`), signOut];
  show(document.getElementById("account"), account);
}

function failure(title, text) {
  const actions = h("div.row", button("Try again", reload, ".primary"), h("a", { href: "#/models" }, "All models"));
  return [heading(title), empty("This page cannot be shown", text, actions)];
}

async function content(signal, id, rest) {
  try {
    if (!session.role) {
      watching?.abort();
      watching = null;
      await session.start();
    }
    if (session.may("admin") && !watching) {
      watching = new AbortController();
      watch(watching.signal);
    }
    const section = SECTIONS.find((section) => section.id === id);
    if (!section) return failure("Not found", "The console has no page at this address.");
    if (!session.may(section.role))
      return failure(section.title, `This page needs a key with the role ${section.role}.`);
    return await section.page(signal, ...rest.map(decodeURIComponent));
  } catch (error) {
    if (error.status === 401) return signInPage();
    return failure(FAILURES[error.status] ?? "Something failed", error.message);
  }
}

async function navigate(event) {
  visit?.abort();
  visit = new AbortController();
  const { signal } = visit;
  const [id = "models", ...rest] = location.hash.split("/").slice(1).filter(Boolean);
  main.ariaBusy = "true";
  const page = await content(signal, id, rest);
  if (signal.aborted) return;
  const focused = main.contains(document.activeElement) && document.activeElement.id;
  drawBar(id);
  show(main, h("div.stack", page)).ariaBusy = null;
  document.title = `${main.querySelector("h1").textContent} · Millrace`;
  // Whoever works by keyboard keeps their place if the new page has it too.
  const next = main.querySelector("[autofocus]") ?? (focused && document.getElementById(focused));
  (next || (event && main))?.focus({ preventScroll: true });
}

addEventListener("hashchange", navigate);
addEventListener("reload", navigate);
document.getElementById("skip").addEventListener("click", () => main.focus());
acceptDrops();
navigate();
