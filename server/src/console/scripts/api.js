// Calls the server. Paths are relative, so the console also works under a proxy's prefix.

const ROLES = ["infer", "deploy", "admin"];
const STORED_KEY = "millrace-key";
const LONGEST_COMMAND = 4000;
const UNREACHABLE = "The server did not answer. Check that it is running, and that you are online.";
const READ_RETRIES = 3;
/** How long an upload's own reply is waited for: less than any proxy's timeout. */
const UPLOAD_WAIT_SECONDS = 10;
const UPLOAD_PAUSE_MS = 1000;
/** Of a key's requests a minute, for each thing that polls. A page has at most two, which leaves half for the user. */
const POLLING_SHARE = 1 / 4;

export class ApiError extends Error {
  /** The status is 0 if there was no reply. */
  constructor(status, body) {
    const { message, code } = errorIn(body);
    super(status ? (message ?? `The reply had status ${status}, and came from a proxy or gateway.`) : UNREACHABLE);
    this.status = status;
    this.code = code;
  }
}

function errorIn(body) {
  try {
    const { error, code } = JSON.parse(body);
    // OpenAI's routes give an object.
    return error.message ? error : { message: error, code };
  } catch {
    return {};
  }
}

export const session = {
  key: sessionStorage.getItem(STORED_KEY),
  /** Null until the server has said. */
  role: null,
  limits: {},
  /** When the last 429 said to try again. */
  retryAt: 0,
  /** What the server said, if it ended the session. */
  whyEnded: null,

  may(role) {
    return ROLES.indexOf(this.role) >= ROLES.indexOf(role);
  },

  /** Throws, and changes nothing, if the server refuses the key. */
  async start(key = this.key) {
    const { role, limits } = await (await call("v1/whoami", { key })).json();
    Object.assign(this, { key, role, limits, retryAt: 0, whyEnded: null });
    if (key) sessionStorage.setItem(STORED_KEY, key);
  },

  end(why = null) {
    Object.assign(this, { key: null, role: null, whyEnded: why });
    sessionStorage.removeItem(STORED_KEY);
    dispatchEvent(new Event("reload"));
  },
};

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function refusal(status, body, retryAfter) {
  const error = new ApiError(status, body);
  if (status === 401 && (session.role || session.key)) session.end(session.key && error.message);
  if (status === 429) session.retryAt = Date.now() + 1000 * (Number(retryAfter) || 1);
  return error;
}

export async function call(path, { key = session.key, ...options } = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  for (let retries = options.method ? 0 : READ_RETRIES; ; retries--) {
    const response = await fetch(path, { headers, cache: "no-store", ...options }).catch(() => {
      throw new ApiError(0);
    });
    if (response.ok) return response;
    const retryAfter = response.headers.get("Retry-After");
    const error = refusal(response.status, await response.text(), retryAfter);
    // A page's own reads can pass a key's limit on concurrent requests, so they try again, and not all at once.
    if (error.status !== 429 || retryAfter !== "1" || !retries) throw error;
    await sleep(1000 + 500 * Math.random());
  }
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
function sendFiles(name, form, signal, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", `${modelPath(name)}/versions`);
    request.setRequestHeader("Prefer", `respond-async, wait=${UPLOAD_WAIT_SECONDS}`);
    if (session.key) request.setRequestHeader("Authorization", `Bearer ${session.key}`);
    request.upload.onprogress = ({ loaded, total }) => onProgress(loaded, total);
    request.onloadend = () => {
      const { status, responseText } = request;
      if ([200, 201, 202].includes(status)) resolve(request);
      else reject(refusal(status, responseText, request.getResponseHeader("Retry-After")));
    };
    signal.addEventListener("abort", () => request.abort());
    request.send(form);
  });
}

/** Gives the version's number and whether it is new. `onWait` gets the error, if a status could not be read. */
export async function upload(name, form, signal, { onProgress, onWait }) {
  const { status, responseText } = await sendFiles(name, form, signal, onProgress);
  const { id, version } = JSON.parse(responseText);
  if (status !== 202) return { version, isNew: status === 201 };
  for (let trouble; ; ) {
    onWait(trouble);
    await pause(UPLOAD_PAUSE_MS);
    signal.throwIfAborted();
    trouble = null;
    const reply = await get(`${modelPath(name)}/uploads/${encodeURIComponent(id)}`).catch((error) => {
      // The upload goes on whether or not its status can be read.
      if (error.status === 0 || error.status === 429 || error.status >= 500) trouble = error;
      else throw error;
    });
    signal.throwIfAborted();
    if (reply?.failure) throw new Error(reply.failure.error);
    if (reply?.version) return { version: reply.version, isNew: reply.state === "stored" };
  }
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

/** A pause between polls, made longer if they would use up the key's requests. */
export const paced = (ms) => Math.max(ms, 60_000 / (POLLING_SHARE * (session.limits.requests_per_minute ?? Infinity)));

const pause = (ms) => sleep(Math.max(paced(ms), session.retryAt - Date.now()));

/** Runs `work` now, and then after each pause while the page is visible, until the signal aborts. */
export async function poll(signal, pauseMs, work) {
  while (!signal.aborted) {
    if (!document.hidden) await work();
    await pause(pauseMs);
  }
}
