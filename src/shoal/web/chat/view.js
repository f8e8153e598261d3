// The chat view: which chat is open, beside the list of them all.

import { link } from "../shared/route.js";
import { html, useLayoutEffect, useRef, useState } from "../shared/ui.js";
import { hasKeyboard } from "./composer.js";
import { Conversation } from "./conversation.js";
import { defaultSettings } from "./database.js";
import { amend, chats } from "./history.js";
import { Sidebar } from "./sidebar.js";
import { newId } from "./thread.js";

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
