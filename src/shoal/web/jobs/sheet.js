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

export async function download(sheet, suffix) {
  const { id, name, task, progress } = sheet;
  const blob = await (await call(`${sheetPath(id)}/output${suffix}`)).blob();
  saveAs(blob, `${name.replace(/\.[^.]*$/, "")}-${task.choices.length ? "labelled" : "answered"}${shortfallInName(progress)}${suffix}`);
}

/** For the name of a download, so that one with missing or cut-off answers says so. */
export const shortfallInName = ({ total, completed, cut_off }) =>
  `${completed < total ? `-${completed}-of-${total}-rows` : ""}${cut_off ? `-${cut_off}-cut-off` : ""}`;

export const rowsDone = ({ progress }) => progress.completed + progress.failed;
/** Rows that are still to run. A cut-off answer that a higher limit will finish is both done and left. */
export const rowsLeft = (sheet) => sheet.progress.total - rowsDone(sheet) + sheet.progress.to_finish;
export const isRunning = (sheet) => sheet.status === "running";

/** The tone and text of the job's badge. A job with a `limit` is a trial of its first rows. */
function describeStatus(sheet) {
  const { status, waiting, limit, progress } = sheet;
  if (status === "draft") return ["", "Not started"];
  if (status === "failed") return ["bad", "Stopped"];
  if (status === "running") return waiting ? ["warning", "Waiting"] : ["accent", limit ? "Trying" : "Running"];
  if (rowsLeft(sheet)) return status === "paused" ? ["warning", "Paused"] : ["accent", "Tried"];
  return describeEnd(progress);
}

/** The badge of a job of either kind that has no rows left. */
export function describeEnd({ completed, failed, cut_off }) {
  if (!completed) return ["bad", "Every row failed"];
  if (failed) return ["warning", "Finished with failures"];
  return cut_off ? ["warning", "Finished with cut-off answers"] : ["good", "Finished"];
}

export const Counts = ({ total, completed, failed, cut_off, to_finish }) => html`
  <p class="counts">
    ${number(completed)} of ${counted(total, "row")} answered${cut_off > 0 && `, ${number(cut_off)} cut off`}${to_finish > 0 && ` (${number(to_finish)} still to finish)`}
    ${failed > 0 && html`<span class="bad">, ${number(failed)} failed</span>`}
  </p>`;

export function StatusBadge({ sheet }) {
  const [tone, text] = describeStatus(sheet);
  return html`<${Badge} tone=${tone}>${text}<//>`;
}

export function SheetProgress({ sheet }) {
  const { total, seconds_left } = sheet.progress;
  const time = seconds_left !== null && rowsLeft(sheet) > 0 && duration(Math.max(1, Math.round(seconds_left)));
  return html`
    <div class="stack tight">
      <${Progress} label="Rows done" done=${total - rowsLeft(sheet)} total=${total} />
      <div class="row wrap progress-text">
        <${Counts} ...${sheet.progress} />
        ${time ? html`<p class="muted">The rest ${isRunning(sheet) && !sheet.limit ? "will" : "would"} take about ${time}</p>`
          : rowsLeft(sheet) > 0 && html`<p class="muted">No estimate yet</p>`}
      </div>
    </div>`;
}

/** Place these below the Pause button, so that it doesn't move when one appears or disappears. */
export const SheetNotices = ({ sheet }) => html`
  <${Notice} tone="warning">${sheet.waiting && `This job is waiting: ${sheet.waiting}.`}<//>
  <${Notice}>${sheet.error}<//>`;

/**
 * One button for both, so that it keeps the focus. It ignores a double click's second click.
 * `runAction` runs the request that pauses, and `onResume` gets the options for `start`.
 */
export function PauseOrResume({ sheet, runAction, onResume, kind = "" }) {
  if (!isRunning(sheet) && (!sheet.task || !rowsLeft(sheet))) return null;
  const [icon, text, act] = isRunning(sheet) ? ["pause", "Pause", () => runAction(() => pause(sheet))]
    : sheet.status === "done" ? ["play", `Run the other ${counted(rowsLeft(sheet), "row")}`, () => onResume({})]
    : ["play", "Resume", () => onResume({ limit: sheet.limit })];
  return html`<${Button} icon=${icon} kind=${isRunning(sheet) ? kind.replace("primary", "") : kind} onClick=${({ detail }) => detail < 2 && act()}>${text}<//>`;
}

/** Asks what to run when the form differs from the job's task. `changes` is from `changesTo`, and `action` names `onChanged`. */
export const WhichTask = ({ sheet, changes, action, onChanged, onUnchanged, onClose }) => html`
  <${Dialog} title="Use your changes?" onClose=${onClose}>
    <p>You have changed ${changes.names} since this job last ran.</p>
    <p>${changes.kind === "longer" ? "With your changes, the answers so far are kept, and any that are cut off are finished."
      : `With your changes, the job starts again, which replaces the ${counted(sheet.progress.completed, "answer")} so far.`}</p>
    <div class="buttons">
      <${Button} kind="primary" onClick=${() => (onClose(), onChanged())}>${action}<//>
      <${Button} onClick=${() => (onClose(), onUnchanged())}>Continue without them<//>
      <${Button} autofocus onClick=${onClose}>Cancel<//>
    </div>
  <//>`;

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
