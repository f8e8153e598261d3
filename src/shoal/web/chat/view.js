// The chat view: the list of chats, and the conversation of the open one.

import { Button, Empty, Notice } from "../shared/components.js";
import { html, link, useEffect, useLayoutEffect, useRef, useState } from "../shared/ui.js";
import { Composer, hasKeyboard } from "./composer.js";
import { defaultSettings } from "./database.js";
import { Export, Settings } from "./dialogs.js";
import { chats, findChat, savePending, setChatFields, storageError } from "./history.js";
import { Answer, Question, Versions } from "./message.js";
import { ask, replies } from "./replies.js";
import { rangesIn } from "./search.js";
import { Sidebar } from "./sidebar.js";
import { changePlace, draftError, openChat, placeOf, saveTab, tab } from "./tab.js";
import { childrenOf, isBlank, newId, threadAlong, titleOf, withMessage } from "./thread.js";

/** The names of the models that generate text, the loaded ones first. */
function chatModels({ models, catalog }) {
  const loaded = (name) => models.find((model) => model.name === name);
  const modelNames = catalog.filter(({ name, details }) => details.family !== "bert" && !loaded(name)?.embeds).map(({ name }) => name);
  return modelNames.sort((a, b) => !loaded(a) - !loaded(b));
}

export function Chat(props) {
  const [all, own] = [chats.use(), tab.use()];
  useLayoutEffect(() => {
    if (all && own && !own.openId) openChat(all[0]?.id ?? newId());
  });
  return all && own?.openId && html`<${Chats} ...${props} all=${all} openId=${own.openId} />`;
}

/** The id of a chat that has a draft or settings in this tab, but isn't stored, so that the list doesn't have it. */
const unsentChatId = () =>
  Object.entries(tab.get().places).find(([id, { draft, settings, branch }]) => !findChat(id) && (!isBlank(draft) || (settings && !branch.length)))?.[0];

function Chats({ state, isActive, param, all, openId }) {
  const [isListShown, setListShown] = useState(false); // a phone shows either the list or the conversation
  const [match, setMatch] = useState(); // of the search that opened the chat
  const [root, latestModel, wasDrawn] = [useRef(), useRef(), useRef(false)];
  const [modelNames, place] = [chatModels(state), placeOf(openId)];
  const saved = all.find(({ id }) => id === openId);
  const base = saved ?? { id: openId, model: place.model, settings: place.settings ?? defaultSettings(), messages: [] };
  const chat = { ...base, model: base.model ?? modelNames[0] };
  latestModel.current = modelNames.includes(chat.model) ? chat.model : undefined;

  const focus = (selector) => root.current.querySelector(selector).focus();
  const focusMessageBox = () => hasKeyboard() && focus("#composer textarea");
  useFocusFallback(root, focusMessageBox);
  function showList(isShown) {
    setListShown(isShown);
    requestAnimationFrame(() => focus(isShown ? "aside button" : ".bar button"));
  }
  function open(id, found, keepFocus = false) {
    if (found && !placeOf(id).branch.includes(found.id)) changePlace(id, () => ({ branch: [found.id] }));
    openChat(id);
    setMatch(found && { ...found }); // a new object, so that a second click scrolls to it again
    if (keepFocus) return;
    setListShown(false);
    focusMessageBox();
  }
  function newChat({ model, keepFocus } = {}) {
    const id = unsentChatId() ?? newId();
    changePlace(id, (unsent) => ({ model: model ?? unsent.model ?? latestModel.current }));
    open(id, undefined, keepFocus);
  }
  useLayoutEffect(() => {
    // The header works before the chats have loaded, so the user may already have gone to one of its other controls.
    const isElsewhere = !wasDrawn.current && document.activeElement.matches("#app > header :not([aria-current])");
    wasDrawn.current = true;
    if (isActive && !isElsewhere) focusMessageBox();
  }, [isActive]);
  useLayoutEffect(() => {
    if (!param) return;
    newChat({ model: param });
    location.replace(link("chat"));
  }, [param]);
  return html`
    <div ref=${root} id="chat" class=${isListShown ? "list-shown" : ""}>
      <${Sidebar} chats=${all} openId=${chat.id} onOpen=${open} onNew=${newChat} onClose=${() => showList(false)} />
      <${Conversation} state=${state} isActive=${isActive} modelNames=${modelNames} chat=${chat} place=${place} match=${match}
        onShowList=${() => showList(true)} onAsk=${() => setMatch(undefined)}
        onChangeFields=${(fields) => (saved ? setChatFields(saved, fields) : changePlace(chat.id, () => fields))} />
    </div>`;
}

