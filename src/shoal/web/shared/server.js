// What the server is doing, asked once a second.

import { get } from "./api.js";
import { store } from "./store.js";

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
