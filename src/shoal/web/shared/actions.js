// Feedback on a user's action: that it is in progress, that it failed, or that it can be undone.

import { ConnectionError, isOnline } from "./server.js";
import { store, useEffect, useState } from "./ui.js";

const TOAST_MS = 10_000;

/**
 * Tracks the async function `work`, which `run` calls with its own arguments. `error` is the message of the latest failure.
 * The next run clears it, and so does `clear`. A connection error also clears when the server is back online.
 */
export function useAction(work) {
  const [{ running, failure }, set] = useState({ running: 0, failure: null });
  const clear = () => set((previous) => (previous.failure ? { ...previous, failure: null } : previous));
  const online = isOnline.use();
  useEffect(() => {
    if (online && failure instanceof ConnectionError) clear();
  }, [online]);

  async function run(...values) {
    if (values[0]?.type === "submit") values[0].preventDefault();
    set((previous) => ({ running: previous.running + 1, failure: null }));
    let failure = null;
    try {
      return await work(...values);
    } catch (error) {
      if (error.name !== "AbortError") failure = error;
    } finally {
      set((previous) => ({ running: previous.running - 1, failure }));
    }
  }
  return { run, clear, isBusy: running > 0, error: failure?.message };
}

export const toasts = store([]);

/** Shows a message for a few seconds. `action` is an optional `{label, run}`, such as Undo. */
export function toast(message, action) {
  const entry = { id: Math.random(), message, action, close: () => toasts.set(toasts.get().filter((each) => each !== entry)) };
  toasts.set([...toasts.get().slice(-2), entry]);
  setTimeout(entry.close, TOAST_MS);
}
