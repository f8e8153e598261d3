import { store } from "../shared/store.js";

/** A hook that gives a module's default export, which is fetched when it is first needed. Until then it gives null. */
export function lazy(load) {
  const library = store(null);
  let loading;
  return (isNeeded = true) => {
    // If the server is gone, the text stays plain.
    if (isNeeded) loading ??= load().then((module) => library.set(module.default), console.warn);
    return library.use();
  };
}
