// Calls the server, and asks for its key when it wants one. The key lasts as long as the tab.

import { store, useEffect, useRef, useState } from "./ui.js";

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

// What the server is doing, asked once a second.

const POLL_MS = 1000, HIDDEN_POLL_MS = 10_000, CATALOG_MS = 30_000;
const SILENCE_MS = 10_000; // after which a server that keeps the connection open counts as gone

/** The body of /dashboard/state, with /api/tags' models as `catalog`. It is null until the first answer. */
export const server = store(null);
export const isOnline = store(true);

// Listing the models reads files, so it is done only now and then, or when the loaded ones change.
let catalog = { models: [], loaded: null, at: 0 };
let timer, asked = 0, shown = 0;

export async function poll() {
  const turn = ++asked;
  clearTimeout(timer);
  const silence = setTimeout(() => turn === asked && isOnline.set(false), SILENCE_MS);
  try {
    const state = await get("dashboard/state");
    const loaded = state.models.map((model) => model.name).join();
    if (loaded !== catalog.loaded || Date.now() - catalog.at > CATALOG_MS) {
      catalog = { ...(await get("api/tags")), loaded, at: Date.now() };
    }
    if (turn > shown) {
      shown = turn;
      server.set({ ...state, catalog: catalog.models });
      if (!isOnline.get()) isOnline.set(true);
    }
  } catch {
    catalog.at = 0;
    if (turn === asked) isOnline.set(false);
  } finally {
    clearTimeout(silence);
    if (turn === asked) timer = setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
  }
}

/** Asks now, for the list of models too. Call it after changing something. */
export function refresh() {
  catalog.at = 0;
  return poll();
}

document.addEventListener("visibilitychange", () => document.hidden || poll());

const IDLE_MS = 5000;

/**
 * What `load` gives. While the view is active it is asked again with each new `state` if `isMoving(value)`, and otherwise
 * now and then. `set` takes a newer value, such as an action's answer. A new `key` loads at once.
 */
export function usePolled(load, { key, state, isActive, isMoving }) {
  const [{ value, error }, show] = useState({});
  const asked = useRef({ turn: 0, at: 0, isOpen: false }).current;

  async function reload() {
    const turn = ++asked.turn;
    asked.isOpen = true;
    const change = await load().then(
      (value) => ({ value, error: null }),
      (error) => (error instanceof ConnectionError ? {} : { error: error.message }), // the frame says that
    );
    if (turn !== asked.turn) return;
    Object.assign(asked, { at: Date.now(), isOpen: false });
    show((now) => ({ ...now, ...change }));
  }
  function set(value) {
    Object.assign(asked, { turn: asked.turn + 1, isOpen: false });
    show({ value });
  }
  useEffect(() => {
    if (isActive) reload();
  }, [key, isActive]);
  useEffect(() => {
    if (isActive && !asked.isOpen && ((value && isMoving(value)) || Date.now() - asked.at > IDLE_MS)) reload();
  }, [state]);
  return { value, error, reload, set };
}
