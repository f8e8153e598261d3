// The list of chats: search, rename and delete.

import { toast } from "../shared/actions.js";
import { Badge, Button, Icon } from "../shared/components.js";
import { html, useLayoutEffect, useMemo, useRef, useState } from "../shared/ui.js";
import { isUnsaved, removeChat, setChatFields, storageError } from "./history.js";
import { replies } from "./replies.js";
import { fullText, titleOf } from "./thread.js";

const DAY_MS = 86_400_000;
const EXCERPT_BEFORE = 20, EXCERPT_AFTER = 80; // characters

function dateGroup(changed, midnight) {
  if (changed >= midnight) return "Today";
  if (changed >= midnight - DAY_MS) return "Yesterday";
  return changed >= midnight - 7 * DAY_MS ? "Last 7 days" : "Earlier";
}

/** The chats whose title or messages contain `query`. A match in a message comes with that message's id and an excerpt. */
function search(chats, query) {
  if (!query) return chats.map((chat) => ({ chat }));
  const pattern = new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "iu");
  return chats.flatMap((chat) => {
    if (pattern.test(titleOf(chat))) return [{ chat }];
    const message = chat.messages.findLast((each) => pattern.test(fullText(each)));
    if (!message) return [];
    const { index, input } = pattern.exec(fullText(message));
    const start = Math.max(0, index - EXCERPT_BEFORE);
    return [{ chat, messageId: message.id, excerpt: (start ? "…" : "") + input.slice(start, index + EXCERPT_AFTER) }];
  });
}

export function Sidebar({ chats, openId, onOpen, onNew, onClose }) {
  const [query, setQuery] = useState("");
  const [list, failure, midnight] = [useRef(), storageError.use(), new Date().setHours(0, 0, 0, 0)];
  async function deleteChat(chat) {
    replies.get()[chat.id]?.stop();
    list.current.focus({ preventScroll: true });
    if (chat.id === openId) onNew({ keepFocus: true });
    const restore = await removeChat(chat.id);
    toast(`Deleted “${titleOf(chat)}”`, { label: "Undo", run: () => (restore(), chat.id === openId && onOpen(chat.id)) });
  }
  const entries = useMemo(() => {
    const groups = Map.groupBy(search(chats, query.trim()), ({ chat }) => dateGroup(chat.changed, midnight));
    if (!groups.size) return html`<p class="muted">${chats.length ? "No chat has those words." : "Your chats will be listed here."}</p>`;
    return [...groups].map(([name, matches]) => html`
      <section key=${name}>
        <h2 class="muted">${name}</h2>
        <ul>
          ${matches.map(({ chat, messageId, excerpt }) => html`
            <${Entry} key=${chat.id} chat=${chat} excerpt=${excerpt} isOpen=${chat.id === openId} isUnsaved=${failure && isUnsaved(chat.id)}
              onOpen=${() => onOpen(chat.id, messageId)} onDelete=${() => deleteChat(chat)} />`)}
        </ul>
      </section>`);
  }, [chats, query, openId, failure, midnight]);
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
      <div ref=${list} id="chats" tabindex="-1">${entries}</div>
    </aside>`;
}

function Entry({ chat, excerpt, isOpen, isUnsaved, onOpen, onDelete }) {
  const [isRenaming, setRenaming] = useState(false);
  const [title, item] = [titleOf(chat), useRef()];
  function finish(name, byKeyboard) {
    setRenaming(false);
    if (name !== title) setChatFields(chat, { title: name });
    if (byKeyboard) setTimeout(() => item.current?.querySelector("button").focus());
  }
  return html`
    <li ref=${item} class=${isOpen ? "open" : ""}>
      ${isRenaming ? html`<${Rename} title=${title} onFinish=${finish} />` : html`
        <button type="button" class="title" aria-current=${isOpen} title=${title} onClick=${onOpen}>
          <span>${title}</span>${excerpt && html`<small class="muted">${excerpt}</small>`}
        </button>
        ${isUnsaved && html`<${Badge} tone="bad">not saved<//>`}
        <${Button} kind="small plain" icon="pencil" label="Rename ${title}" onClick=${() => setRenaming(true)} />
        <${Button} kind="small plain" icon="trash" label="Delete ${title}" onClick=${onDelete} />`}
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
