// A chat's messages form a tree: each names its `parent`, and an edit or a regenerated answer is a sibling of the original.
// A thread is one path down the tree.
// A question has `text`, `pictures` (data URLs) and `files` ({name, text}). An answer has `text`, `reasoning`, `model`,
// `timings` and `ending`; one from version 1 has a `note` in place of the last three. One that failed has an `error`, which
// is {message, type}.

export const newId = () => `${Date.now()}-${Math.random().toString(36).slice(2)}`;

export const childrenOf = (messages, parent) => messages.filter((message) => message.parent === parent);

/** The thread from the first message to the one with this id. */
export function pathTo(messages, id) {
  const byId = new Map(messages.map((message) => [message.id, message]));
  const path = [];
  for (let message = byId.get(id); message; message = byId.get(message.parent)) path.push(message);
  return path.reverse();
}

/** The newest thread that goes furthest along `branch`, which has the ids of a path. Another tab may have removed some. */
export function threadAlong(messages, branch) {
  const known = new Set(messages.map(({ id }) => id));
  const subtree = new Set([branch.findLast((id) => known.has(id))]);
  for (const message of messages) if (subtree.has(message.parent)) subtree.add(message.id);
  return pathTo(messages, (messages.findLast((message) => subtree.has(message.id)) ?? messages.at(-1))?.id);
}

const ENDINGS = { length: "cut off at the limit", stopped: "stopped", failed: "failed", unfinished: "unfinished" };

/** Why an answer is not whole, if it isn't. */
export const cutOf = ({ ending, note }) => ENDINGS[ending] ?? Object.values(ENDINGS).find((each) => note?.endsWith(each));

/** Whether an answer failed before it had any text. Later requests leave out its question, which may be what was refused. */
export const wasRefused = ({ ending, text }) => ending === "failed" && !text;

/** A copy of `messages` with `message` added, or replacing the one with the same id. */
export function withMessage(messages, message) {
  const index = messages.findIndex(({ id }) => id === message.id);
  return index < 0 ? [...messages, message] : messages.with(index, message);
}

export const isBlank = ({ text, reasoning, pictures, files }) => !(text.trim() || reasoning || pictures?.length || files?.length);

export function titleOf({ title, messages: [first] }) {
  return title || [...first.text.trim().slice(0, 200)].slice(0, 80).join("") || first.files?.[0]?.name || "Picture";
}

/** A message's attached files and then its text. Each file is in a code fence longer than any run of backticks in it. */
export function fullText({ text, files = [] }) {
  const quoted = files.map((file) => {
    const fence = (file.text.match(/`{3,}/g) ?? []).reduce((longest, run) => (run.length < longest.length ? longest : `${run}\``), "```");
    return `File: ${file.name}\n${fence}\n${file.text.replace(/\n$/, "")}\n${fence}`;
  });
  return [...quoted, text].filter(Boolean).join("\n\n");
}
