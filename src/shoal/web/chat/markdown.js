// Markdown as elements. Marked only splits it into tokens, so HTML in it stays text and no picture is fetched.

import { make } from "./dom.js";
import { lexer } from "./vendor/marked.js";

const WRAPPERS = { paragraph: "p", blockquote: "blockquote", strong: "strong", em: "em", del: "del" };
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', "#39": "'", nbsp: "\u00a0" };

export function markdown(text) {
  try {
    return nodes(lexer(text)).flat(Infinity).map((node) => (typeof node === "string" ? make("p", {}, node) : node));
  } catch {
    return [make("p", {}, text)]; // nested too deeply
  }
}

const nodes = (tokens) => tokens.filter((token) => token.type !== "space").map(node);

function node(token) {
  if (Object.hasOwn(WRAPPERS, token.type)) return make(WRAPPERS[token.type], {}, nodes(token.tokens));
  switch (token.type) {
    case "text":
      return token.tokens ? nodes(token.tokens) : token.text.replace(/&(amp|lt|gt|quot|#39|nbsp);/g, (_, name) => ENTITIES[name]);
    case "escape":
      return token.text;
    case "heading":
      return make(`h${Math.min(token.depth + 2, 6)}`, {}, nodes(token.tokens));
    case "codespan":
      return make("code", {}, token.text);
    case "code":
      return code(token);
    case "br":
    case "hr":
      return make(token.type);
    case "list":
      return make(token.ordered ? "ol" : "ul", { start: token.start || null }, token.items.map((item) => make("li", {}, nodes(item.tokens))));
    case "table":
      return make("table", {}, row("th", token.header), token.rows.map((cells) => row("td", cells)));
    case "link":
    case "image":
      if (!/^(https?|mailto):/i.test(token.href)) return token.raw;
      return make("a", { href: token.href, title: token.href, target: "_blank", rel: "noopener noreferrer" }, token.text ? nodes(token.tokens) : token.href);
    default:
      return token.raw;
  }
}

const row = (tag, cells) => make("tr", {}, cells.map((cell) => make(tag, { style: { textAlign: cell.align } }, nodes(cell.tokens))));

function code({ lang, text }) {
  // Only pages on localhost or HTTPS have a clipboard.
  const copy = navigator.clipboard && make("button.small", { type: "button", onclick: () => navigator.clipboard.writeText(text) }, "Copy");
  return make("div.code", {}, make("div.row.quiet", {}, make("span", {}, lang), copy), make("pre", { tabindex: 0 }, make("code", {}, text)));
}
