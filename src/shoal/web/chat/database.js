// Stores chats in the browser's IndexedDB, which every tab shares.
// A chat is {id, title, model, settings, changed, messages}, where `changed` is the time of its latest question in ms.

const VERSION = 2;
const VERSION_1_PREFIX = "shoal.chat.1."; // version 1 kept chats in localStorage; each moves to IndexedDB when it first changes
const DEFAULTS_KEY = "shoal.settings.1";

const opening = new Promise((resolve, reject) => {
  const request = indexedDB.open("shoal.chats", VERSION);
  request.onupgradeneeded = () => request.result.createObjectStore("chats", { keyPath: "id" });
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

/** Runs `work` in a transaction. Resolves to the result of the request that `work` returns, after the commit. */
async function transact(mode, work) {
  const transaction = (await opening).transaction("chats", mode);
  const request = work(transaction.objectStore("chats"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const readAll = () => transact("readonly", (chats) => chats.getAll());

export const read = (id) => transact("readonly", (chats) => chats.get(id));

/** Stores and returns `revise(chat)`. It is one transaction, so no other tab can write in between. */
export async function update(id, revise) {
  let revised;
  await transact("readwrite", (chats) =>
    Object.assign(chats.get(id), { onsuccess: ({ target }) => chats.put((revised = revise(target.result))) }));
  localStorage.removeItem(VERSION_1_PREFIX + id);
  return revised;
}

export async function remove(id) {
  localStorage.removeItem(VERSION_1_PREFIX + id);
  await transact("readwrite", (chats) => chats.delete(id));
}

/** The chats that are still in localStorage, converted to version 2. A damaged one is skipped, and not deleted. */
export function readVersion1() {
  return Object.keys(localStorage).filter((key) => key.startsWith(VERSION_1_PREFIX)).flatMap((key) => {
    try {
      const { id, changed, messages } = JSON.parse(localStorage.getItem(key));
      const linked = messages.map((message, index) => ({ ...message, id: `${index}`, parent: index ? `${index - 1}` : null }));
      return linked.length ? [{ id, changed, settings: defaultSettings(), messages: linked }] : [];
    } catch {
      return [];
    }
  });
}

/** The settings that a new chat starts with, as the text of each field of the settings dialog. */
export function defaultSettings() {
  try {
    return { ...JSON.parse(localStorage.getItem(DEFAULTS_KEY)) };
  } catch {
    return {};
  }
}

export const setDefaultSettings = (settings) => localStorage.setItem(DEFAULTS_KEY, JSON.stringify(settings));
