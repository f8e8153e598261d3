// Draws Markdown, with TeX maths and highlighted code. Marked is used only as a tokenizer, so HTML in the source stays text
// and no picture is fetched.

import { CopyButton } from "../shared/components.js";
import { h, html, store, useLayoutEffect, useMemo, useRef } from "../shared/ui.js";
import { Marked } from "../vendor/marked.js";

/** Makes a hook that imports a module when it is first needed. The hook returns the default export, or null until it loads. */
function lazy(load) {
  const library = store(null);
  let loading;
  return (isNeeded = true) => {
    // If the import fails, the code or maths stays plain text.
    if (isNeeded) loading ??= load().then((module) => library.set(module.default), console.warn);
    return library.use();
  };
}

const DISPLAY_MATHS = String.raw`\$\$((?:(?!\$\$|\n\n)[^])+)\$\$|\\\[((?:(?!\\\]|\n\n)[^])+)\\\]`;
// Pandoc's rule keeps prices as text: no space just inside either dollar, and no digit after the second.
const INLINE_MATHS = String.raw`\\\((.+?)\\\)|\$(?!\s)((?:\\.|[^\\$\n\x60])+)(?<!\s)\$(?!\w)`;

/** A Marked extension that makes a "maths" token of each match of `pattern`. `opening` finds where one may start. */
function mathsExtension(level, pattern, opening) {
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

const mathsExtensions = [
  mathsExtension("block", new RegExp(`^ {0,3}(?:${DISPLAY_MATHS}) *(?=\n|$)`), /(?<=\n) {0,3}(\$\$|\\\[) *\n/),
  mathsExtension("inline", new RegExp(`^(?:${DISPLAY_MATHS}|${INLINE_MATHS})`), /\$|\\[[(]/),
];

const useTemml = lazy(() => {
  document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href: "web/vendor/temml.css" }));
  return import("../vendor/temml.js");
});

/** Draws TeX as MathML. TeX that Temml can't parse is shown as it was written. */
function Maths({ raw, text, isDisplay }) {
  const [temml, holder] = [useTemml(), useRef()];
  useLayoutEffect(() => {
    holder.current.textContent = raw;
    try {
      temml?.render(text, holder.current, { displayMode: isDisplay, throwOnError: true, maxSize: [20, 200] });
    } catch {
      holder.current.textContent = raw;
    }
    // \label and \ref make ids and links, which could clash with the page's own.
    for (const node of holder.current.querySelectorAll("[id], [href]")) ["id", "href"].forEach((name) => node.removeAttribute(name));
  }, [temml, raw]);
  return html`<span ref=${holder} class=${isDisplay ? "maths display" : "maths"} tabindex=${isDisplay ? 0 : undefined} />`;
}

const useHighlighter = lazy(() => import("../vendor/highlight.js"));

function Code({ language, text }) {
  const highlighter = useHighlighter(Boolean(language));
  // highlight.js escapes the text, and adds only its own spans.
  const __html = highlighter?.getLanguage(language) && highlighter.highlight(text, { language }).value;
  return html`
    <div class="code">
      <div class="row muted"><span>${language}</span><${CopyButton} label="Copy code" text=${text} /></div>
      <pre tabindex="0">${__html ? html`<code key="marked" dangerouslySetInnerHTML=${{ __html }} />` : html`<code>${text}</code>`}</pre>
    </div>`;
}

const WRAPPERS = { paragraph: "p", blockquote: "blockquote", strong: "strong", em: "em", del: "del" };
const MAX_DEPTH = 40;

// Marks that Markdown would take away from ranges and sums, such as 5~10 and 2*3. To Marked, false means its own rule, and
// undefined means that there is no such token here.
const isInFormula = (source, before) => /[\da-z)]/i.test(before) && /^[*~]+[\da-z(]/i.test(source);
const tokenizer = {
  del: (source, _, before = "") => (source.startsWith("~~") && !isInFormula(source, before) ? false : undefined),
  emStrong: (source, _, before = "") => (isInFormula(source, before) ? undefined : false),
};

const marked = new Marked({ breaks: true, extensions: mathsExtensions, tokenizer });

const withoutHtml = new Marked({ extensions: mathsExtensions, tokenizer: { html() {}, tag() {} } });
const escapeTags = (text) => text.replace(/\\.|<(?=[a-z/!?])/gi, (match) => (match === "<" ? "\\<" : match));

/** `text` as a part of a larger Markdown file. Its HTML stays text, as on this page, and a code block that it leaves open is closed. */
export function selfContained(text) {
  const tokens = blocks(`${text}\n\n# next`, withoutHtml);
  const fence = tokens.at(-1).type === "code" && tokens.at(-1).raw.match(/`{3,}|~{3,}/)[0];
  let [done, rest] = ["", text];
  withoutHtml.walkTokens(tokens, ({ type, raw }) => {
    // Line by line, since a nested token's source lacks the marks and the indentation of its quote or list.
    for (const line of ["code", "codespan", "maths"].includes(type) ? raw.split("\n").map((each) => each.trim()) : []) {
      const start = rest.indexOf(line);
      if (start >= 0) [done, rest] = [done + escapeTags(rest.slice(0, start)) + line, rest.slice(start + line.length)];
    }
  });
  const escaped = done + escapeTags(rest);
  return fence ? `${escaped.replace(/\n$/, "")}\n${fence}` : escaped;
}

export function Markdown({ text }) {
  return useMemo(() => html`<div class="markdown">${blocks(text).map((token) => html`<${Block} token=${token} />`)}</div>`, [text]);
}

function blocks(text, parser = marked) {
  try {
    return parser.lexer(text);
  } catch {
    return [{ type: "html", block: true, raw: text }]; // the lexer overflowed the stack on deeply nested input
  }
}

/** A block is drawn again only when its source changes, or when a later line defines a reference link that it uses. */
const Block = ({ token }) => useMemo(() => drawToken(token, 0), [token.raw, token.raw.includes("]") && JSON.stringify(token)]);

const decodeEntities = (text) =>
  text.replace(/&#?\w+;/g, (entity) => new DOMParser().parseFromString(`<body>${entity}`, "text/html").body.textContent);

function drawToken(token, depth) {
  const inner = ({ tokens }) => tokens.map((each) => drawToken(each, depth + 1));
  if (depth > MAX_DEPTH) return token.raw;
  if (Object.hasOwn(WRAPPERS, token.type)) return h(WRAPPERS[token.type], null, inner(token));
  switch (token.type) {
    case "space":
    case "def":
      return null;
    case "text":
      return token.tokens ? inner(token) : decodeEntities(token.text);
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
