import { useLayoutEffect, useState } from "./ui.js";

/** A value that lives outside the components. `use()` reads it, and draws the calling component again when it is set. */
export function store(value) {
  const listeners = new Set();
  return {
    get: () => value,
    set(next) {
      value = next;
      listeners.forEach((listener) => listener({}));
    },
    use() {
      const [, redraw] = useState();
      const drawn = value;
      useLayoutEffect(() => {
        listeners.add(redraw);
        if (drawn !== value) redraw({});
        return () => listeners.delete(redraw);
      }, []);
      return value;
    },
  };
}
