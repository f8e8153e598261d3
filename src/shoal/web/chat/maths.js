// TeX in Markdown: how marked finds it, and its MathML.

import { html, useLayoutEffect, useRef } from "../shared/ui.js";
import { lazy } from "./lazy.js";

const DISPLAY = String.raw`\$\$((?:(?!\$\$|\n\n)[^])+)\$\$|\\\[((?:(?!\\\]|\n\n)[^])+)\\\]`;
// Pandoc's rule keeps prices as text: no space just inside either dollar, and no digit after the second.
const INLINE = String.raw`\\\((.+?)\\\)|\$(?!\s)((?:\\.|[^\\$\n\x60])+)(?<!\s)\$(?!\w)`;

function extension(level, pattern, opening) {
  return {
    name: "maths",
    level,
    start: (source) => source.match(opening)?.index,
    tokenizer(source) {
      const [raw, dollars, brackets, ...inline] = pattern.exec(source) ?? [];
      return raw && { type: "maths", raw, text: dollars ?? brackets ?? inline.find(Boolean), isDisplay: Boolean(dollars ?? brackets) };
    },
  };
}

export const mathsExtensions = [
  extension("block", new RegExp(`^ {0,3}(?:${DISPLAY}) *(?=\n|$)`), /(?<=\n) {0,3}(\$\$|\\\[) *\n/),
  extension("inline", new RegExp(`^(?:${DISPLAY}|${INLINE})`), /\$|\\[[(]/),
];

const useTemml = lazy(() => {
  document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href: "web/vendor/temml.css" }));
  return import("../vendor/temml.js");
});

/** TeX that Temml can't read is shown as it was written. */
export function Maths({ raw, text, isDisplay }) {
  const [temml, holder] = [useTemml(), useRef()];
  useLayoutEffect(() => {
    holder.current.textContent = raw;
    try {
      temml?.render(text, holder.current, { displayMode: isDisplay, throwOnError: true, maxSize: [20, 200] });
    } catch {
      holder.current.textContent = raw;
    }
    // \label and \ref would make ids and links of the page's own.
    for (const node of holder.current.querySelectorAll("[id], [href]")) ["id", "href"].forEach((name) => node.removeAttribute(name));
  }, [temml, raw]);
  return html`<span ref=${holder} class=${isDisplay ? "maths display" : "maths"} tabindex=${isDisplay ? 0 : undefined} />`;
}
