// Chats in the browser's IndexedDB, which every tab shares. A chat is {id, title, model, settings, changed, messages}.

const VERSION = 2;
const RELEASED = "shoal.chat.1."; // version 1 is in localStorage, and a chat moves from there when it first changes
const DEFAULTS = "shoal.settings.1";

const opening = new Promise((resolve, reject) => {
  const request = indexedDB.open("shoal.chats", VERSION);
  request.onupgradeneeded = () => request.result.createObjectStore("chats", { keyPath: "id" });
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

/** The result of the request that `work` makes, once its transaction has committed. */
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

/** Stores and returns `revise(chat)`. No other tab writes between the reading and the writing. */
export async function update(id, revise) {
  let revised;
  await transact("readwrite", (chats) =>
    Object.assign(chats.get(id), { onsuccess: ({ target }) => chats.put((revised = revise(target.result))) }));
  localStorage.removeItem(RELEASED + id);
  return revised;
}

export async function remove(id) {
  localStorage.removeItem(RELEASED + id);
  await transact("readwrite", (chats) => chats.delete(id));
}

/** The chats that are still in version 1. A damaged one is left where it is. */
export function readReleased() {
  return Object.keys(localStorage).filter((key) => key.startsWith(RELEASED)).flatMap((key) => {
    try {
      const { id, changed, messages } = JSON.parse(localStorage.getItem(key));
      const linked = messages.map((message, index) => ({ ...message, id: `${index}`, parent: index ? `${index - 1}` : null }));
      return linked.length ? [{ id, changed, settings: defaultSettings(), messages: linked }] : [];
    } catch {
      return [];
    }
  });
}

/** What a new chat starts with: the text of each field of the settings' form. */
export function defaultSettings() {
  try {
    return { ...JSON.parse(localStorage.getItem(DEFAULTS)) };
  } catch {
    return {};
  }
}

export const setDefaultSettings = (settings) => localStorage.setItem(DEFAULTS, JSON.stringify(settings));
