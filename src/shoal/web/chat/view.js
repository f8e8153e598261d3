// The chat view: the list of chats, and the conversation of the open one.

import { Button, Empty, Notice } from "../shared/components.js";
import { ConnectionError, isOnline } from "../shared/server.js";
import { html, link, useEffect, useLayoutEffect, useRef, useState } from "../shared/ui.js";
import { Composer, hasKeyboard } from "./composer.js";
import { defaultSettings } from "./database.js";
import { Export, Settings } from "./dialogs.js";
import { chats, savePending, setChatFields, storageError } from "./history.js";
import { Answer, Question, Versions } from "./message.js";
import { ask, clearFailure, failures, replies } from "./replies.js";
import { Sidebar } from "./sidebar.js";
import { childrenOf, newId, threadThrough, titleOf, withMessage } from "./thread.js";

const SELECTION_KEY = "shoal.place.1"; // in sessionStorage, so that a reload returns to the same chat and thread

/** The names of the models that generate text, the loaded ones first. */
function chatModels({ models, catalog }) {
  const loaded = (name) => models.find((model) => model.name === name);
  const modelNames = catalog.filter(({ name, details }) => details.family !== "bert" && !loaded(name)?.embeds).map(({ name }) => name);
  return modelNames.sort((a, b) => !loaded(a) - !loaded(b));
}

export function Chat(props) {
  const all = chats.use();
  return all && html`<${Chats} ...${props} all=${all} />`;
}

function Chats({ state, param, all }) {
  // `id` is the open chat's, and `shown` is the id of a message in the thread to show. A chat with no message isn't saved yet,
  // so its `model` and `settings` are here too.
  const [selection, setSelection] = useState(() => JSON.parse(sessionStorage.getItem(SELECTION_KEY)) ?? { id: all[0]?.id ?? newId() });
  const [isListShown, setListShown] = useState(false); // a phone shows either the list or the conversation
  const [root, latestModel] = [useRef(), useRef()];
  const modelNames = chatModels(state);
  const saved = all.find(({ id }) => id === selection.id);
  const base = saved ?? { id: selection.id, model: selection.model, settings: selection.settings ?? defaultSettings(), messages: [] };
  const chat = { ...base, model: base.model ?? modelNames[0] };
  latestModel.current = modelNames.includes(chat.model) ? chat.model : undefined;

  const focusSoon = (selector) => requestAnimationFrame(() => root.current.querySelector(selector).focus());
  function showList(isShown) {
    setListShown(isShown);
    focusSoon(isShown ? "aside button" : ".bar button");
  }
  function openChat(id, shown) {
    setSelection((previous) => (previous.id === id && !shown ? previous : { id, shown }));
    setListShown(false);
  }
  function newChat({ model = latestModel.current, keepFocus = false } = {}) {
    setSelection({ id: newId(), model });
    if (keepFocus) return;
    setListShown(false);
    if (hasKeyboard()) focusSoon("#composer textarea");
  }
  useLayoutEffect(() => sessionStorage.setItem(SELECTION_KEY, JSON.stringify(selection)), [selection]);
  useLayoutEffect(() => {
    if (!param) return;
    newChat({ model: param });
    location.replace(link("chat"));
  }, [param]);
  return html`
    <div ref=${root} id="chat" class=${isListShown ? "list-shown" : ""}>
      <${Sidebar} chats=${all} openId=${chat.id} onOpen=${openChat} onNew=${newChat} onClose=${() => showList(false)} />
      <${Conversation} state=${state} modelNames=${modelNames} chat=${chat} shown=${selection.shown} onShowList=${() => showList(true)}
        onShow=${(shown) => setSelection({ id: chat.id, shown })}
        onChangeFields=${(fields) => (saved ? setChatFields(saved, fields) : setSelection({ ...selection, ...fields }))} />
    </div>`;
}

