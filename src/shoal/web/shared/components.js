// The components that the views share. style.css styles them.

import icons from "../vendor/lucide.js";
import { h, html, useId, useLayoutEffect, useRef, useState } from "./ui.js";

export const Icon = ({ name }) =>
  html`<svg class="icon" viewBox="0 0 24 24" aria-hidden="true">${icons[name].map(([tag, attributes]) => h(tag, attributes))}</svg>`;

/** `kind` is any of primary, plain, danger and small. A button with only an icon needs a `label`. With `href` it is a link. */
export function Button({ icon, label, kind = "", children, ...rest }) {
  const tag = rest.href ? "a" : "button";
  return html`
    <${tag} type=${rest.href ? undefined : "button"} class="button ${kind} ${children ? "" : "square"}"
      aria-label=${label} title=${children ? undefined : label} ...${rest}>
      ${icon && html`<${Icon} name=${icon} />`}${children}
    <//>`;
}

/** `tone` is good, warning, bad, accent, or none. */
export const Badge = ({ tone = "", children }) => html`<span class="badge ${tone}">${children}</span>`;

/** An inline message. It draws nothing if it has no children. */
export const Notice = ({ tone = "bad", children }) =>
  children ? html`
    <div class="notice ${tone}" role=${tone === "bad" ? "alert" : "status"}>
      <${Icon} name=${tone === "accent" ? "info" : "circle-exclamation-point"} /><div>${children}</div>
    </div>` : null;

export const Empty = ({ icon, title, children }) =>
  html`<div class="empty"><${Icon} name=${icon} /><h2>${title}</h2>${children}</div>`;

export const Progress = ({ label, done, total }) => html`<progress aria-label=${label} value=${done} max=${total || 1} />`;

export const Field = ({ label, hint, children }) =>
  html`<label class="field"><span>${label}</span>${children}${hint && html`<small>${hint}</small>`}</label>`;

/** A view that scrolls, with a title and any `actions` beside it. */
export const Page = ({ title, actions, children }) => html`
  <div class="page" tabindex="0" role="region" aria-label=${title}>
    <div class="stack">
      <div class="row wrap"><h1>${title}</h1>${actions}</div>
      ${children}
    </div>
  </div>`;

/** `rows` are lists of cells. The columns whose indices are in `numeric` are aligned to the right. */
export function Table({ label, columns, rows, numeric = [] }) {
  const align = (index) => (numeric.includes(index) ? "numeric" : undefined);
  return html`
    <div class="table" tabindex="0" role="group" aria-label=${label}>
      <table>
        <thead><tr>${columns.map((column, index) => html`<th scope="col" class=${align(index)}>${column}</th>`)}</tr></thead>
        <tbody>${rows.map((cells) => html`<tr>${cells.map((cell, index) => html`<td class=${align(index)}>${cell}</td>`)}</tr>`)}</tbody>
      </table>
    </div>`;
}

/** A modal dialog that is open for as long as it is mounted. Without `onClose`, it can't be dismissed. */
export function Dialog({ title, onClose, children }) {
  const [dialog, id] = [useRef(), useId()];
  useLayoutEffect(() => {
    const [element, opener] = [dialog.current, document.activeElement];
    element.showModal();
    element.querySelector("[autofocus]")?.focus();
    // After Escape the browser restores the focus itself and reports the closing later, when the user may have moved on.
    return () => queueMicrotask(() => document.activeElement === document.body && opener.focus());
  }, []);
  return html`
    <dialog ref=${dialog} aria-labelledby=${id} onClose=${({ target }) => (onClose ? onClose() : target.showModal())}>
      <div class="stack">
        <div class="row"><h2 id=${id}>${title}</h2>${onClose && html`<${Button} icon="x" label="Close" kind="plain" onClick=${onClose} />`}</div>
        ${children}
      </div>
    </dialog>`;
}

const COPIED_MS = 1500; // how long the button says "Copied"

async function copyToClipboard(text) {
  if (isSecureContext) return navigator.clipboard.writeText(text);
  // A page that came from another machine over plain HTTP has no `navigator.clipboard`.
  document.addEventListener("copy", (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  }, { once: true });
  document.execCommand("copy");
}

export function CopyButton({ label, text }) {
  const [isCopied, setCopied] = useState(false);
  async function click() {
    await copyToClipboard(text);
    setCopied(true);
    setTimeout(() => setCopied(false), COPIED_MS);
  }
  return html`<${Button} kind="small plain" icon=${isCopied ? "check" : "copy"} label=${isCopied ? "Copied" : label} onClick=${click} />`;
}
