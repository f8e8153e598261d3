// Chats, kept in this browser. Each has its own entry, so two tabs don't overwrite each other.

const PREFIX = "shoal.chat.1."; // 1 is the version of the format: {id, changed, messages}

export const fresh = () => ({ id: `${Date.now()}-${Math.random().toString(36).slice(2)}`, changed: 0, messages: [] });

/** The latest first. */
export function all() {
  const chats = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX)).flatMap((key) => {
    try {
      const chat = JSON.parse(localStorage.getItem(key));
      return chat.messages.length ? [chat] : [];
    } catch {
      return [];
    }
  });
  return chats.sort((a, b) => b.changed - a.changed);
}

export function save(chat) {
  try {
    localStorage.setItem(PREFIX + chat.id, JSON.stringify({ ...chat, changed: Date.now() }));
  } catch {
    throw new Error("This chat is not saved, since the browser's storage is full. Delete some chats with pictures.");
  }
}

export const remove = (id) => localStorage.removeItem(PREFIX + id);
