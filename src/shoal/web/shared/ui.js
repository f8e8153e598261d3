// Preact, with htm's templates in place of JSX. A string in a template is only ever text or an attribute's value.

import htm from "../vendor/htm.js";
import { h } from "../vendor/preact.js";

export { Fragment, h, render } from "../vendor/preact.js";
export * from "../vendor/preact-hooks.js";

export const html = htm.bind(h);
