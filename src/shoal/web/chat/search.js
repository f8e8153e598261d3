// Searches the chats for words, and finds those words again in a message on the page.

import { fullText, titleOf } from "./thread.js";

const EXCERPT_BEFORE = 10, EXCERPT_AFTER = 80; // characters

const patternOf = (word) => new RegExp(word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "iu");

/**
 * The chats that have every word of `query`, in any order, in their title or any of their messages. Each is `{chat, match}`.
 * If a message has a word, `match` is `{id, patterns, excerpt}`, for the latest of the messages that have the most.
 */
export function search(chats, query) {
  const patterns = query.split(/\s+/).filter(Boolean).map(patternOf);
  if (!patterns.length) return chats.map((chat) => ({ chat }));
  return chats.flatMap((chat) => {
    const title = titleOf(chat);
    const hits = chat.messages.map((message) => {
      const text = fullText(message);
      return { id: message.id, text, found: patterns.filter((pattern) => pattern.test(text)) };
    }).filter(({ found }) => found.length);
    if (!patterns.every((pattern) => pattern.test(title) || hits.some(({ found }) => found.includes(pattern)))) return [];
    if (!hits.length) return [{ chat }];
    const { id, text, found } = hits.reduce((best, hit) => (hit.found.length < best.found.length ? best : hit));
    const index = Math.min(...found.map((pattern) => text.search(pattern)));
    const start = Math.max(0, index - EXCERPT_BEFORE);
    const excerpt = text.trim() !== title && (start ? "…" : "") + text.slice(start, index + EXCERPT_AFTER);
    return [{ chat, match: { id, patterns, excerpt } }];
  });
}

/** A range for each place in an element's text where one of the patterns matches, in the page's order. */
export function rangesIn(element, patterns) {
  const anyWord = new RegExp(patterns.map(({ source }) => source).join("|"), "giu");
  const [walker, ranges] = [document.createTreeWalker(element, NodeFilter.SHOW_TEXT), []];
  while (walker.nextNode()) {
    for (const { 0: word, index } of walker.currentNode.data.matchAll(anyWord)) {
      const range = new Range();
      range.setStart(walker.currentNode, index);
      range.setEnd(walker.currentNode, index + word.length);
      ranges.push(range);
    }
  }
  return ranges;
}
