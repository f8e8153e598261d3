// The chats as this tab shows them: the database's contents, plus the changes that aren't saved yet.
// A change is a function, applied to the chat as it is in the database when it is saved. So no tab overwrites another's messages.

import { store } from "../shared/ui.js";
import * as database from "./database.js";
import { withMessage } from "./thread.js";

/** Every chat, most recently changed first. Null until the database has been read. */
export const chats = store(null);
/** The database's error while saving fails, and otherwise null. */
export const storageError = store(null);

const saved = new Map(database.readVersion1().map((chat) => [chat.id, chat]));
const unsaved = new Map(); // by id: {base, changes}. If the chat isn't in the database, they apply to `base`, if any.
const tabs = new BroadcastChannel("shoal.chats"); // carries the id of each chat that changes
let queue = Promise.resolve();

const applied = (chat, changes) => chat && changes.reduce((revised, revise) => revise(revised), chat);

function publish() {
  const all = new Map(saved);
  for (const [id, { base, changes }] of unsaved) all.set(id, applied(saved.get(id) ?? base, changes));
  chats.set([...all.values()].filter(Boolean).sort((a, b) => b.changed - a.changed));
}

/** Runs `work` after all earlier database work, and then updates `chats`. */
const enqueue = (work) => (queue = queue.then(work).catch(storageError.set).then(publish));

async function flush() {
  let failure = null;
  for (const [id, entry] of [...unsaved]) {
    const { base, changes } = entry;
    const batch = [...changes];
    try {
      saved.set(id, await database.update(id, (chat) => applied(chat ?? base, batch)));
      changes.splice(0, batch.length);
      if (entry.base === base) entry.base = undefined;
      if (!changes.length) unsaved.delete(id);
      tabs.postMessage(id);
    } catch (error) {
      failure = error;
    }
  }
  storageError.set(failure);
}

/** Saves every unsaved change. Resolves once that has been tried. */
export const savePending = () => enqueue(flush);

export const isUnsaved = (id) => unsaved.has(id);

/**
 * Shows `revise(chat)` at once, and saves it. If saving fails, each later change tries again.
 * A change to a chat that isn't stored, as after another tab has deleted it, applies to `base`. With no `base` it is dropped.
 */
export function changeChat(id, revise, base) {
  if (!unsaved.has(id)) unsaved.set(id, { changes: [] });
  const entry = unsaved.get(id);
  entry.base ??= base;
  entry.changes.push(revise);
  publish();
  return savePending();
}

export const setChatFields = ({ id }, fields) => changeChat(id, (latest) => ({ ...latest, ...fields }));

export const findChat = (id) => chats.get().find((chat) => chat.id === id);

/** Deletes a chat. Resolves to a function that restores it. */
export async function removeChat(id) {
  let chat;
  await enqueue(async () => {
    chat = findChat(id);
    await database.remove(id);
    saved.delete(id);
    unsaved.delete(id);
    tabs.postMessage(id);
    await flush();
  });
  // Another tab that had it open may have written in it since.
  return () => chat && changeChat(id, (latest) => ({ ...chat, messages: latest.messages.reduce(withMessage, chat.messages) }), chat);
}

tabs.onmessage = ({ data: id }) => enqueue(async () => {
  const chat = await database.read(id);
  if (chat) return saved.set(id, chat);
  saved.delete(id);
  if (unsaved.size) await flush(); // the other tab's deletion may have made room
});
addEventListener("beforeunload", (event) => storageError.get() && unsaved.size && event.preventDefault());
enqueue(async () => (await database.readAll()).forEach((chat) => saved.set(chat.id, chat)));
