// A question or an answer, with its buttons.

import { Button, CopyButton, Icon, Notice } from "../shared/components.js";
import { counted, decimal, duration, number, percent } from "../shared/format.js";
import { html, useLayoutEffect, useRef, useState } from "../shared/ui.js";
import { Attachments, submitOnEnter } from "./composer.js";
import { Markdown } from "./markdown.js";
import { isBlank } from "./thread.js";

const ENDINGS = { length: "cut off at the limit", stopped: "stopped", failed: "failed", unfinished: "unfinished" };

export function Question({ message, versions, isBusy, onEdit }) {
  const [draft, setDraft] = useState(null);
  const article = useRef();
  function close() {
    setDraft(null);
    article.current.focus({ preventScroll: true });
  }
  function submit(event) {
    event.preventDefault();
    if (isBusy || isBlank(draft)) return;
    close();
    onEdit(draft);
  }
  const { text, pictures, files } = message;
  return html`
    <article ref=${article} class="message user" aria-label="You" tabindex="-1">
      ${draft ? html`<${Editor} draft=${draft} isBusy=${isBusy} onChange=${setDraft} onSubmit=${submit} onCancel=${close} />` : html`
        <${Attachments} pictures=${pictures} files=${files} />
        ${text.trim() && html`<div class="text" dir="auto">${text}</div>`}
        <div class="actions">
          ${versions}
          <${CopyButton} label="Copy question" text=${text} />
          <${Button} kind="small plain" icon="pencil" label="Edit" onClick=${() => setDraft({ text, pictures, files })} />
        </div>`}
    </article>`;
}

function Editor({ draft, isBusy, onChange, onSubmit, onCancel }) {
  const input = useRef();
  useLayoutEffect(() => input.current.focus(), []);
  function cancelOnEscape(event) {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    onCancel();
  }
  return html`
    <form class="stack tight" onSubmit=${onSubmit} onKeyDown=${cancelOnEscape}>
      <${Attachments} ...${draft} onChange=${(fields) => onChange({ ...draft, ...fields })} />
      <textarea ref=${input} aria-label="Edited question" dir="auto" value=${draft.text} onKeyDown=${submitOnEnter}
        onInput=${({ target }) => onChange({ ...draft, text: target.value })} />
      <div class="buttons">
        <${Button} kind="small" onClick=${onCancel}>Cancel<//>
        <${Button} kind="small primary" type="submit" disabled=${isBusy || isBlank(draft)}>Ask again<//>
      </div>
    </form>`;
}

/** `reply` is set while this tab is streaming the answer. */
export function Answer({ message, versions, reply, isLoading, isBusy, error, onRegenerate }) {
  const { text, reasoning = "", timings } = message;
  const reasoningTitle = timings?.thinking >= 1 ? `Thought for ${duration(timings.thinking)}` : "Reasoning";
  return html`
    <article class="message assistant" aria-label="Answer" aria-busy=${Boolean(reply)}>
      ${reasoning.trim() && html`
        <details class="reasoning">
          <summary><${Icon} name="brain" />${reply && !text ? "Thinking…" : reasoningTitle}<${Icon} name="chevron-down" /></summary>
          <${Markdown} text=${reasoning} />
        </details>`}
      ${text && html`<div class="text" dir="auto"><${Markdown} text=${text} /></div>`}
      ${isBlank(message) && !error && html`<p class="placeholder">${reply ? waitingText(reply.progress, isLoading) : "No answer was received."}</p>`}
      <${Notice}>${error}<//>
      <div class="actions">
        ${versions}
        ${text && html`<${CopyButton} label="Copy answer" text=${text} />`}
        <${Button} kind="small plain" icon="refresh-cw" aria-disabled=${isBusy} onClick=${isBusy ? undefined : onRegenerate}
          ...${isBlank(message) && !reply ? { children: "Try again" } : { label: "Regenerate" }} />
        <span class="note muted">${message.note ?? statistics(message, !reply)}</span>
      </div>
    </article>`;
}

function waitingText(progress, isLoading) {
  if (progress) return `Reading the prompt: ${percent(progress.processed / progress.total)}`;
  return isLoading ? "Loading the model…" : "Waiting for the first token…";
}

function statistics({ model, timings: { speed, tokens, firstToken, cached, prompt } = {}, ending }, hasEnded) {
  return [
    model?.split("/").at(-1),
    speed && `${decimal(speed)} tokens/s`,
    tokens && counted(tokens, "token"),
    firstToken && `first in ${duration(firstToken)}`,
    prompt && `${number(cached)} of ${number(prompt)} prompt tokens cached`,
    hasEnded && ENDINGS[ending],
  ].filter(Boolean).join(" · ");
}

/** Arrows that step through a message's versions, which are its siblings in the tree. */
export function Versions({ siblings, message, onShow }) {
  if (siblings.length < 2) return null;
  const index = siblings.findIndex(({ id }) => id === message.id);
  const step = (icon, label, other) =>
    html`<${Button} kind="small plain" icon=${icon} label=${label} aria-disabled=${!other} onClick=${() => other && onShow(other.id)} />`;
  return html`
    <span class="versions muted">
      ${step("chevron-left", "Previous version", siblings[index - 1])}${index + 1}/${siblings.length}
      ${step("chevron-right", "Next version", siblings[index + 1])}
    </span>`;
}
