// A question or an answer, with its buttons.

import { Button, CopyButton, Icon, Notice } from "../shared/components.js";
import { counted, decimal, duration, number, percent } from "../shared/format.js";
import { html, useLayoutEffect, useRef } from "../shared/ui.js";
import { Attachments, submitOnEnter } from "./composer.js";
import { Markdown } from "./markdown.js";
import { cutOf, isBlank, wasRefused } from "./thread.js";

/** `draft` is set while the question is being edited. `setDraft(undefined)` ends that. */
export function Question({ message, versions, draft, setDraft, isBusy, onEdit }) {
  const [article, opensEditor] = [useRef(), useRef(false)];
  useLayoutEffect(() => {
    if (opensEditor.current) article.current.querySelector("textarea").focus();
    opensEditor.current = false;
  });
  function close() {
    setDraft(undefined);
    article.current.focus({ preventScroll: true });
  }
  function submit(event) {
    event.preventDefault();
    if (isBusy || isBlank(draft)) return;
    close();
    onEdit(draft);
  }
  const { text, pictures, files } = message;
  function edit() {
    opensEditor.current = true;
    setDraft({ text, pictures, files });
  }
  return html`
    <article ref=${article} data-id=${message.id} class="message user" aria-label="You" tabindex="-1">
      ${draft ? html`<${Editor} draft=${draft} isBusy=${isBusy} onChange=${setDraft} onSubmit=${submit} onCancel=${close} />` : html`
        <${Attachments} pictures=${pictures} files=${files} />
        ${text.trim() && html`<div class="text" dir="auto">${text}</div>`}
        <div class="actions">
          ${versions}
          <${CopyButton} label="Copy question" text=${text} />
          <${Button} kind="small plain" icon="pencil" label="Edit" onClick=${edit} />
        </div>`}
    </article>`;
}

function Editor({ draft, isBusy, onChange, onSubmit, onCancel }) {
  function cancelOnEscape(event) {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    onCancel();
  }
  return html`
    <form class="stack tight" onSubmit=${onSubmit} onKeyDown=${cancelOnEscape}>
      <${Attachments} ...${draft} onChange=${(fields) => onChange({ ...draft, ...fields })} />
      <textarea aria-label="Edited question" dir="auto" value=${draft.text} onKeyDown=${submitOnEnter}
        onInput=${({ target }) => onChange({ ...draft, text: target.value })} />
      <div class="buttons">
        <${Button} kind="small" onClick=${onCancel}>Cancel<//>
        <${Button} kind="small primary" type="submit" disabled=${isBusy || isBlank(draft)}>Ask again<//>
      </div>
    </form>`;
}

/** `reply` is set while this tab is streaming the answer. `onRegenerate` takes the options of `ask`. */
export function Answer({ message, versions, reply, model, state, isBusy, onRegenerate }) {
  const { text, reasoning = "", timings, error } = message;
  const isModelMissing = error?.type === "not_found_error" && message.model === model && !state.catalog.some(({ name }) => name === model);
  const reasoningTitle = timings?.thinking >= 1 ? `Thought for ${duration(timings.thinking)}` : "Reasoning";
  return html`
    <article data-id=${message.id} class="message assistant" aria-label="Answer" aria-busy=${Boolean(reply)}>
      ${reasoning.trim() && html`
        <details class="reasoning">
          <summary><${Icon} name="brain" />${reply && !text ? "Thinking…" : reasoningTitle}<${Icon} name="chevron-down" /></summary>
          <${Markdown} text=${reasoning} />
        </details>`}
      ${text && html`<div class="text" dir="auto"><${Markdown} text=${text} /></div>`}
      ${isBlank(message) && !error && html`<p class="placeholder">${reply ? waitingText(reply.progress, model, state) : "No answer was received."}</p>`}
      ${error && html`
        <${Notice}>
          <div class="stack tight">
            <p>${error.message}</p>
            ${wasRefused(message) && html`<p>Later questions are sent without this one.</p>`}
            ${isModelMissing && state.allows_downloads && !isBusy && html`
              <div><${Button} kind="small" icon="download" onClick=${() => onRegenerate({ mayDownload: true })}>Download it and ask again<//></div>`}
          </div>
        <//>`}
      <div class="actions">
        ${versions}
        ${text && html`<${CopyButton} label="Copy answer" text=${text} />`}
        <${Button} key="regenerate" kind="small plain" icon="refresh-cw" aria-disabled=${isBusy} onClick=${() => isBusy || onRegenerate()}
          ...${isBlank(message) && !reply ? { children: "Try again" } : { label: "Regenerate" }} />
        <span class="note muted">${message.note ?? statistics(message, !reply)}</span>
      </div>
    </article>`;
}

function waitingText(progress, model, { downloads, loading, models }) {
  if (progress) return `Reading the prompt: ${percent(progress.processed / progress.total)}`;
  const download = downloads.find(({ name, phase }) => name === model && phase === "downloading");
  if (download) return `Downloading the model: ${percent(download.done / (download.total || 1))}`;
  return loading.length && !models.some(({ name }) => name === model) ? "Loading the model…" : "Waiting for the first token…";
}

function statistics(message, hasEnded) {
  const { model, timings: { speed, tokens, firstToken, cached, prompt } = {} } = message;
  return [
    model?.split("/").at(-1),
    speed && `${decimal(speed)} tokens/s`,
    tokens && counted(tokens, "token"),
    firstToken && `first in ${duration(firstToken)}`,
    prompt && `${number(cached)} of ${number(prompt)} prompt tokens cached`,
    hasEnded && cutOf(message),
  ].filter(Boolean).join(" · ");
}

/** Arrows that step through a message's versions, which are its siblings in the tree. */
export function Versions({ siblings, message, onShow }) {
  if (siblings.length < 2) return null;
  const index = siblings.findIndex(({ id }) => id === message.id);
  const step = (icon, label, other) =>
    html`<${Button} kind="small plain" icon=${icon} label=${label} aria-disabled=${!other} data-repeats onClick=${() => other && onShow(other.id)} />`;
  return html`
    <span class="versions muted">
      ${step("chevron-left", "Previous version", siblings[index - 1])}${index + 1}/${siblings.length}
      ${step("chevron-right", "Next version", siblings[index + 1])}
    </span>`;
}
