// A sheet job's task says how its file is read and what each row is asked. The server has the one record of it, `sheet.task`.
// A tab keeps only the edits that the user has made to it, and drops them once a run has taken them.

import { useState } from "../shared/ui.js";

const READING = ["sheet", "header_row", "separator", "encoding"];

/** The part of a task or a draft that says how the file is read. A null is left to the server to find. */
export const readingOf = (values) => Object.fromEntries(READING.map((name) => [name, values?.[name] ?? null]));

const editsKey = (sheet) => `shoal.1.sheet.${sheet.id}`;
const storedEdits = (sheet) => JSON.parse(sessionStorage.getItem(editsKey(sheet))) ?? {};

/** What the form shows: the job's task with the user's edits. */
const draftOf = ({ task }, edits) => ({
  ...readingOf(task),
  model: task?.model ?? "",
  template: task?.template ?? "",
  system: task?.system ?? "",
  hasLabels: !task || task.choices.length > 0,
  labels: task?.choices.join("\n") ?? "",
  maxTokens: task?.max_tokens ?? 256,
  temperature: task?.temperature ?? 0,
  ...edits,
});

export const storedDraft = (sheet) => draftOf(sheet, storedEdits(sheet));

/** The names of the server's models, the loaded ones first. Loaded embedding models are left out. */
export function modelNames({ models, catalog }) {
  const names = new Set([...models, ...catalog].map((model) => model.name));
  return [...names].filter((name) => !models.some((model) => model.name === name && model.embeds));
}

/** Returns `{draft, change, settle}`. `settle(draft)` drops the edits that a run has taken, and keeps any made since. */
export function useDraft(sheet, state, firstWorksheet) {
  const [edits, setEdits] = useState(() => storedEdits(sheet));
  const draft = draftOf(sheet, edits);
  draft.model ||= modelNames(state)[0] ?? "";
  draft.sheet ??= firstWorksheet;
  function update(next) {
    sessionStorage.setItem(editsKey(sheet), JSON.stringify(next));
    setEdits(next);
  }
  // The fields of the other kind of answer are in no task, so they stay as they were typed.
  const isUnused = (name, { hasLabels }) => (hasLabels ? ["maxTokens", "temperature"] : ["labels"]).includes(name);
  return {
    draft,
    change: (values) => update({ ...storedEdits(sheet), ...values }),
    settle: (sent) => update(Object.fromEntries(Object.entries(storedEdits(sheet)).filter(([name, value]) => value !== sent[name] || isUnused(name, sent)))),
  };
}

/** Labels are typed one on each line, or all on one line with commas between them. */
function labelsOf({ labels }) {
  const text = labels.trim();
  return text.split(text.includes("\n") ? "\n" : ",").map((label) => label.trim()).filter(Boolean);
}

export const taskOf = (draft) => ({
  ...readingOf(draft),
  model: draft.model,
  template: draft.template,
  system: draft.system.trim() ? draft.system : null,
  choices: draft.hasLabels ? labelsOf(draft) : [],
  max_tokens: draft.hasLabels ? null : Number(draft.maxTokens),
  temperature: draft.hasLabels ? null : Number(draft.temperature),
});

const NAMES = {
  sheet: "the sheet", header_row: "the header line", separator: "the separator", encoding: "the encoding", model: "the model",
  template: "the prompt", system: "the system message", choices: "the labels", max_tokens: "the length limit", temperature: "the temperature",
};

/**
 * How a draft differs from the job's task: by default, the draft that this tab has stored. `names` are the changes in words.
 * `kind` is "same", "longer" or "other". "longer" means that only `max_tokens` rose, so the answers so far can be kept.
 */
export function changesTo(sheet, draft = storedDraft(sheet)) {
  const [before, task] = [taskOf(draftOf(sheet, {})), taskOf(draft)];
  const keys = Object.keys(task).filter((key) => JSON.stringify(task[key]) !== JSON.stringify(before[key]));
  const isLonger = keys.join() === "max_tokens" && task.max_tokens > before.max_tokens;
  return {
    kind: !sheet.task ? "other" : !keys.length ? "same" : isLonger ? "longer" : "other",
    names: new Intl.ListFormat("en-GB").format(keys.map((key) => NAMES[key])),
  };
}
