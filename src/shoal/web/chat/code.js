// A highlighted block of code.

import { html } from "../shared/ui.js";
import { CopyButton } from "./copy.js";
import { lazy } from "./lazy.js";

const useHighlighter = lazy(() => import("../vendor/highlight.js"));

export function Code({ language, text }) {
  const highlighter = useHighlighter(Boolean(language));
  // highlight.js escapes the text, and adds only its own spans.
  const __html = highlighter?.getLanguage(language) && highlighter.highlight(text, { language }).value;
  return html`
    <div class="code">
      <div class="row quiet"><span>${language}</span><${CopyButton} label="Copy code" text=${text} /></div>
      <pre tabindex="0">${__html ? html`<code key="marked" dangerouslySetInnerHTML=${{ __html }} />` : html`<code>${text}</code>`}</pre>
    </div>`;
}
