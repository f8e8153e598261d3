// Calls the server, and asks for its key when it wants one. The key lasts as long as the tab.

import { store } from "./store.js";

/** The server could not be reached. */
export class ConnectionError extends Error {}

/** While the server waits for a key: `{wasWrong, promise, resolve}`. */
export const keyRequest = store(null);

export function giveKey(key) {
  sessionStorage.setItem("shoal.key", key);
  keyRequest.get().resolve();
  keyRequest.set(null);
}

/** `fetch`, with a `json` body if one is given. It throws the server's own message. */
export async function call(path, { json, headers = {}, ...options } = {}) {
  if (json) options = { method: "POST", body: JSON.stringify(json), ...options };
  for (;;) {
    const key = sessionStorage.getItem("shoal.key");
    // A header holds bytes, and the server compares those of UTF-8.
    if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new ConnectionError("The server doesn't answer. Try again once it is back.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const { error } = await response.json().catch(() => ({}));
      throw new Error(error?.message ?? error ?? `the server answered ${response.status}`);
    }
    if (key === sessionStorage.getItem("shoal.key")) {
      if (!keyRequest.get()) keyRequest.set({ wasWrong: Boolean(key), ...Promise.withResolvers() });
      await keyRequest.get().promise;
    }
  }
}

export const get = async (path, options) => (await call(path, options)).json();

/** Has the browser save a blob as a file. */
export function saveAs(blob, name) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** The values of a stream of server-sent events. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const parts = (rest + piece.value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) {
      if (part.startsWith(":")) continue; // a keep-alive
      const data = part.slice("data: ".length);
      if (data === "[DONE]") return;
      const value = JSON.parse(data);
      if (value.error) throw new Error(value.error.message);
      yield value;
    }
  }
  throw new Error("the connection ended in the middle of the reply");
}
