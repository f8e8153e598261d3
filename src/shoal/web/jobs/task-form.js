// The form for a sheet job's task: the prompt, the labels and the model. Its buttons try the task on a few rows, or run it on all.

import { useAction } from "../shared/actions.js";
import { Button, Field, Notice } from "../shared/components.js";
import { counted } from "../shared/format.js";
import { html, link, useEffect, useRef, useState } from "../shared/ui.js";
import { Confirm, isRunning, rowsDone, start } from "./sheet.js";
import { changesTo, modelNames, taskOf } from "./task.js";

const TRIAL_ROWS = 10, MAX_TRIAL_ROWS = 1000;

/** Starts the job on the draft as its task, and returns the job. */
export async function startDraft(sheet, { draft, settle }, options) {
  const task = taskOf(draft);
  if (draft.hasLabels && !task.choices.length) throw new Error("Enter at least two labels, or choose “Free text”.");
  const started = await start(sheet, { task, ...options });
  settle(draft);
  return started;
}

export function TaskForm({ sheet, preview, form, state, onChange }) {
  const [{ table }, { draft, change }] = [preview, form];
  const task = taskOf(draft);
  const changed = changesTo(sheet, draft).kind;
  const [toConfirm, setToConfirm] = useState(null);
  const starting = useAction(async (options) => {
    setToConfirm(null);
    onChange(await startDraft(sheet, form, options));
    document.querySelector("#results h2")?.scrollIntoView({ block: "nearest" });
  });
  useEffect(starting.clear, [JSON.stringify(task), sheet.run, modelNames(state).join()]);

  const restart = changed === "other" || sheet.status === "failed";
  const trialRows = Math.min(TRIAL_ROWS, restart ? table.rows : sheet.progress.total - rowsDone(sheet));
  const isTrial = sheet.limit !== null && trialRows > 0;
  // Each button is [text, options for `start`]. The options are null if there is nothing to run.
  const [first, second] = restart
    ? [[`Try ${counted(trialRows, "row")}`, { restart, limit: trialRows }], [`Run all ${counted(table.rows, "row")}`, { restart }]]
    : changed === "longer" ? [["Continue with the higher limit", { limit: sheet.limit }]]
    : isTrial && rowsDone(sheet) + trialRows <= MAX_TRIAL_ROWS ? [[`Try ${trialRows} more`, { limit: rowsDone(sheet) + trialRows }]]
    : [["Try again", null]];
  const isBlocked = isRunning(sheet) || starting.isBusy || !preview.isCurrent;
  function submit(event) {
    event.preventDefault();
    const [, options] = event.submitter?.value === "second" ? second : first;
    if (isBlocked || !options) return;
    if (options.restart && sheet.progress.completed > TRIAL_ROWS) setToConfirm(options);
    else starting.run(options);
  }
  const bindTo = (name) => ({ value: draft[name], onInput: ({ target }) => change({ [name]: target.value }) });
  const names = modelNames(state);
  return html`
    <form id="task" class="card stack" aria-label="What to ask" onSubmit=${submit}>
      <${Prompt} table=${table} value=${draft.template} onInput=${(template) => change({ template })} />
      <fieldset class="stack tight">
        <legend>Answer</legend>
        <div class="buttons">
          ${[["One of my labels", true], ["Free text", false]].map(([text, hasLabels]) => html`
            <label class="option"><input type="radio" name="answer" checked=${draft.hasLabels === hasLabels} onChange=${() => change({ hasLabels })} />${text}</label>`)}
        </div>
      </fieldset>
      ${draft.hasLabels
        ? html`<${Field} label="Labels" hint="One on each line."><textarea rows="3" required placeholder=${"billing\ntechnical\ndelivery"} ...${bindTo("labels")} /><//>`
        : html`
          <div class="pair">
            <${Field} label="Max tokens"><input type="number" min="1" required ...${bindTo("maxTokens")} /><//>
            <${Field} label="Temperature"><input type="number" min="0" max="2" step="any" required ...${bindTo("temperature")} /><//>
          </div>`}
      ${draft.model
        ? html`
          <${Field} label="Model">
            <select ...${bindTo("model")}>
              ${[...new Set([...names, draft.model])].map((name) => html`
                <option key=${name} value=${name}>${name}${names.includes(name) ? "" : " (not on this server)"}</option>`)}
            </select>
          <//>`
        : html`<${Notice} tone="accent">This server has no model yet. <a href=${link("models")}>Get one</a>, and come back.<//>`}
      <details>
        <summary class="muted">System message${task.system ? " (set)" : ""}</summary>
        <textarea rows="3" aria-label="System message" placeholder="What every row shares, such as what each label means" ...${bindTo("system")} />
      </details>
      <${Notice}>${starting.error}<//>
      <div class="buttons">
        <${Button} type="submit" icon="flask-conical" kind=${changed === "same" ? "" : "primary"} aria-disabled=${isBlocked || !first[1]}>${first[0]}<//>
        ${second && html`<${Button} type="submit" value="second" aria-disabled=${isBlocked}>${second[0]}<//>`}
      </div>
      ${isRunning(sheet) ? changed !== "same" && html`<p class="muted">Pause the job to use these changes.</p>`
        : !first[1] ? html`<p class="muted">Change the prompt, the labels or the model to try again.</p>`
        : restart && sheet.progress.completed > 0 && html`<p class="muted">Trying or running again replaces the answers so far.</p>`}
    </form>
    ${toConfirm && html`
      <${Confirm} title="Start again?" action="Replace the answers" onConfirm=${() => starting.run(toConfirm)} onClose=${() => setToConfirm(null)}>
        <p>This replaces the ${counted(sheet.progress.completed, "answer")} so far. Download them first if you need them.</p>
      <//>`}`;
}

function Prompt({ table, value, onInput }) {
  const area = useRef();
  function insert(field) {
    const { selectionStart, selectionEnd } = area.current;
    area.current.setRangeText(`{${field}}`, selectionStart, selectionEnd, "end");
    area.current.focus();
    onInput(area.current.value);
  }
  const example = `Which team should handle this?\n{${table.fields.findLast(Boolean) ?? "column"}}`;
  return html`
    <div class="stack tight">
      <${Field} label="Prompt">
        <textarea ref=${area} rows="4" required placeholder=${example} value=${value} onInput=${({ target }) => onInput(target.value)} />
      <//>
      <div id="columns" class="buttons" role="group" aria-label="Insert a column">
        <span class="muted">Insert</span>
        ${table.columns.map((name, index) => name && html`
          <${Button} key=${index} kind="small" disabled=${!table.fields[index]} onClick=${() => insert(table.fields[index])}
            title=${table.fields[index] ? undefined : "A prompt can't name a column that is repeated, or has a brace or a quotation mark."}>${name}<//>`)}
      </div>
    </div>`;
}
