// The dialogs of a chat: Settings and Export.

import { useAction } from "../shared/actions.js";
import { Button, Dialog, Field, Notice } from "../shared/components.js";
import { saveAs } from "../shared/server.js";
import { html, useState } from "../shared/ui.js";
import { setDefaultSettings } from "./database.js";
import { selfContained } from "./markdown.js";
import { cutOf, fullText, titleOf } from "./thread.js";

const NUMBERS = {
  temperature: { label: "Temperature", min: 0, max: 100, step: "any" },
  top_p: { label: "Top-p", min: 0, max: 1, step: "any" },
  top_k: { label: "Top-k", min: 0 },
  min_p: { label: "Min-p", min: 0, max: 1, step: "any" },
  max_tokens: { label: "Max tokens", min: 1, placeholder: "no limit" },
  seed: { label: "Seed", placeholder: "random" },
};
const EFFORTS = { "": "The model's default", none: "Off", low: "Low", medium: "Medium", high: "High" };

/** Each setting is kept as the text of its field. An empty one means the model's default. */
export function Settings({ settings, onSave, onClose }) {
  const [initial] = useState(settings);
  const save = useAction(({ target }) => {
    const { isDefault, ...chosen } = Object.fromEntries(new FormData(target));
    onSave(chosen);
    try {
      if (isDefault) setDefaultSettings(chosen);
    } catch {
      throw new Error("The settings apply to this chat, but can't be saved for new chats: the browser's storage is full. Delete some old chats.");
    }
    onClose();
  });
  return html`
    <${Dialog} title="This chat's settings" onClose=${onClose}>
      <form id="chat-settings" class="stack" onSubmit=${save.run} onInput=${save.clear}>
        <${Field} label="System message"><textarea name="system" rows="4" defaultValue=${initial.system} autofocus /><//>
        <div class="numbers">
          ${Object.entries(NUMBERS).map(([name, { label, ...limits }]) => html`
            <${Field} label=${label}><input name=${name} type="number" placeholder="default" defaultValue=${initial[name]} ...${limits} /><//>`)}
        </div>
        <${Field} label="Reasoning" hint="For models that think before they answer.">
          <select name="reasoning_effort">
            ${Object.entries(EFFORTS).map(([value, name]) => html`
              <option value=${value} defaultSelected=${value === initial.reasoning_effort}>${name}</option>`)}
          </select>
        <//>
        <${Notice}>${save.error}<//>
        <div class="row">
          <label class="buttons"><input name="isDefault" type="checkbox" />Use for new chats too</label>
          <${Button} type="submit" kind="primary">Save<//>
        </div>
      </form>
    <//>`;
}

const oneLine = (text) => text.replace(/\s+/g, " ");

function asMarkdown(chat, thread) {
  const turns = thread.flatMap((message) => [
    `## ${message.role === "user" ? "You" : (message.model ?? "Assistant")}`,
    ...(message.pictures ?? []).map((url) => `![Picture](${url})`),
    selfContained(message.reasoning?.trim() ?? "").replace(/^(?=[^])/gm, "> "),
    selfContained(fullText(message)),
    cutOf(message) && selfContained(`*[Answer ${cutOf(message)}${message.error ? `: ${oneLine(message.error.message)}` : ""}]*`),
  ]);
  const system = chat.settings.system ? ["## System", selfContained(chat.settings.system)] : [];
  return `${[selfContained(`# ${oneLine(titleOf(chat))}`), ...system, ...turns].filter(Boolean).join("\n\n")}\n`;
}

export function Export({ chat, thread, onClose }) {
  function save(text, type, extension) {
    saveAs(new Blob([text], { type }), `${titleOf(chat).replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim() || "chat"}.${extension}`);
    onClose();
  }
  const asJson = () => JSON.stringify({ version: 2, ...chat, title: titleOf(chat) }, null, 2);
  return html`
    <${Dialog} title="Export this chat" onClose=${onClose}>
      <div class="row">
        <p>The messages as they are shown.</p>
        <${Button} icon="download" autofocus onClick=${() => save(asMarkdown(chat, thread), "text/markdown", "md")}>Markdown<//>
      </div>
      <div class="row">
        <p>Every version, with settings and timings.</p>
        <${Button} icon="download" onClick=${() => save(asJson(), "application/json", "json")}>JSON<//>
      </div>
    <//>`;
}
