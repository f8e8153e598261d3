// Calls the server, and asks for its key when it wants one. The key lasts as long as the tab.

import { $, on } from "./dom.js";

let asking = null;

function askForKey(wasWrong) {
  $("#key-reason").textContent = wasWrong ? "That key is wrong. Try again." : "This server needs its API key.";
  asking ??= Promise.withResolvers();
  if (!$("#key-dialog").open) $("#key-dialog").showModal();
  return asking.promise;
}

on("#key-dialog", "close", () => asking && $("#key-dialog").showModal());
on("#key-form", "submit", ({ target }) => {
  sessionStorage.setItem("shoal.key", target.key.value.trim());
  target.reset();
  asking.resolve();
  asking = null;
  $("#key-dialog").close();
});

export async function call(path, { json, headers = {}, ...options } = {}) {
  if (json) Object.assign(options, { method: "POST", body: JSON.stringify(json) });
  for (;;) {
    const key = sessionStorage.getItem("shoal.key");
    // A header holds bytes, and the server compares those of UTF-8.
    if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    if (response.status !== 401) {
      const { error } = await response.json().catch(() => ({}));
      throw new Error(error?.message ?? error ?? `the server answered ${response.status}`);
    }
    if (key === sessionStorage.getItem("shoal.key")) await askForKey(Boolean(key));
  }
}

export const get = async (path, options) => (await call(path, options)).json();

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
