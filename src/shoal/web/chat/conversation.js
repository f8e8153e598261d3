// The open chat: its model, its thread and the composer.

import { ConnectionError } from "../shared/api.js";
import { Button, Empty, Notice } from "../shared/components.js";
import { link } from "../shared/route.js";
import { isOnline } from "../shared/server.js";
import { html, useEffect, useRef, useState } from "../shared/ui.js";
import { Composer } from "./composer.js";
import { Export } from "./export.js";
import { saveAgain, storageError } from "./history.js";
import { Answer, Question, Versions } from "./message.js";
import { ask, clearFailure, failures, replies } from "./replies.js";
import { Scroller } from "./scroller.js";
import { Settings } from "./settings.js";
import { childrenOf, newId, threadThrough, titleOf, withMessage } from "./thread.js";

/** `shown` is a message's id, and picks the thread. `names` are the models that can chat. */
export function Conversation({ state, names, chat, shown, onShow, onAmend, onList }) {
  const [reply, failure, online] = [replies.use()[chat.id], failures.use()[chat.id], isOnline.use()];
  const [dialog, setDialog] = useState(null);
  const [sent, setSent] = useState(0);
  const section = useRef();
  useEffect(() => {
    if (online && failure instanceof ConnectionError) clearFailure(chat.id);
  }, [online]);

  const messages = reply ? withMessage(chat.messages, reply.answer) : chat.messages;
  const thread = threadThrough(messages, shown);
  const loaded = state.models.find(({ name }) => name === chat.model);
  function answer(question) {
    onShow(ask(chat, question));
    setSent(sent + 1);
  }
  const pose = (draft, parent) => answer({ id: newId(), parent, role: "user", ...draft });
  function amend(fields) {
    clearFailure(chat.id);
    onAmend(fields);
  }
  // Versions of a message share a key, so that the focus stays on the button that steps between them.
  const drawn = thread.map((message, index) => {
    const versions = html`<${Versions} siblings=${childrenOf(messages, message.parent)} message=${message} onShow=${onShow} />`;
    const common = { key: `${chat.id} ${message.parent}`, message, versions, isBusy: Boolean(reply) };
    if (message.role === "user") return html`<${Question} ...${common} onEdit=${(draft) => pose(draft, message.parent)} />`;
    return html`
      <${Answer} ...${common} reply=${reply?.answer === message && reply} isLoading=${!loaded && state.loading.length > 0}
        error=${message === messages.at(-1) && failure?.message} onRegenerate=${() => answer(thread[index - 1])} />`;
  });
  const close = () => setDialog(null);
  return html`
    <section ref=${section} id="conversation" aria-label="Conversation" onKeyDown=${({ key }) => key === "Escape" && !dialog && reply?.stop()}>
      <div class="bar">
        <h1 class="unseen">${thread.length ? titleOf(chat) : "New chat"}</h1>
        <${Button} kind="plain narrow-only" icon="panel-left" label="Chats" onClick=${onList} />
        ${chat.model && html`
          <select aria-label="Model" value=${chat.model} onChange=${({ target }) => amend({ model: target.value })}>
            ${[...new Set([...names, chat.model])].map((name) => html`<option key=${name} value=${name}>${name}</option>`)}
          </select>`}
        <span class="gap" />
        <${Button} kind="plain" icon="download" label="Export" disabled=${!thread.length} onClick=${() => setDialog("export")} />
        <${Button} kind="plain" icon="sliders-horizontal" label="Settings" onClick=${() => setDialog("settings")} />
      </div>
      <${Scroller} turn="${chat.id} ${sent}">
        ${chat.settings.system && html`<p class="system quiet"><strong>System</strong> ${chat.settings.system}</p>`}
        ${thread.length ? drawn : html`<${Welcome} model=${chat.model} />`}
      <//>
      <div class="foot stack tight">
        <${StorageNotice} />
        <${Composer} chat=${chat} readsPictures=${loaded?.accepts_images ?? true} reply=${reply} dropZone=${section}
          onSend=${(draft) => pose(draft, thread.at(-1)?.id ?? null)} />
      </div>
      ${dialog === "settings" && html`<${Settings} settings=${chat.settings} onSave=${(settings) => amend({ settings })} onClose=${close} />`}
      ${dialog === "export" && thread.length > 0 && html`<${Export} chat=${{ ...chat, messages }} thread=${thread} onClose=${close} />`}
    </section>`;
}

const Welcome = ({ model }) => model
  ? html`
    <${Empty} icon="message-square" title="Ask anything">
      <p>Write below, or drop in text files and pictures. Chats are kept in this browser only.</p>
    <//>`
  : html`
    <${Empty} icon="message-square" title="No model to chat with yet">
      <p>Get one, and then ask it anything here.</p>
      <${Button} kind="primary" href=${link("models")}>Choose a model<//>
    <//>`;

function StorageNotice() {
  const error = storageError.use();
  if (!error) return null;
  const [cause, remedy] = error.name === "QuotaExceededError"
    ? ["is full", "Delete some chats to make room"]
    : [`failed (${error.message})`, "Let this site store data"];
  return html`
    <${Notice}>
      <div class="row wrap">
        <p>The browser's storage ${cause}, so new messages last only until this tab closes. ${remedy}, or export what you need.</p>
        <${Button} kind="small" onClick=${saveAgain}>Save again<//>
      </div>
    <//>`;
}
