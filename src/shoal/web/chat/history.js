// The chats as this tab shows them: what is stored, with the changes that aren't stored yet.
// A change is a function that is applied to whatever is stored by then, so no tab overwrites another's turns.

import { store } from "../shared/ui.js";
import * as database from "./database.js";
import { withMessage } from "./thread.js";

/** The latest first. It is null until they are read. */
export const chats = store(null);
/** Why storage failed, for as long as it does. */
export const storageError = store(null);

const stored = new Map(database.readReleased().map((chat) => [chat.id, chat]));
const unsaved = new Map(); // by id: {base, changes}. `base` stands in for a chat that isn't in the database.
const tabs = new BroadcastChannel("shoal.chats"); // carries the id of each chat that changes
let queue = Promise.resolve();

const applied = (chat, changes) => changes.reduce((revised, revise) => revise(revised), chat);

function publish() {
  const all = new Map(stored);
  for (const [id, { base, changes }] of unsaved) all.set(id, applied(stored.get(id) ?? base, changes));
  chats.set([...all.values()].sort((a, b) => b.changed - a.changed));
}

const inTurn = (work) => (queue = queue.then(work).catch(storageError.set).then(publish));

async function flush() {
  let failure = null;
  for (const [id, { base, changes }] of [...unsaved]) {
    const batch = [...changes];
    try {
      stored.set(id, await database.update(id, (chat) => applied(chat ?? base, batch)));
      changes.splice(0, batch.length);
      if (!changes.length) unsaved.delete(id);
      tabs.postMessage(id);
    } catch (error) {
      failure = error;
    }
  }
  storageError.set(failure);
}

export const saveAgain = () => inTurn(flush);

export const isUnsaved = (id) => unsaved.has(id);

/** Shows `revise(chat)` at once, and stores it. If storing fails, it is tried again with each later change. */
export function change(chat, revise) {
  if (!unsaved.has(chat.id)) unsaved.set(chat.id, { base: chat, changes: [] });
  unsaved.get(chat.id).changes.push(revise);
  publish();
  return saveAgain();
}

export const amend = (chat, fields) => change(chat, (latest) => ({ ...latest, ...fields }));

export const find = (id) => chats.get().find((chat) => chat.id === id);

/** Resolves to a function that brings the chat back. */
export async function remove(id) {
  let chat;
  await inTurn(async () => {
    chat = find(id);
    await database.remove(id);
    stored.delete(id);
    unsaved.delete(id);
    tabs.postMessage(id);
    await flush();
  });
  // Another tab that had it open may have written in it since.
  return () => chat && change(chat, (latest) => ({ ...chat, messages: latest.messages.reduce(withMessage, chat.messages) }));
}

tabs.onmessage = ({ data: id }) => inTurn(async () => {
  const chat = await database.read(id);
  if (chat) return stored.set(id, chat);
  stored.delete(id);
  if (unsaved.size) await flush(); // there may be room now
});
addEventListener("beforeunload", (event) => storageError.get() && unsaved.size && event.preventDefault());
inTurn(async () => (await database.readAll()).forEach((chat) => stored.set(chat.id, chat)));
