import { useEffect, useRef, useState } from "../shared/ui.js";
import { ConnectionError } from "../shared/api.js";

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
