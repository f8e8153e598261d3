// The chat view: which chat is open, beside the list of them all.

import { Button, Empty, Notice } from "../shared/components.js";
import { ConnectionError, isOnline } from "../shared/server.js";
import { html, link, useEffect, useLayoutEffect, useRef, useState } from "../shared/ui.js";
import { Composer, hasKeyboard } from "./composer.js";
import { defaultSettings } from "./database.js";
import { Export, Settings } from "./dialogs.js";
import { amend, chats, saveAgain, storageError } from "./history.js";
import { Answer, Question, Versions } from "./message.js";
import { ask, clearFailure, failures, replies } from "./replies.js";
import { Sidebar } from "./sidebar.js";
import { childrenOf, newId, threadThrough, titleOf, withMessage } from "./thread.js";

const PLACE = "shoal.place.1"; // in sessionStorage, so that a reload stays in the same chat and version

/** The models that write text, the loaded ones first. */
function chatModels({ models, catalog }) {
  const loaded = (name) => models.find((model) => model.name === name);
  const names = catalog.filter(({ name, details }) => details.family !== "bert" && !loaded(name)?.embeds).map(({ name }) => name);
  return names.sort((a, b) => !loaded(a) - !loaded(b));
}

export function Chat(props) {
  const all = chats.use();
  return all && html`<${Chats} ...${props} all=${all} />`;
}

function Chats({ state, rest, all }) {
  // {id, shown}, and the `model` and `settings` of a chat that has no message yet, and so isn't stored.
  const [place, setPlace] = useState(() => JSON.parse(sessionStorage.getItem(PLACE)) ?? { id: all[0]?.id ?? newId() });
  const [isListing, setListing] = useState(false); // on a phone, the list takes the conversation's place
  const [root, latestModel] = [useRef(), useRef()];
  const names = chatModels(state);
  const stored = all.find(({ id }) => id === place.id);
  const known = stored ?? { id: place.id, model: place.model, settings: place.settings ?? defaultSettings(), messages: [] };
  const chat = { ...known, model: known.model ?? names[0] };
  latestModel.current = names.includes(chat.model) ? chat.model : undefined;

  const focusSoon = (selector) => requestAnimationFrame(() => root.current.querySelector(selector).focus());
  function list(isShown) {
    setListing(isShown);
    focusSoon(isShown ? "aside button" : ".bar button");
  }
  function open(id, shown) {
    setPlace((now) => (now.id === id && !shown ? now : { id, shown }));
    setListing(false);
  }
  function start({ model = latestModel.current, quietly = false } = {}) {
    setPlace({ id: newId(), model });
    if (quietly) return;
    setListing(false);
    if (hasKeyboard()) focusSoon("#composer textarea");
  }
  useLayoutEffect(() => sessionStorage.setItem(PLACE, JSON.stringify(place)), [place]);
  useLayoutEffect(() => {
    if (!rest) return;
    start({ model: rest });
    location.replace(link("chat"));
  }, [rest]);
  return html`
    <div ref=${root} id="chat" class=${isListing ? "listing" : ""}>
      <${Sidebar} chats=${all} openId=${chat.id} onOpen=${open} onNew=${start} onClose=${() => list(false)} />
      <${Conversation} state=${state} names=${names} chat=${chat} shown=${place.shown} onList=${() => list(true)}
        onShow=${(shown) => setPlace({ id: chat.id, shown })}
        onAmend=${(fields) => (stored ? amend(stored, fields) : setPlace({ ...place, ...fields }))} />
    </div>`;
}

// The open chat: its model, its thread and the composer.

/** `shown` is a message's id, and picks the thread. `names` are the models that can chat. */
function Conversation({ state, names, chat, shown, onShow, onAmend, onList }) {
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

// Keeps the end of a growing thread in sight, unless the reader has left it.

const NEAR_END = 40; // pixels

/** It goes back to the end whenever `turn` changes. */
function Scroller({ turn, children }) {
  const [box, follows, top] = [useRef(), useRef(true), useRef(0)];
  const [isAway, setAway] = useState(false);
  const gap = () => box.current.scrollHeight - box.current.scrollTop - box.current.clientHeight;

  function settle() {
    if (follows.current) box.current.scrollTop = box.current.scrollHeight;
    top.current = box.current.scrollTop;
    setAway(gap() > NEAR_END);
  }
  function follow() {
    follows.current = true;
    settle();
  }
  function scrolled() {
    const moved = box.current.scrollTop - top.current;
    if (moved < 0 && gap() > 1) follows.current = false;
    if (moved > 0 && gap() < NEAR_END) follows.current = true;
    top.current = box.current.scrollTop;
    setAway(!follows.current && gap() > NEAR_END);
  }
  function clicked({ target }) {
    // What the reader unfolds in a finished answer stays where it is.
    if (target.closest("[aria-busy=false] summary")) follows.current = false;
  }
  useLayoutEffect(() => {
    const observer = new ResizeObserver(settle);
    [box.current, box.current.firstChild].forEach((element) => observer.observe(element));
    return () => observer.disconnect();
  }, []);
  useLayoutEffect(follow, [turn]);
  return html`
    <div class="scroller">
      <div ref=${box} id="messages" role="log" aria-label="Messages" tabindex="0" onScroll=${scrolled} onClick=${clicked}>
        <div>${children}</div>
      </div>
      ${isAway && html`<${Button} icon="arrow-down" label="Go to the end" onClick=${() => (follow(), box.current.focus())} />`}
    </div>`;
}
