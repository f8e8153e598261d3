// Talking to the server: requests, the API key, and polling.

import { store, useEffect, useRef, useState } from "./ui.js";

/** The server could not be reached. */
export class ConnectionError extends Error {}

/** `{wasWrong, promise, resolve}` while a request waits for the user to enter the API key, and otherwise null. */
export const keyRequest = store(null);

/** Keeps the API key until the tab closes, and retries the requests that were waiting for it. */
export function submitKey(key) {
  sessionStorage.setItem("shoal.key", key);
  keyRequest.get().resolve();
  keyRequest.set(null);
}

/** The `error` of the server's answer as an Error, with its `type`, such as "not_found_error". */
const asError = (error) => Object.assign(new Error(error.message ?? error), { type: error.type });

/**
 * `fetch` with the API key, which it asks for after a 401. A `json` option is posted. An error has the server's message.
 * Naming a model that the server lacks is an error, unless `mayDownload` is set.
 */
export async function call(path, { json, headers = {}, mayDownload = false, ...options } = {}) {
  if (json) options = { method: "POST", body: JSON.stringify(json), ...options };
  if (!mayDownload) headers["Shoal-Download"] = "never";
  for (;;) {
    const key = sessionStorage.getItem("shoal.key");
    // A header's characters stand for bytes, and the server expects the key in UTF-8.
    if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new ConnectionError("The server doesn't answer. Try again once it is back.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const { error } = await response.json().catch(() => ({}));
      throw asError(error ?? `the server answered ${response.status}`);
    }
    if (key === sessionStorage.getItem("shoal.key")) {
      if (!keyRequest.get()) keyRequest.set({ wasWrong: Boolean(key), ...Promise.withResolvers() });
      await keyRequest.get().promise;
    }
  }
}

/** `call`, for a response in JSON. */
export const callJson = async (path, options) => (await call(path, options)).json();

/** Downloads a blob as a file. */
export function saveAs(blob, name) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Yields the JSON value of each server-sent event. */
export async function* readEvents(response) {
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
      if (value.error) throw asError(value.error);
      yield value;
    }
  }
  throw new Error("the connection ended in the middle of the reply");
}

const POLL_MS = 1000, HIDDEN_POLL_MS = 10_000, CATALOG_MS = 30_000;
const OFFLINE_MS = 10_000; // a poll that takes longer than this marks the server as offline

/** The latest body of /dashboard/state, plus the models of /api/tags as `catalog`. Views get it as `state`. Null at first. */
export const serverState = store(null);
export const isOnline = store(true);

// The server reads files to list its models, so the catalog is fetched only every CATALOG_MS, or when a model loads or unloads.
let catalog = { models: [], loaded: null, at: 0 };
let timer, lastStarted = 0, lastApplied = 0; // polls are numbered, since their responses can arrive out of order

/** Updates `serverState` and `isOnline`, and schedules the next poll. */
export async function poll() {
  const serial = ++lastStarted;
  clearTimeout(timer);
  const offlineTimer = setTimeout(() => serial === lastStarted && isOnline.set(false), OFFLINE_MS);
  try {
    const state = await callJson("dashboard/state");
    const loaded = state.models.map((model) => model.name).join();
    if (loaded !== catalog.loaded || Date.now() - catalog.at > CATALOG_MS) {
      catalog = { ...(await callJson("api/tags")), loaded, at: Date.now() };
    }
    if (serial > lastApplied) {
      lastApplied = serial;
      serverState.set({ ...state, catalog: catalog.models });
      if (!isOnline.get()) isOnline.set(true);
    }
  } catch {
    catalog.at = 0;
    if (serial === lastStarted) isOnline.set(false);
  } finally {
    clearTimeout(offlineTimer);
    if (serial === lastStarted) timer = setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
  }
}

/** Polls now, and fetches the catalog too. Call it after changing something on the server. */
export function refresh() {
  catalog.at = 0;
  return poll();
}

document.addEventListener("visibilitychange", () => document.hidden || poll());

const IDLE_POLL_MS = 5000;

/**
 * Keeps the result of `load` up to date while `isActive`. It reloads with each new `state` if `isChanging(value)`, and
 * otherwise every IDLE_POLL_MS. A new `key` reloads at once. `set` supplies a newer value, such as an action's response.
 */
export function usePolled(load, { key, state, isActive, isChanging }) {
  const [{ value, error }, setResult] = useState({});
  const latest = useRef({ serial: 0, at: 0, isPending: false }).current;

  async function reload() {
    const serial = ++latest.serial;
    latest.isPending = true;
    const change = await load().then(
      (value) => ({ value, error: null }),
      (error) => (error instanceof ConnectionError ? {} : { error: error.message }), // the frame reports a lost connection
    );
    if (serial !== latest.serial) return;
    Object.assign(latest, { at: Date.now(), isPending: false });
    setResult((previous) => ({ ...previous, ...change }));
  }
  function set(value) {
    Object.assign(latest, { serial: latest.serial + 1, isPending: false });
    setResult({ value });
  }
  useEffect(() => {
    if (isActive) reload();
  }, [key, isActive]);
  useEffect(() => {
    if (isActive && !latest.isPending && ((value && isChanging(value)) || Date.now() - latest.at > IDLE_POLL_MS)) reload();
  }, [state]);
  return { value, error, reload, set };
}
