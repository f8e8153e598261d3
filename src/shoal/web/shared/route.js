// The address after "#": a view's name, and then whatever that view keeps there.

import { store } from "./store.js";

function read() {
  const [view, ...rest] = location.hash.slice(1).split("/");
  return { view, rest: new URLSearchParams(`rest=${rest.join("/")}`).get("rest") };
}

export const route = store(read());

/** A link's `href`, such as `link("chat", modelName)`. */
export const link = (view, rest) => (rest ? `#${view}/${encodeURIComponent(rest)}` : `#${view}`);

addEventListener("hashchange", () => route.set(read()));
