// Markdown as elements. Marked only splits it into tokens, so HTML in it stays text and no picture is fetched.

import { h, html, useMemo } from "../shared/ui.js";
import { Marked } from "../vendor/marked.js";
import { Code } from "./code.js";
import { Maths, mathsExtensions } from "./maths.js";

const WRAPPERS = { paragraph: "p", blockquote: "blockquote", strong: "strong", em: "em", del: "del" };
const MAX_DEPTH = 40;

const marked = new Marked({ breaks: true, extensions: mathsExtensions });

export function Markdown({ text }) {
  return useMemo(() => html`<div class="markdown">${blocks(text).map((token) => html`<${Block} token=${token} />`)}</div>`, [text]);
}

function blocks(text) {
  try {
    return marked.lexer(text);
  } catch {
    return [{ type: "html", block: true, raw: text }]; // nested too deeply
  }
}

/** As an answer grows, only its last block is drawn again, and any whose link is defined further on. */
const Block = ({ token }) => useMemo(() => node(token, 0), [token.raw, token.raw.includes("]") && JSON.stringify(token)]);

const decoded = (text) =>
  text.replace(/&#?\w+;/g, (entity) => new DOMParser().parseFromString(`<body>${entity}`, "text/html").body.textContent);

function node(token, depth) {
  const inner = ({ tokens }) => tokens.map((each) => node(each, depth + 1));
  if (depth > MAX_DEPTH) return token.raw;
  if (Object.hasOwn(WRAPPERS, token.type)) return h(WRAPPERS[token.type], null, inner(token));
  switch (token.type) {
    case "space":
    case "def":
      return null;
    case "text":
      return token.tokens ? inner(token) : decoded(token.text);
    case "escape":
      return token.text;
    case "heading":
      return h(`h${Math.min(token.depth + 2, 6)}`, null, inner(token));
    case "codespan":
      return html`<code>${token.text}</code>`;
    case "code":
      return html`<${Code} language=${token.lang?.split(/\s/)[0]} text=${token.text} />`;
    case "maths":
      return html`<${Maths} ...${token} />`;
    case "br":
    case "hr":
      return h(token.type);
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "list":
      return h(token.ordered ? "ol" : "ul", token.ordered ? { start: token.start } : null, token.items.map((item) => h("li", null, inner(item))));
    case "table": {
      const row = (tag, cells) => h("tr", null, cells.map((cell) => h(tag, { style: { textAlign: cell.align } }, inner(cell))));
      return html`
        <div class="table" tabindex="0">
          <table><thead>${row("th", token.header)}</thead><tbody>${token.rows.map((cells) => row("td", cells))}</tbody></table>
        </div>`;
    }
    case "link":
    case "image":
      if (!/^(https?|mailto):/i.test(token.href)) return token.raw;
      return html`<a href=${token.href} title=${token.href} target="_blank" rel="noopener noreferrer">${token.text ? inner(token) : token.href}</a>`;
    default:
      return token.block ? html`<p class="verbatim">${token.raw.trimEnd()}</p>` : token.raw;
  }
}
