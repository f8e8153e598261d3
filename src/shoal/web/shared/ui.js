// Preact with htm's templates in place of JSX, stores for state that components share, and the current route.

import htm from "../vendor/htm.js";
import { h } from "../vendor/preact.js";
import { useLayoutEffect, useState } from "../vendor/preact-hooks.js";

export { h, render } from "../vendor/preact.js";
export * from "../vendor/preact-hooks.js";

/** A string in a template becomes text or an attribute's value, and is never parsed as HTML. */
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
    /** Calls `listener` after each `set`. Returns a function that ends this. */
    subscribe(listener) {
      listeners.add(listener);
      return () => listeners.delete(listener);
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

function readRoute() {
  const [view, ...rest] = location.hash.slice(1).split("/");
  // Unlike decodeURIComponent, URLSearchParams doesn't throw on a malformed escape.
  return { view, param: new URLSearchParams(`param=${rest.join("/")}`).get("param") };
}

/** The URL's `#view/param`, as `{view, param}`. The parameter is a model's name in Chat, and a job's id in Jobs. */
export const route = store(readRoute());

/** The `href` of a route, such as `link("chat", modelName)`. */
export const link = (view, param) => (param ? `#${view}/${encodeURIComponent(param)}` : `#${view}`);

addEventListener("hashchange", () => route.set(readRoute()));
