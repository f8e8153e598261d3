// Saves a chat as a file.

import { saveAs } from "../shared/api.js";
import { Button, Dialog } from "../shared/components.js";
import { html } from "../shared/ui.js";
import { fullText, titleOf } from "./thread.js";

function asMarkdown(chat, thread) {
  const turns = thread.flatMap((message) => [
    `## ${message.role === "user" ? "You" : (message.model ?? "Assistant")}`,
    ...(message.pictures ?? []).map((url) => `![Picture](${url})`),
    message.reasoning?.trim().replace(/^(?=[^])/gm, "> "),
    fullText(message),
  ]);
  const system = chat.settings.system ? ["## System", chat.settings.system] : [];
  return `${[`# ${titleOf(chat).replace(/\s+/g, " ")}`, ...system, ...turns].filter(Boolean).join("\n\n")}\n`;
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
        <p>The messages as they are shown, to read.</p>
        <${Button} icon="download" autofocus onClick=${() => save(asMarkdown(chat, thread), "text/markdown", "md")}>Markdown<//>
      </div>
      <div class="row">
        <p>Every version, with settings and timings.</p>
        <${Button} icon="download" onClick=${() => save(asJson(), "application/json", "json")}>JSON<//>
      </div>
    <//>`;
}
