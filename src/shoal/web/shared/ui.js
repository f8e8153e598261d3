// Preact, with htm's templates in place of JSX. A string in a template is only ever text or an attribute's value.

import htm from "../vendor/htm.js";
import { h } from "../vendor/preact.js";
import { useLayoutEffect, useState } from "../vendor/preact-hooks.js";

export { Fragment, h, render } from "../vendor/preact.js";
export * from "../vendor/preact-hooks.js";

export const html = htm.bind(h);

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

// The address after "#": a view's name, and then whatever that view keeps there.

function read() {
  const [view, ...rest] = location.hash.slice(1).split("/");
  return { view, rest: new URLSearchParams(`rest=${rest.join("/")}`).get("rest") };
}

export const route = store(read());

/** A link's `href`, such as `link("chat", modelName)`. */
export const link = (view, rest) => (rest ? `#${view}/${encodeURIComponent(rest)}` : `#${view}`);

addEventListener("hashchange", () => route.set(read()));
