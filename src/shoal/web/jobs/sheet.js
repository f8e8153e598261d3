// A sheet job answers each row of an uploaded table. Its routes are here, with the components that its card and its page share.

import { useAction } from "../shared/actions.js";
import { Badge, Button, Dialog, Notice, Progress } from "../shared/components.js";
import { counted, duration, number } from "../shared/format.js";
import { call, callJson, saveAs } from "../shared/server.js";
import { html, useState } from "../shared/ui.js";

export const SHEET_TYPES = ".csv,.tsv,.tab,.txt,.xlsx,.xlsm";
const MAX_BYTES = 50e6;

export const sheetPath = (id) => `dashboard/sheets/${encodeURIComponent(id)}`;

function sendFile(file, path, method) {
  // The server checks the size too, but a browser may report a response that interrupts an upload as a broken connection.
  if (file.size > MAX_BYTES) throw new Error(`${file.name} is over ${MAX_BYTES / 1e6} MB; split it, or use \`shoal batch\``);
  return callJson(`${path}?${new URLSearchParams({ name: file.name })}`, { method, body: file });
}

export const upload = (file) => sendFile(file, "dashboard/sheets", "POST");
export const replaceFile = ({ id }, file) => sendFile(file, `${sheetPath(id)}/file`, "PUT");
export const start = ({ id, task }, options) => callJson(`${sheetPath(id)}/start`, { json: { task, ...options } });
const pause = ({ id }) => callJson(`${sheetPath(id)}/pause`, { method: "POST" });
const remove = ({ id }) => call(sheetPath(id), { method: "DELETE" });

export async function download({ id, name, task }, suffix) {
  const blob = await (await call(`${sheetPath(id)}/output${suffix}`)).blob();
  saveAs(blob, `${name.replace(/\.[^.]*$/, "")}-${task.choices.length ? "labelled" : "answered"}${suffix}`);
}

export const rowsDone = ({ progress }) => progress.completed + progress.failed;
export const rowsLeft = (sheet) => sheet.progress.total - rowsDone(sheet);
export const isRunning = (sheet) => sheet.status === "running";

/** The tone and text of the job's badge. A job with a `limit` is a trial of its first rows. */
function describeStatus(sheet) {
  const { status, waiting, limit, progress } = sheet;
  if (status === "draft") return ["", "Not started"];
  if (status === "failed") return ["bad", "Stopped"];
  if (status === "running") return waiting ? ["warning", "Waiting"] : ["accent", limit ? "Trying" : "Running"];
  if (rowsLeft(sheet)) return status === "paused" ? ["warning", "Paused"] : ["accent", "Tried"];
  if (!progress.completed) return ["bad", "Every row failed"];
  return progress.failed ? ["warning", "Finished with failures"] : ["good", "Finished"];
}

export function StatusBadge({ sheet }) {
  const [tone, text] = describeStatus(sheet);
  return html`<${Badge} tone=${tone}>${text}<//>`;
}

export function SheetProgress({ sheet }) {
  const { total, completed, failed, seconds_left } = sheet.progress;
  const time = seconds_left !== null && rowsLeft(sheet) > 0 && duration(Math.max(1, Math.round(seconds_left)));
  return html`
    <div class="stack tight">
      <${Progress} label="Rows done" done=${rowsDone(sheet)} total=${total} />
      <div class="row wrap progress-text">
        <p class="counts">${number(completed)} of ${counted(total, "row")} answered${failed > 0 && html`<span class="bad">, ${number(failed)} failed</span>`}</p>
        ${time ? html`<p class="muted">The rest ${isRunning(sheet) && !sheet.limit ? "will" : "would"} take about ${time}</p>`
          : rowsLeft(sheet) > 0 && html`<p class="muted">No estimate yet</p>`}
      </div>
    </div>`;
}

/** Place these below the Pause button, so that it doesn't move when one appears or disappears. */
export const SheetNotices = ({ sheet }) => html`
  <${Notice} tone="warning">${sheet.waiting && `This job is waiting: ${sheet.waiting}.`}<//>
  <${Notice}>${sheet.error}<//>`;

/** One button for both, so that it keeps the focus. It ignores a double click's second click. `runAction` runs its request. */
export function PauseOrResume({ sheet, runAction, kind = "" }) {
  if (!isRunning(sheet) && (!sheet.task || !rowsLeft(sheet))) return null;
  const [icon, text, work] = isRunning(sheet) ? ["pause", "Pause", () => pause(sheet)]
    : sheet.status === "done" ? ["play", `Run the other ${counted(rowsLeft(sheet), "row")}`, () => start(sheet)]
    : ["play", "Resume", () => start(sheet, { limit: sheet.limit })];
  return html`<${Button} icon=${icon} kind=${isRunning(sheet) ? kind.replace("primary", "") : kind} onClick=${({ detail }) => detail < 2 && runAction(work)}>${text}<//>`;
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
  const [isConfirming, setConfirming] = useState(false);
  const deleting = useAction(async () => {
    await remove(sheet);
    await onDeleted();
  });
  return html`
    <${Button} kind=${kind} icon="trash" label="Delete ${sheet.name}" onClick=${() => (deleting.clear(), setConfirming(true))} />
    ${isConfirming && html`
      <${Confirm} title="Delete this job?" action="Delete" onConfirm=${deleting.run} onClose=${() => setConfirming(false)}>
        <p>The server's copy of ${sheet.name} and its answers will be deleted permanently.</p>
        <${Notice}>${deleting.error}<//>
      <//>`}`;
}
