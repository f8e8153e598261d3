// The list of chats: search, rename and delete.

import { toast } from "../shared/actions.js";
import { Badge, Button, Icon } from "../shared/components.js";
import { html, useLayoutEffect, useMemo, useRef, useState } from "../shared/ui.js";
import { isUnsaved, removeChat, setChatFields, storageError } from "./history.js";
import { replies } from "./replies.js";
import { search } from "./search.js";
import { removePlace } from "./tab.js";
import { titleOf } from "./thread.js";

const DAY_MS = 86_400_000;

function dateGroup(changed, midnight) {
  if (changed >= midnight) return "Today";
  if (changed >= midnight - DAY_MS) return "Yesterday";
  return changed >= midnight - 7 * DAY_MS ? "Last 7 days" : "Earlier";
}

/** Tab reaches one chat of the list, and the arrow keys move to the others. */
export function Sidebar({ chats, openId, onOpen, onNew, onClose }) {
  const [query, setQuery] = useState("");
  const [focusedId, setFocusedId] = useState();
  const [list, failure, midnight] = [useRef(), storageError.use(), new Date().setHours(0, 0, 0, 0)];
  async function deleteChat(chat) {
    replies.get()[chat.id]?.stop();
    list.current.focus({ preventScroll: true });
    if (chat.id === openId) onNew({ keepFocus: true });
    const restoreChat = await removeChat(chat.id);
    const restorePlace = removePlace(chat.id);
    function undo() {
      restoreChat();
      restorePlace();
      if (chat.id === openId) onOpen(chat.id);
    }
    toast(`Deleted “${titleOf(chat)}”`, { label: "Undo", run: undo });
  }
  function moveFocus(event) {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!step || event.target.matches("input")) return;
    event.preventDefault();
    const items = [...list.current.querySelectorAll("li")];
    items[items.indexOf(event.target.closest("li")) + step]?.querySelector(".title").focus();
  }
  const found = useMemo(() => search(chats, query), [chats, query]);
  const entries = useMemo(() => {
    if (!found.length) return html`<p class="muted">${chats.length ? "No chat has those words." : "Your chats will be listed here."}</p>`;
    const tabbedId = [focusedId, openId].find((id) => found.some(({ chat }) => chat.id === id)) ?? found[0].chat.id;
    return [...Map.groupBy(found, ({ chat }) => dateGroup(chat.changed, midnight))].map(([name, matches]) => html`
      <section key=${name}>
        <h2 class="muted">${name}</h2>
        <ul>
          ${matches.map(({ chat, match }) => html`
            <${Entry} key=${chat.id} chat=${chat} excerpt=${match?.excerpt} isOpen=${chat.id === openId} isUnsaved=${failure && isUnsaved(chat.id)}
              tabindex=${chat.id === tabbedId ? 0 : -1} onFocus=${() => setFocusedId(chat.id)}
              onOpen=${() => onOpen(chat.id, match)} onDelete=${() => deleteChat(chat)} />`)}
        </ul>
      </section>`);
  }, [found, openId, focusedId, failure, midnight]);
  return html`
    <aside aria-label="Chats">
      <div class="row">
        <${Button} icon="plus" onClick=${() => (setQuery(""), onNew())}>New chat<//>
        <${Button} kind="plain narrow-only" icon="x" label="Close the list" onClick=${onClose} />
      </div>
      <label class="search">
        <${Icon} name="search" />
        <input type="search" aria-label="Search chats" placeholder="Search" value=${query} onInput=${({ target }) => setQuery(target.value)} />
      </label>
      <div ref=${list} id="chats" tabindex="-1" onKeyDown=${moveFocus}>${entries}</div>
    </aside>`;
}

function Entry({ chat, excerpt, isOpen, isUnsaved, tabindex, onFocus, onOpen, onDelete }) {
  const [isRenaming, setRenaming] = useState(false);
  const [title, item] = [titleOf(chat), useRef()];
  function finish(name, byKeyboard) {
    setRenaming(false);
    if (name !== title) setChatFields(chat, { title: name });
    if (byKeyboard) setTimeout(() => item.current?.querySelector("button").focus());
  }
  return html`
    <li ref=${item} class=${isOpen ? "open" : ""} onFocusIn=${onFocus}>
      ${isRenaming ? html`<${Rename} title=${title} onFinish=${finish} />` : html`
        <button type="button" class="title" aria-current=${isOpen} title=${title} tabindex=${tabindex} onClick=${onOpen}>
          <span>${title}</span>${excerpt && html`<small class="muted">${excerpt}</small>`}
        </button>
        ${isUnsaved && html`<${Badge} tone="bad">not saved<//>`}
        <${Button} kind="small plain" icon="pencil" label="Rename ${title}" tabindex=${tabindex} onClick=${() => setRenaming(true)} />
        <${Button} kind="small plain" icon="trash" label="Delete ${title}" tabindex=${tabindex} onClick=${onDelete} />`}
    </li>`;
}

function Rename({ title, onFinish }) {
  const [input, isDone] = [useRef(), useRef(false)];
  useLayoutEffect(() => {
    input.current.focus();
    input.current.select();
  }, []);
  function finish(name, byKeyboard) {
    if (!isDone.current) onFinish(name, byKeyboard); // removing the input fires a blur, which would finish a second time
    isDone.current = true;
  }
  function press({ key, isComposing, target }) {
    if (key === "Escape") finish(title, true);
    if (key === "Enter" && !isComposing) finish(target.value.trim(), true);
  }
  return html`
    <input ref=${input} aria-label="Chat's name" defaultValue=${title} onKeyDown=${press} onBlur=${({ target }) => finish(target.value.trim(), false)} />`;
}
