// The routes of sheets' jobs.

import { useAction } from "../shared/actions.js";
import { Badge, Button, Dialog, Notice, Progress } from "../shared/components.js";
import { counted, duration, number } from "../shared/format.js";
import { call, get, saveAs } from "../shared/server.js";
import { html, useState } from "../shared/ui.js";

export const SHEET_TYPES = ".csv,.tsv,.tab,.txt,.xlsx,.xlsm";
const MAX_BYTES = 50e6;

export const sheetPath = (id) => `dashboard/sheets/${encodeURIComponent(id)}`;

function send(file, path, method) {
  // The server would refuse it too, but a browser may take an early refusal for a broken connection.
  if (file.size > MAX_BYTES) throw new Error(`${file.name} is over ${MAX_BYTES / 1e6} MB; split it, or use \`shoal batch\``);
  return get(`${path}?${new URLSearchParams({ name: file.name })}`, { method, body: file });
}

export const upload = (file) => send(file, "dashboard/sheets", "POST");
export const replaceFile = ({ id }, file) => send(file, `${sheetPath(id)}/file`, "PUT");
export const start = ({ id, task }, options) => get(`${sheetPath(id)}/start`, { json: { task, ...options } });
const pause = ({ id }) => get(`${sheetPath(id)}/pause`, { method: "POST" });
const remove = ({ id }) => call(sheetPath(id), { method: "DELETE" });

export async function download({ id, name, task }, suffix) {
  const blob = await (await call(`${sheetPath(id)}/output${suffix}`)).blob();
  saveAs(blob, `${name.replace(/\.[^.]*$/, "")}-${task.choices.length ? "labelled" : "answered"}${suffix}`);
}

// How far a sheet's job has come, as the list and its own page both show it.

export const rowsDone = ({ progress }) => progress.completed + progress.failed;
export const rowsLeft = (sheet) => sheet.progress.total - rowsDone(sheet);
export const isRunning = (sheet) => sheet.status === "running";

function stage(sheet) {
  const { status, waiting, limit, progress } = sheet;
  if (status === "draft") return ["", "Not started"];
  if (status === "failed") return ["bad", "Stopped"];
  if (status === "running") return waiting ? ["warm", "Waiting"] : ["accent", limit ? "Trying" : "Running"];
  if (rowsLeft(sheet)) return status === "paused" ? ["warm", "Paused"] : ["accent", "Tried"];
  if (!progress.completed) return ["bad", "Every row failed"];
  return progress.failed ? ["warm", "Finished with failures"] : ["good", "Finished"];
}

export function Stage({ sheet }) {
  const [tone, text] = stage(sheet);
  return html`<${Badge} tone=${tone}>${text}<//>`;
}

export function Standing({ sheet }) {
  const { total, completed, failed, seconds_left } = sheet.progress;
  const time = seconds_left !== null && rowsLeft(sheet) > 0 && duration(Math.max(1, Math.round(seconds_left)));
  return html`
    <div class="stack tight">
      <${Progress} label="Rows done" done=${rowsDone(sheet)} total=${total} />
      <div class="row wrap standing">
        <p class="counts">${number(completed)} of ${counted(total, "row")} answered${failed > 0 && html`<span class="bad">, ${number(failed)} failed</span>`}</p>
        ${time ? html`<p class="quiet">The rest ${isRunning(sheet) && !sheet.limit ? "will" : "would"} take about ${time}</p>`
          : rowsLeft(sheet) > 0 && html`<p class="quiet">No estimate yet</p>`}
      </div>
    </div>`;
}

/** These come and go, so they belong under Pause, which must not move from under the pointer. */
export const Notices = ({ sheet }) => html`
  <${Notice} tone="warm">${sheet.waiting && `This job is waiting: ${sheet.waiting}.`}<//>
  <${Notice}>${sheet.error}<//>`;

/** One button, so that it keeps the focus. `act` runs a call that gives the changed sheet. */
export function PauseOrGo({ sheet, act, kind = "" }) {
  if (!isRunning(sheet) && (!sheet.task || !rowsLeft(sheet))) return null;
  const [icon, text, work] = isRunning(sheet) ? ["pause", "Pause", () => pause(sheet)]
    : sheet.status === "done" ? ["play", `Run the other ${counted(rowsLeft(sheet), "row")}`, () => start(sheet)]
    : ["play", "Resume", () => start(sheet, { limit: sheet.limit })];
  return html`<${Button} icon=${icon} kind=${isRunning(sheet) ? kind.replace("primary", "") : kind} onClick=${({ detail }) => detail < 2 && act(work)}>${text}<//>`;
}

export const Confirm = ({ title, action, onConfirm, onClose, children }) => html`
  <${Dialog} title=${title} onClose=${onClose}>
    ${children}
    <div class="buttons">
      <${Button} kind="danger" onClick=${onConfirm}>${action}<//>
      <${Button} autofocus onClick=${onClose}>Keep them<//>
    </div>
  <//>`;

export function DeleteSheet({ sheet, kind, onDeleted }) {
  const [isAsking, ask] = useState(false);
  const deleting = useAction(async () => {
    await remove(sheet);
    await onDeleted();
  });
  return html`
    <${Button} kind=${kind} icon="trash" label="Delete ${sheet.name}" onClick=${() => (deleting.clear(), ask(true))} />
    ${isAsking && html`
      <${Confirm} title="Delete this job?" action="Delete" onConfirm=${deleting.run} onClose=${() => ask(false)}>
        <p>The server's copy of ${sheet.name} and its answers will be gone for good.</p>
        <${Notice}>${deleting.error}<//>
      <//>`}`;
}
