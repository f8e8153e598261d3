// What belongs to this tab alone, and never to a stored chat: which chat is open, and the tab's place in each.
// It outlives a reload. Text is in sessionStorage, which is written at once. Attachments are too large for that, so they are
// in IndexedDB, and sessionStorage has their ids.

import { toast } from "../shared/actions.js";
import { store } from "../shared/ui.js";
import { transactAttachments } from "./database.js";
import { newId } from "./thread.js";

const KEY = "shoal.tab.1";
const KEEP_MS = 30 * 86_400_000; // a tab can't clean up as it closes, so attachments that none has held for this long are deleted

export const EMPTY_DRAFT = { text: "", pictures: [], files: [] };

// `branch` has the ids of the messages that are shown. `edits` has a draft for each question that is being edited, by its id.
// A chat with no message isn't stored yet, so its place has its `model` and `settings` too.
const EMPTY_PLACE = { branch: [], draft: EMPTY_DRAFT, edits: {} };

/** `{openId, places}`, with the places by chat id. Null until it has been read. */
export const tab = store(null);
/** The browser's error while a part of this can't be saved, and otherwise null. */
export const draftError = store(null);

export const placeOf = (id) => tab.get().places[id] ?? EMPTY_PLACE;

export const openChat = (openId) => change({ openId });

/** Sets the fields that `revise(place)` returns. */
export const changePlace = (id, revise) => change({ places: { ...tab.get().places, [id]: { ...placeOf(id), ...revise(placeOf(id)) } } });

/** Forgets a place. Returns a function that restores it. */
export function removePlace(id) {
  const { [id]: place, ...places } = tab.get().places;
  change({ places });
  return () => changePlace(id, () => place);
}

function change(fields) {
  tab.set({ ...tab.get(), ...fields });
  saveTab();
}

let ids = new Map(); // of the attachments in the tab's drafts. A picture is a data URL, and a file is {name, text}.
const unwritten = new Set(); // the attachments that aren't in IndexedDB yet
let writing = Promise.resolve();

const holdsAttachments = (key, value) => (key === "pictures" || key === "files") && Array.isArray(value);

/** Saves the tab's state. Resolves once its attachments have been tried too. */
export function saveTab() {
  const previous = ids;
  ids = new Map();
  function idOf(attachment) {
    if (!previous.has(attachment)) unwritten.add(attachment);
    if (!ids.has(attachment)) ids.set(attachment, previous.get(attachment) ?? newId());
    return ids.get(attachment);
  }
  const json = JSON.stringify(tab.get(), (key, value) => (holdsAttachments(key, value) ? value.map(idOf) : value));
  const dropped = [...previous].filter(([attachment]) => !ids.has(attachment)).map(([, id]) => id);
  let failure = null;
  try {
    sessionStorage.setItem(KEY, json);
  } catch (error) {
    failure = error;
  }
  return (writing = writing.then(() => writeAttachments(dropped)).then(() => failure, (error) => error).then((error) => {
    if (error !== draftError.get()) draftError.set(error);
  }));
}

async function writeAttachments(droppedIds) {
  if (droppedIds.length) await transactAttachments("readwrite", (records) => droppedIds.forEach((id) => records.delete(id)));
  for (const attachment of [...unwritten]) {
    const id = ids.get(attachment);
    if (id) await transactAttachments("readwrite", (records) => records.put({ id, attachment, used: Date.now() }));
    unwritten.delete(attachment);
  }
}

async function restore() {
  const records = await transactAttachments("readonly", (all) => all.getAll()).catch(() => []); // history.js reports a failing database
  let lost = 0;
  function attachmentOf(id) {
    const attachment = records.find((record) => record.id === id)?.attachment;
    if (attachment) ids.set(attachment, id);
    else lost += 1;
    return attachment ?? [];
  }
  tab.set(JSON.parse(sessionStorage.getItem(KEY), (key, value) => (holdsAttachments(key, value) ? value.flatMap(attachmentOf) : value)) ?? { places: {} });
  if (lost) toast("An attachment of your draft is no longer in the browser's storage. Attach it again.");
  const expired = records.filter(({ attachment, used }) => !ids.has(attachment) && Date.now() - used > KEEP_MS);
  writing = writeAttachments(expired.map(({ id }) => id)).catch(draftError.set);
  renewAttachments();
}

/** Marks them as used. A duplicate of this tab shares their ids, and may also have deleted them. */
function renewAttachments() {
  if (document.hidden || !ids.size) return;
  for (const attachment of ids.keys()) unwritten.add(attachment);
  saveTab();
}

document.addEventListener("visibilitychange", renewAttachments);
addEventListener("beforeunload", (event) => draftError.get() && event.preventDefault());
restore();
