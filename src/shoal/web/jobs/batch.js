// A batch of OpenAI-style requests: starting one from a file, and its card in the list of jobs.

import { useAction } from "../shared/actions.js";
import { Badge, Button, Dialog, Notice, Progress, Table } from "../shared/components.js";
import { counted, dateTime, number } from "../shared/format.js";
import { call, callJson, saveAs } from "../shared/server.js";
import { html, useEffect, useState } from "../shared/ui.js";
import { Counts, describeEnd, shortfallInName } from "./sheet.js";

const FILE_LABELS = { output: "results", error: "errors" };

export const hasEnded = (batch) => ["completed", "failed", "cancelled"].includes(batch.status);

/** Uploads a JSONL file of requests, and resolves to the new batch. */
export async function startBatch(file) {
  const body = new FormData();
  body.set("purpose", "batch");
  body.set("file", file);
  const { id } = await callJson("v1/files", { method: "POST", body });
  return callJson("dashboard/batches", { json: { input_file_id: id } });
}

/** `batch` is an entry of /dashboard/batches. `onChange` is called after the batch is cancelled or deleted. */
export function BatchCard({ batch, onChange }) {
  const { id, status, model, created_at, errors, waiting, files, request_counts: { total, completed, failed } } = batch;
  const counts = { total, completed, failed, cut_off: batch.cut_off };
  const name = batch.metadata?.name || id;
  const [rows, setRows] = useState(null);
  const [isDeleting, setDeleting] = useState(false);
  const action = useAction((work) => work());
  useEffect(action.clear, [status]);
  const [tone, statusText] = describeStatus(batch);

  async function cancel() {
    await call(`v1/batches/${id}/cancel`, { method: "POST" });
    await onChange();
  }
  async function download(kind) {
    const response = await call(`v1/files/${batch[`${kind}_file_id`]}/content`);
    saveAs(await response.blob(), `${name.replace(/\.\w+$/, "")}-${FILE_LABELS[kind]}${kind === "output" ? shortfallInName(counts) : ""}.jsonl`);
  }
  const preview = async () => setRows(await callJson(`dashboard/batches/${id}/rows`));

  // Cancel is above the notices, so that it doesn't move when one appears or disappears.
  return html`
    <article class="card stack" aria-label=${name}>
      <div>
        <div class="row"><h2>${name}</h2><${Badge} tone=${tone}>${statusText}<//></div>
        <p class="muted">${["Batch", model, dateTime(created_at)].filter(Boolean).join(" · ")}</p>
      </div>
      ${total > 0 && html`
        <div class="stack tight">
          <${Progress} label="Rows done" done=${completed + failed} total=${total} />
          <div class="row">
            <${Counts} ...${counts} />
            ${!hasEnded(batch) && html`<${Button} kind="small" icon="x" disabled=${status === "cancelling"} onClick=${() => action.run(cancel)}>Cancel<//>`}
          </div>
        </div>`}
      <${Notice} tone="warning">${waiting && `This batch is waiting: ${waiting}.`}<//>
      <${Notice}>${errors?.data.map((error) => error.message).join(" ")}<//>
      <${Causes} causes=${batch.causes} failed=${failed} />
      <${Notice}>${action.error}<//>
      ${hasEnded(batch) && html`
        <div class="row">
          <div class="buttons">
            ${files.length > 0 && html`<${Button} kind="small" onClick=${() => action.run(preview)}>View<//>`}
            ${files.map((kind) => html`
              <${Button} key=${kind} kind="small" icon="download" onClick=${() => action.run(() => download(kind))}>Download ${FILE_LABELS[kind]}<//>`)}
          </div>
          <${Button} kind="small plain" icon="trash" label="Delete ${name}" onClick=${() => setDeleting(true)} />
        </div>`}
      ${rows && html`<${Preview} name=${name} rows=${rows} counts=${{ output: completed, error: failed }} onClose=${() => setRows(null)} />`}
      ${isDeleting && html`<${DeleteDialog} id=${id} name=${name} onDeleted=${onChange} onClose=${() => setDeleting(false)} />`}
    </article>`;
}

/** The tone and text of the batch's badge. OpenAI's "completed" means only that no row is left, and "in_progress" may be waiting. */
function describeStatus({ status, waiting, request_counts, cut_off }) {
  if (status === "failed") return ["bad", "Failed"];
  if (status === "completed") return describeEnd({ ...request_counts, cut_off });
  if (status === "cancelled") return ["", "Cancelled"];
  if (status === "cancelling") return ["", "Cancelling"];
  return waiting ? ["warning", "Waiting"] : ["accent", status === "validating" ? "Starting" : "Running"];
}

/** The commonest causes of failed rows, each with the first line that it affected. */
function Causes({ causes, failed }) {
  if (!causes.length) return null;
  const others = failed - causes.reduce((sum, { count }) => sum + count, 0);
  return html`
    <${Notice} tone="warning">
      <div class="stack tight">
        ${causes.map(({ message, line, count }) => html`
          <p><strong>Line ${line}${count > 1 && ` and ${number(count - 1)} more`}:</strong> ${message}</p>`)}
        ${others > 0 && html`<p>${counted(others, "row")} failed for other reasons.</p>`}
      </div>
    <//>`;
}

const Preview = ({ name, rows, counts, onClose }) => html`
  <${Dialog} title=${name} onClose=${onClose}>
    ${[["error", "Errors", "Cause"], ["output", "Results", "Answer"]].map(([kind, title, column]) => rows[kind].length > 0 && html`
      <div class="stack tight">
        <h3>${title}${rows[kind].length < counts[kind] && `: the first ${rows[kind].length} of ${number(counts[kind])}`}</h3>
        <${Table} label=${title} columns=${["custom_id", column]} rows=${rows[kind].map(({ id, text }) => [id ?? "none", text])} />
      </div>`)}
  <//>`;

function DeleteDialog({ id, name, onDeleted, onClose }) {
  const remove = useAction(async () => {
    await call(`dashboard/batches/${id}`, { method: "DELETE" });
    await onDeleted();
    onClose();
  });
  return html`
    <${Dialog} title="Delete ${name}?" onClose=${onClose}>
      <p>Its results, its errors and the uploaded file are deleted from the server. This can't be undone.</p>
      <${Notice}>${remove.error}<//>
      <div class="buttons">
        <${Button} kind="danger" icon="trash" disabled=${remove.isBusy} onClick=${remove.run}>Delete<//>
        <${Button} autofocus onClick=${onClose}>Keep<//>
      </div>
    <//>`;
}
