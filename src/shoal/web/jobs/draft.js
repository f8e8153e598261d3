// The form's values as they are typed, which last as long as the tab, and the task that they make.

import { useState } from "../shared/ui.js";

const fromTask = (task) => ({
  model: task?.model ?? "",
  template: task?.template ?? "",
  sheet: task?.sheet ?? null,
  system: task?.system ?? "",
  hasLabels: !task || task.choices.length > 0,
  labels: task?.choices.join("\n") ?? "",
  maxTokens: task?.max_tokens ?? 256,
  temperature: task?.temperature ?? 0,
});

/** The models that may write, the loaded ones first. */
export function modelNames({ models, catalog }) {
  const names = new Set([...models, ...catalog].map((model) => model.name));
  return [...names].filter((name) => !models.some((model) => model.name === name && model.embeds));
}

export function useDraft(sheet, state) {
  const key = `shoal.1.sheet.${sheet.id}`;
  const [typed, setTyped] = useState(() => JSON.parse(sessionStorage.getItem(key)) ?? {});
  const draft = { ...fromTask(sheet.task), ...typed };
  draft.model ||= modelNames(state)[0] ?? "";
  function change(values) {
    setTyped((now) => {
      const next = { ...now, ...values };
      sessionStorage.setItem(key, JSON.stringify(next));
      return next;
    });
  }
  return [draft, change];
}

/** A label on each line, or all on one line with commas between them. */
export function labelsOf({ labels }) {
  const text = labels.trim();
  return text.split(text.includes("\n") ? "\n" : ",").map((label) => label.trim()).filter(Boolean);
}

export const taskOf = (draft, table) => ({
  model: draft.model,
  template: draft.template,
  sheet: table.sheet,
  system: draft.system.trim() ? draft.system : null,
  choices: draft.hasLabels ? labelsOf(draft) : [],
  max_tokens: draft.hasLabels ? null : Number(draft.maxTokens),
  temperature: draft.hasLabels ? null : Number(draft.temperature),
});

/** "same"; "longer" if only the limit on an answer's length is raised, which keeps the answers; or "other". */
export function difference(before, task) {
  const changed = Object.keys(task).filter((key) => JSON.stringify(task[key]) !== JSON.stringify(before?.[key]));
  return !changed.length ? "same" : changed.join() === "max_tokens" && task.max_tokens > before.max_tokens ? "longer" : "other";
}