/** Calls `fallback` when a redraw inside `root` removes or hides the element that has the focus. */
function useFocusFallback(root, fallback) {
  useLayoutEffect(() => {
    let focused;
    root.current.addEventListener("focusin", ({ target }) => (focused = target));
    function check() {
      // An element that was hidden keeps the focus for a moment.
      if (focused?.checkVisibility() === false && [document.body, focused].includes(document.activeElement)) fallback();
    }
    const observer = new MutationObserver(() => requestAnimationFrame(check)); // by then a dialog has given its focus back
    observer.observe(root.current, { childList: true, subtree: true, attributeFilter: ["class"] });
    return () => observer.disconnect();
  }, []);
}

/** Keeps the tab on the thread that it shows, whatever other tabs add. An edit whose question is deleted joins the draft. */
function useOwnPlace(chat, place, thread) {
  const branch = thread.map(({ id }) => id);
  useLayoutEffect(() => {
    if (branch.length && branch.join() !== place.branch.join()) changePlace(chat.id, () => ({ branch }));
    const edits = Object.values(place.edits).filter(Boolean);
    if (thread.length || !edits.length) return;
    const drafts = [place.draft, ...edits];
    const all = (field) => drafts.flatMap((draft) => draft[field] ?? []);
    changePlace(chat.id, () => ({ edits: {}, draft: { text: all("text").filter(Boolean).join("\n\n"), pictures: all("pictures"), files: all("files") } }));
  });
}

/** The open chat's model, thread and composer. */
function Conversation({ state, isActive, modelNames, chat, place, match, onAsk, onChangeFields, onShowList }) {
  const reply = replies.use()[chat.id];
  const [dialog, setDialog] = useState(null);
  const [sentCount, setSentCount] = useState(0);
  const section = useRef();
  useEffect(() => {
    if (!isActive) return;
    // In a dialog, or in the field that searches or renames, Escape has another meaning.
    const stop = ({ key, isComposing, target }) => key === "Escape" && !isComposing && !target.closest("dialog, input") && replies.get()[chat.id]?.stop();
    addEventListener("keydown", stop);
    return () => removeEventListener("keydown", stop);
  }, [isActive, chat.id]);

  const messages = reply ? withMessage(chat.messages, reply.answer) : chat.messages;
  const thread = threadAlong(messages, place.branch);
  useOwnPlace(chat, place, thread);
  const loaded = state.models.find(({ name }) => name === chat.model);
  function requestAnswer(question, options) {
    if (replies.get()[chat.id]) return;
    const branch = ask(chat, question, options);
    changePlace(chat.id, () => ({ branch }));
    setSentCount(sentCount + 1);
    onAsk();
  }
  const sendDraft = (draft, parent) => requestAnswer({ id: newId(), parent, role: "user", ...draft });
  const showVersion = (id) => changePlace(chat.id, () => ({ branch: [id] }));
  const setEdit = (id, draft) => changePlace(chat.id, ({ edits }) => ({ edits: { ...edits, [id]: draft } }));
  // Versions of a message share a key, so that the focus stays on the button that steps between them.
  const elements = thread.map((message, index) => {
    const versions = html`<${Versions} siblings=${childrenOf(messages, message.parent)} message=${message} onShow=${showVersion} />`;
    const common = { key: `${chat.id} ${message.parent}`, message, versions, isBusy: Boolean(reply) };
    return message.role === "user"
      ? html`
        <${Question} ...${common} draft=${place.edits[message.id]} setDraft=${(draft) => setEdit(message.id, draft)}
          onEdit=${(draft) => sendDraft(draft, message.parent)} />`
      : html`
        <${Answer} ...${common} reply=${reply?.answer === message && reply} model=${chat.model} state=${state}
          onRegenerate=${(options) => requestAnswer(thread[index - 1], options)} />`;
  });
  const close = () => setDialog(null);
  return html`
    <section ref=${section} id="conversation" aria-label="Conversation">
      <div class="bar">
        <h1 class="visually-hidden">${thread.length ? titleOf(chat) : "New chat"}</h1>
        <${Button} kind="plain narrow-only" icon="panel-left" label="Chats" onClick=${onShowList} />
        ${chat.model && html`
          <select aria-label="Model" value=${chat.model} onChange=${({ target }) => onChangeFields({ model: target.value })}>
            ${[...new Set([...modelNames, chat.model])].map((name) => html`<option key=${name} value=${name}>${name}</option>`)}
          </select>`}
        <span class="gap" />
        <${Button} kind="plain" icon="download" label="Export" disabled=${!thread.length} onClick=${() => setDialog("export")} />
        <${Button} kind="plain" icon="sliders-horizontal" label="Settings" onClick=${() => setDialog("settings")} />
      </div>
      <${Scroller} resetKey="${chat.id} ${sentCount}" match=${match}>
        ${chat.settings.system && html`<p class="system muted"><strong>System</strong> ${chat.settings.system}</p>`}
        ${thread.length ? elements : html`<${Welcome} model=${chat.model} />`}
      <//>
      <div class="footer stack tight">
        <${StorageNotice} />
        <${Composer} chat=${chat} readsPictures=${loaded?.accepts_images ?? true} reply=${reply} dropZone=${section}
          onSend=${(draft) => sendDraft(draft, thread.at(-1)?.id ?? null)} />
      </div>
      ${dialog === "settings" && html`<${Settings} settings=${chat.settings} onSave=${(settings) => onChangeFields({ settings })} onClose=${close} />`}
      ${dialog === "export" && thread.length > 0 && html`<${Export} chat=${{ ...chat, messages }} thread=${thread} onClose=${close} />`}
    </section>`;
}

