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

/**
 * Makes a double click, or an Enter key that is held down, one action anywhere on the page. By its second click, another
 * button may be in the same place: Stop for Send, or the next row's Delete. A button with `data-repeats` takes every click.
 */
export function ignoreRepeatedClicks() {
  function ignore(event) {
    if (!event.target.closest("button, a")?.matches(":not([data-repeats])")) return;
    event.preventDefault();
    event.stopPropagation();
  }
  for (const type of ["mousedown", "click"]) addEventListener(type, (event) => event.detail > 1 && ignore(event), true);
  addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && ignore(event), true);
}

export const toasts = store([]);

/** Shows a message for a few seconds. `action` is an optional `{label, run}`, such as Undo. */
export function toast(message, action) {
  const entry = { id: Math.random(), message, action, close: () => toasts.set(toasts.get().filter((each) => each !== entry)) };
  toasts.set([...toasts.get().slice(-2), entry]);
  setTimeout(entry.close, TOAST_MS);
}