/** The open chat's model, thread and composer. It shows the newest thread that includes the message with the id `shown`. */
function Conversation({ state, modelNames, chat, shown, onShow, onChangeFields, onShowList }) {
  const [reply, failure, online] = [replies.use()[chat.id], failures.use()[chat.id], isOnline.use()];
  const [dialog, setDialog] = useState(null);
  const [sentCount, setSentCount] = useState(0);
  const section = useRef();
  useEffect(() => {
    if (online && failure instanceof ConnectionError) clearFailure(chat.id);
  }, [online]);

  const messages = reply ? withMessage(chat.messages, reply.answer) : chat.messages;
  const thread = threadThrough(messages, shown);
  const loaded = state.models.find(({ name }) => name === chat.model);
  function requestAnswer(question) {
    onShow(ask(chat, question));
    setSentCount(sentCount + 1);
  }
  const sendDraft = (draft, parent) => requestAnswer({ id: newId(), parent, role: "user", ...draft });
  function changeFields(fields) {
    clearFailure(chat.id);
    onChangeFields(fields);
  }
  // Versions of a message share a key, so that the focus stays on the button that steps between them.
  const elements = thread.map((message, index) => {
    const versions = html`<${Versions} siblings=${childrenOf(messages, message.parent)} message=${message} onShow=${onShow} />`;
    const common = { key: `${chat.id} ${message.parent}`, message, versions, isBusy: Boolean(reply) };
    if (message.role === "user") return html`<${Question} ...${common} onEdit=${(draft) => sendDraft(draft, message.parent)} />`;
    return html`
      <${Answer} ...${common} reply=${reply?.answer === message && reply} isLoading=${!loaded && state.loading.length > 0}
        error=${message === messages.at(-1) && failure?.message} onRegenerate=${() => requestAnswer(thread[index - 1])} />`;
  });
  const close = () => setDialog(null);
  return html`
    <section ref=${section} id="conversation" aria-label="Conversation" onKeyDown=${({ key }) => key === "Escape" && !dialog && reply?.stop()}>
      <div class="bar">
        <h1 class="visually-hidden">${thread.length ? titleOf(chat) : "New chat"}</h1>
        <${Button} kind="plain narrow-only" icon="panel-left" label="Chats" onClick=${onShowList} />
        ${chat.model && html`
          <select aria-label="Model" value=${chat.model} onChange=${({ target }) => changeFields({ model: target.value })}>
            ${[...new Set([...modelNames, chat.model])].map((name) => html`<option key=${name} value=${name}>${name}</option>`)}
          </select>`}
        <span class="gap" />
        <${Button} kind="plain" icon="download" label="Export" disabled=${!thread.length} onClick=${() => setDialog("export")} />
        <${Button} kind="plain" icon="sliders-horizontal" label="Settings" onClick=${() => setDialog("settings")} />
      </div>
      <${Scroller} resetKey="${chat.id} ${sentCount}">
        ${chat.settings.system && html`<p class="system muted"><strong>System</strong> ${chat.settings.system}</p>`}
        ${thread.length ? elements : html`<${Welcome} model=${chat.model} />`}
      <//>
      <div class="footer stack tight">
        <${StorageNotice} />
        <${Composer} chat=${chat} readsPictures=${loaded?.accepts_images ?? true} reply=${reply} dropZone=${section}
          onSend=${(draft) => sendDraft(draft, thread.at(-1)?.id ?? null)} />
      </div>
      ${dialog === "settings" && html`<${Settings} settings=${chat.settings} onSave=${(settings) => changeFields({ settings })} onClose=${close} />`}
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
        <${Button} kind="small" onClick=${savePending}>Save again<//>
      </div>
    <//>`;
}

const NEAR_END = 40; // pixels

/** Keeps the end of a growing thread in view until the user scrolls up. A new `resetKey` scrolls to the end again. */
function Scroller({ resetKey, children }) {
  const [box, isFollowing, lastTop] = [useRef(), useRef(true), useRef(0)];
  const [isAway, setAway] = useState(false);
  const distanceToEnd = () => box.current.scrollHeight - box.current.scrollTop - box.current.clientHeight;

  function keepAtEnd() {
    if (isFollowing.current) box.current.scrollTop = box.current.scrollHeight;
    lastTop.current = box.current.scrollTop;
    setAway(distanceToEnd() > NEAR_END);
  }
  function follow() {
    isFollowing.current = true;
    keepAtEnd();
  }
  function scrolled() {
    const moved = box.current.scrollTop - lastTop.current;
    if (moved < 0 && distanceToEnd() > 1) isFollowing.current = false;
    if (moved > 0 && distanceToEnd() < NEAR_END) isFollowing.current = true;
    lastTop.current = box.current.scrollTop;
    setAway(!isFollowing.current && distanceToEnd() > NEAR_END);
  }
  function clicked({ target }) {
    // Unfolding the reasoning of a finished answer must not scroll it away.
    if (target.closest("[aria-busy=false] summary")) isFollowing.current = false;
  }
  useLayoutEffect(() => {
    const observer = new ResizeObserver(keepAtEnd);
    [box.current, box.current.firstChild].forEach((element) => observer.observe(element));
    return () => observer.disconnect();
  }, []);
  useLayoutEffect(follow, [resetKey]);
  return html`
    <div class="scroller">
      <div ref=${box} id="messages" role="log" aria-label="Messages" tabindex="0" onScroll=${scrolled} onClick=${clicked}>
        <div>${children}</div>
      </div>
      ${isAway && html`<${Button} icon="arrow-down" label="Go to the end" onClick=${() => (follow(), box.current.focus())} />`}
    </div>`;
}