const Welcome = ({ model }) => model
  ? html`
    <${Empty} icon="message-square" title="Ask anything">
      <p>Write below, or drop in PDFs, text files and pictures. Chats are kept in this browser only.</p>
    <//>`
  : html`
    <${Empty} icon="message-square" title="No model to chat with yet">
      <p>Get one, and then ask it anything here.</p>
      <${Button} kind="primary" href=${link("models")}>Choose a model<//>
    <//>`;

function StorageNotice() {
  const [ofChats, ofDrafts] = [storageError.use(), draftError.use()];
  const error = ofChats ?? ofDrafts;
  if (!error) return null;
  const [cause, remedy] = error.name === "QuotaExceededError"
    ? ["is full", "Delete some chats to make room"]
    : [`failed (${error.message})`, "Let this site store data"];
  return html`
    <${Notice}>
      <div class="row wrap">
        <p>The browser's storage ${cause}, so ${ofChats ? "new messages last" : "your draft lasts"} only until this page closes or reloads. ${remedy}, or export what you need.</p>
        <${Button} kind="small" onClick=${() => (savePending(), saveTab())}>Save again<//>
      </div>
    <//>`;
}

const NEAR_END = 40; // pixels

/**
 * Keeps the end of a growing thread in view until the user scrolls up. A new `resetKey` scrolls to the end again, and a new
 * `match` of a search to its words.
 */
function Scroller({ resetKey, match, children }) {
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
  useLayoutEffect(() => {
    const message = match && box.current.querySelector(`[data-id="${CSS.escape(match.id)}"]`);
    if (!message) return;
    const text = message.querySelector(":scope > .text");
    const ranges = text ? rangesIn(text, match.patterns) : []; // none if the words are in an attached file
    isFollowing.current = false;
    const { top, height } = box.current.getBoundingClientRect();
    box.current.scrollTop += (ranges[0] ?? message).getBoundingClientRect().top - top - height / 3;
    keepAtEnd();
    CSS.highlights?.set("match", new Highlight(...ranges));
    return () => CSS.highlights?.delete("match");
  }, [match]);
  return html`
    <div class="scroller">
      <div ref=${box} id="messages" role="log" aria-label="Messages" tabindex="0" onScroll=${scrolled} onClick=${clicked}>
        <div>${children}</div>
      </div>
      ${isAway && html`<${Button} icon="arrow-down" label="Go to the end" onClick=${() => (follow(), box.current.focus())} />`}
    </div>`;
}
