// Calls the server. Paths are relative, so the console also works under a proxy's prefix.

const ROLES = ["infer", "deploy", "admin"];
const STORED_KEY = "millrace-key";
const LONGEST_COMMAND = 4000;
const UNREACHABLE = "The server did not answer. Check that it is running, and that you are online.";

export class ApiError extends Error {
  /** The status is 0 if there was no reply. */
  constructor(status, body) {
    super(
      status ? (messageIn(body) ?? `The reply had status ${status}, and came from a proxy or gateway.`) : UNREACHABLE,
    );
    this.status = status;
  }
}

function messageIn(body) {
  try {
    const { error } = JSON.parse(body);
    // OpenAI's routes give an object.
    return error.message ?? error;
  } catch {
    return null;
  }
}

export const session = {
  key: sessionStorage.getItem(STORED_KEY),
  /** Null until the server has said. */
  role: null,

  may(role) {
    return ROLES.indexOf(this.role) >= ROLES.indexOf(role);
  },

  /** Throws, and changes nothing, if the server refuses the key. */
  async start(key = this.key) {
    this.role = (await (await call("v1/whoami", { key })).json()).role;
    this.key = key;
    if (key) sessionStorage.setItem(STORED_KEY, key);
  },

  end() {
    this.key = this.role = null;
    sessionStorage.removeItem(STORED_KEY);
    dispatchEvent(new Event("reload"));
  },
};

function refusal(status, body) {
  if (status === 401 && session.role) session.end();
  return new ApiError(status, body);
}

export async function call(path, { key = session.key, ...options } = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { headers, cache: "no-store", ...options }).catch(() => {
    throw new ApiError(0);
  });
  if (!response.ok) throw refusal(response.status, await response.text());
  return response;
}

export const get = async (path) => (await call(path)).json();
export const send = async (method, path, json) => (await call(path, { method, body: JSON.stringify(json) })).json();
export const remove = (path) => call(path, { method: "DELETE" });

export function modelPath(name, version, api = "v1") {
  return `${api}/models/${encodeURIComponent(name)}${version ? `/versions/${encodeURIComponent(version)}` : ""}`;
}

export async function allModels() {
  const models = [];
  for (let after = ""; after !== null; ) {
    const page = await get(`v1/models?${new URLSearchParams({ limit: 1000, after })}`);
    models.push(...page.models);
    after = page.next;
  }
  return models;
}

/** Through XMLHttpRequest, since fetch reports no progress. */
export function upload(name, form, signal, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", `${modelPath(name)}/versions`);
    if (session.key) request.setRequestHeader("Authorization", `Bearer ${session.key}`);
    request.upload.onprogress = ({ loaded, total }) => onProgress(loaded, total);
    request.onloadend = () => {
      const { status, responseText } = request;
      if (status === 200 || status === 201) resolve({ isNew: status === 201, ...JSON.parse(responseText) });
      else reject(refusal(status, responseText));
    };
    signal.addEventListener("abort", () => request.abort());
    request.send(form);
  });
}

/** The chunks of a generated reply, as they come. */
export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The reply broke off.");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.replace("data: ", ""))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

/** One word for a shell. */
export const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** curl's flag for a body of JSON. */
export const jsonFlag = (body) => (body.length > LONGEST_COMMAND ? "-d @request.json" : `-d ${quoted(body)}`);

/** A curl command for a POST to this server. It never holds the key itself. */
export function curl(path, data) {
  const key = session.key ? ' -H "Authorization: Bearer $MILLRACE_KEY"' : "";
  return `curl${key} ${new URL(path, document.baseURI)} ${data}`;
}

/** Runs `work` now, and then after each pause while the page is visible, until the signal aborts. */
export async function poll(signal, pauseMs, work) {
  while (!signal.aborted) {
    if (!document.hidden) await work();
    await new Promise((resolve) => setTimeout(resolve, pauseMs));
  }
}
