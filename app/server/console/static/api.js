// Calls to the server. A key travels only in the Authorization header.

export const keys = { admin: "", api: "" };
export const refusals = new EventTarget();

const UNREACHABLE = "The server cannot be reached.";

class Refused extends Error {
  constructor(status, body) {
    let message = `The server answered with status ${status}.`;
    try {
      message = JSON.parse(body).error ?? message;
    } catch {
      // A proxy's own error page.
    }
    super(message);
    this.status = status;
    if (status === 401) refusals.dispatchEvent(new Event("key"));
  }
}

function authorization(path) {
  const key = path.startsWith("admin/") ? keys.admin : keys.api;
  // A header holds bytes, and the server compares them with the key's UTF-8.
  return key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
}

export async function request(path, { headers, ...options } = {}) {
  const sent = { ...options, cache: "no-store", headers: { ...headers, ...authorization(path) } };
  const response = await fetch(path, sent).catch((error) => {
    throw options.signal?.aborted ? error : new Error(UNREACHABLE);
  });
  if (!response.ok) throw new Refused(response.status, await response.text());
  return response;
}

export const getJson = async (path, signal) => (await request(path, { signal })).json();
export const getText = async (path, signal) => (await request(path, { signal })).text();
export const post = (path, body, signal) =>
  request(path, { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json" }, signal });

/** Slashes are escaped too, or the browser would resolve ".." into another route. */
export const fileRoute = (name) => `admin/files/${encodeURIComponent(name)}`;

/** Each server-sent event's JSON. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield JSON.parse(line.slice("data:".length));
    }
  }
}

/** By XMLHttpRequest, since fetch tells nothing of an upload's progress. */
export function upload(name, file, overwrite, onProgress) {
  return new Promise((resolve, reject) => {
    const path = `${fileRoute(name)}?overwrite=${overwrite}`;
    const call = new XMLHttpRequest();
    call.open("PUT", path);
    call.setRequestHeader("Authorization", authorization(path).Authorization);
    call.setRequestHeader("Content-Type", "application/octet-stream");
    call.upload.onprogress = (event) => onProgress(event.loaded / (event.total || 1));
    call.onerror = () => reject(new Error(`The upload of ${name} broke off.`));
    call.onload = () =>
      call.status === 201 ? resolve(JSON.parse(call.response)) : reject(new Refused(call.status, call.response));
    call.send(file);
  });
}

let described;
export const openapi = async () => (described ??= await getJson("openapi.json"));
