// Stores chats, and the attachments of drafts, in the browser's IndexedDB, which every tab shares.
// A chat is {id, title, model, settings, changed, messages}, where `changed` is the time of its latest question in ms.

const VERSION = 2;
const VERSION_1_PREFIX = "shoal.chat.1."; // version 1 kept chats in localStorage; each moves to IndexedDB when it first changes
const DEFAULTS_KEY = "shoal.settings.1";

/**
 * Opens a database that has one store, and returns a function that runs `work` in a transaction on it. That function resolves
 * to the result of the request that `work` returns, after the commit.
 */
function open(name, version, storeName) {
  const opening = new Promise((resolve, reject) => {
    const request = indexedDB.open(name, version);
    request.onupgradeneeded = () => request.result.createObjectStore(storeName, { keyPath: "id" });
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
  return async (mode, work) => {
    const transaction = (await opening).transaction(storeName, mode);
    const request = work(transaction.objectStore(storeName));
    return new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request?.result);
      transaction.onabort = () => reject(transaction.error);
    });
  };
}

const transact = open("shoal.chats", VERSION, "chats");

/** Its records are {id, attachment, used}, where `used` is when a tab last held it, in ms. */
export const transactAttachments = open("shoal.attachments", 1, "attachments");

export const readAll = () => transact("readonly", (chats) => chats.getAll());

export const read = (id) => transact("readonly", (chats) => chats.get(id));

/**
 * Stores and returns `revise(chat)`. It is one transaction, so no other tab can write in between.
 * `revise` gets undefined if there is no such chat, and nothing is stored if it returns that.
 */
export async function update(id, revise) {
  let revised;
  await transact("readwrite", (chats) => Object.assign(chats.get(id), {
    onsuccess({ target }) {
      revised = revise(target.result ?? readVersion1().find((chat) => chat.id === id));
      if (revised) chats.put(revised);
    },
  }));
  if (revised) localStorage.removeItem(VERSION_1_PREFIX + id);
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
