// What a user's action tells them: that it is under way, that it failed, or that it can be undone.

import { ConnectionError, isOnline } from "./server.js";
import { store, useEffect, useState } from "./ui.js";

const TOAST_MS = 10_000;

/**
 * `run` calls `work` with its arguments, and `error` is the message of its latest failure. That clears at the next run,
 * at `clear`, which a form calls when its input changes, and when a server that was gone comes back.
 */
export function useAction(work) {
  const [{ running, failure }, set] = useState({ running: 0, failure: null });
  const clear = () => set((now) => (now.failure ? { ...now, failure: null } : now));
  const online = isOnline.use();
  useEffect(() => {
    if (online && failure instanceof ConnectionError) clear();
  }, [online]);

  async function run(...values) {
    if (values[0]?.type === "submit") values[0].preventDefault();
    set((now) => ({ running: now.running + 1, failure: null }));
    let failure = null;
    try {
      return await work(...values);
    } catch (error) {
      if (error.name !== "AbortError") failure = error;
    } finally {
      set((now) => ({ running: now.running - 1, failure }));
    }
  }
  return { run, clear, isBusy: running > 0, error: failure?.message };
}

export const toasts = store([]);

/** A passing message. `action` is an optional `{label, run}`, such as Undo. */
export function toast(message, action) {
  const entry = { id: Math.random(), message, action, close: () => toasts.set(toasts.get().filter((each) => each !== entry)) };
  toasts.set([...toasts.get().slice(-2), entry]);
  setTimeout(entry.close, TOAST_MS);
}
