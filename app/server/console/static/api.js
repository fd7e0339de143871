// Calls to the server. A key travels only in the Authorization header.

export const keys = { admin: "", api: "" };
export const refusals = new EventTarget();

/** The server is away or not ready. The page has one notice for it, so only an action that it has stopped says more. */
export class Outage extends Error {
  constructor(message = "The server cannot be reached.") {
    super(message);
    refusals.dispatchEvent(new CustomEvent("outage", { detail: message }));
  }
}

function refusal(path, status, body) {
  let message;
  try {
    message = JSON.parse(body).error;
  } catch {
    // A proxy's own error page.
  }
  // Admin routes work while the model loads, so their own 503 is about that call.
  if (message ? status === 503 && !path.startsWith("admin/") : status >= 502) return new Outage(message);
  if (status === 401) refusals.dispatchEvent(new Event("key"));
  return Object.assign(new Error(message ?? `The server answered with status ${status}.`), { status });
}

/** For a promise that fails when the connection does. */
const connected = (promise) =>
  promise.catch((error) => {
    if (error.name === "AbortError") throw error;
    throw error.name === "TimeoutError" ? new Outage("The server does not answer.") : new Outage();
  });

function authorization(path) {
  const key = path.startsWith("admin/") ? keys.admin : keys.api;
  // A header holds bytes, and the server compares them with the key's UTF-8.
  return key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
}

export async function request(path, { body, ...options } = {}) {
  const headers = { ...(body && { "Content-Type": "application/json" }), ...authorization(path) };
  const response = await connected(fetch(path, { ...options, body: JSON.stringify(body), cache: "no-store", headers }));
  if (!response.ok) throw refusal(path, response.status, await connected(response.text()));
  return response;
}

export const json = (response) => connected(response.json());
export const getJson = async (path, signal) => json(await request(path, { signal }));
export const getText = async (path, signal) => connected((await request(path, { signal })).text());
export const getBlob = async (path) => connected((await request(path)).blob());
export const post = (path, body, signal) => request(path, { method: "POST", body, signal });

// Slashes are escaped too, or the browser would resolve ".." into another route.
export const fileRoute = (name) => `admin/files/${encodeURIComponent(name)}`;
export const libraryRoute = (kind, name) => `admin/library/${kind}/${encodeURIComponent(name)}`;

/** Each server-sent event's JSON. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk; !(chunk = await connected(reader.read())).done; ) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield JSON.parse(line.slice("data:".length));
    }
  }
}

/** By XMLHttpRequest, since fetch tells nothing of an upload's progress. */
export function upload(name, file, overwrite, onProgress = () => {}) {
  return new Promise((resolve, reject) => {
    const path = `${fileRoute(name)}?overwrite=${overwrite}`;
    const call = new XMLHttpRequest();
    call.open("PUT", path);
    call.setRequestHeader("Authorization", authorization(path).Authorization);
    call.setRequestHeader("Content-Type", "application/octet-stream");
    call.upload.onprogress = (event) => onProgress(event.loaded / (event.total || 1));
    call.onerror = () => reject(new Error(`The upload of ${name} broke off.`));
    call.onload = () =>
      call.status === 201 ? resolve(JSON.parse(call.response)) : reject(refusal(path, call.status, call.response));
    call.send(file);
  });
}

let described;
export const openapi = async () => (described ??= await getJson("openapi.json"));
