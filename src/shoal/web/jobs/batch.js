// A batch of OpenAI-style requests: starting one from a file, and its card in the list of jobs.

import { useAction } from "../shared/actions.js";
import { Badge, Button, Dialog, Notice, Progress, Table } from "../shared/components.js";
import { counted, number } from "../shared/format.js";
import { call, get, saveAs } from "../shared/server.js";
import { html, useEffect, useState } from "../shared/ui.js";

const ENDED = ["completed", "failed", "cancelled"];
const FILES = { output: "results", error: "errors" };

/** Uploads a JSONL file of requests, and resolves to the new batch. */
export async function startBatch(file) {
  const body = new FormData();
  body.set("purpose", "batch");
  body.set("file", file);
  const { id } = await get("v1/files", { method: "POST", body });
  return get("dashboard/batches", { json: { input_file_id: id } });
}

/** `batch` is from /dashboard/batches. `onChange` is called once it has been cancelled or deleted. Key it by its id. */
export function BatchCard({ batch, onChange }) {
  const { id, status, model, created_at, errors, waiting, files, request_counts: { total, completed, failed } } = batch;
  const name = batch.metadata?.name || id;
  const [rows, setRows] = useState(null);
  const [isDeleting, setDeleting] = useState(false);
  const action = useAction((work) => work());
  useEffect(action.clear, [status]);
  const hasEnded = ENDED.includes(status);
  const [tone, outcome] = describe(batch);
  const when = new Date(created_at * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

  async function cancel() {
    await call(`v1/batches/${id}/cancel`, { method: "POST" });
    await onChange();
  }
  async function download(kind) {
    const response = await call(`v1/files/${batch[`${kind}_file_id`]}/content`);
    saveAs(await response.blob(), `${name.replace(/\.\w+$/, "")}-${FILES[kind]}.jsonl`);
  }
  const preview = async () => setRows(await get(`dashboard/batches/${id}/rows`));

  // Cancel is above the notices, which come and go, so that it never moves from under the pointer.
  return html`
    <article class="card stack batch-card" aria-label=${name}>
      <div>
        <div class="row"><h2>${name}</h2><${Badge} tone=${tone}>${outcome}<//></div>
        <p class="quiet">${["Batch", model, when].filter(Boolean).join(" · ")}</p>
      </div>
      ${total > 0 && html`
        <div class="stack tight">
          <${Progress} label="Rows done" done=${completed + failed} total=${total} />
          <div class="row">
            <p>${number(completed)} of ${counted(total, "row")} answered${failed > 0 && html`<span class="bad">, ${number(failed)} failed</span>`}</p>
            ${!hasEnded && html`<${Button} kind="small" icon="x" disabled=${status === "cancelling"} onClick=${() => action.run(cancel)}>Cancel<//>`}
          </div>
        </div>`}
      <${Notice} tone="warm">${waiting && `This batch is waiting: ${waiting}.`}<//>
      <${Notice}>${errors?.data.map((error) => error.message).join(" ")}<//>
      <${Causes} causes=${batch.causes} failed=${failed} />
      <${Notice}>${action.error}<//>
      ${hasEnded && html`
        <div class="row">
          <div class="buttons">
            ${files.length > 0 && html`<${Button} kind="small" onClick=${() => action.run(preview)}>View<//>`}
            ${files.map((kind) => html`
              <${Button} key=${kind} kind="small" icon="download" onClick=${() => action.run(() => download(kind))}>Download ${FILES[kind]}<//>`)}
          </div>
          <${Button} kind="small plain" icon="trash" label="Delete ${name}" onClick=${() => setDeleting(true)} />
        </div>`}
      ${rows && html`<${Preview} name=${name} rows=${rows} counts=${{ output: completed, error: failed }} onClose=${() => setRows(null)} />`}
      ${isDeleting && html`<${Deletion} id=${id} name=${name} onDeleted=${onChange} onClose=${() => setDeleting(false)} />`}
    </article>`;
}

/** A badge's tone and words. OpenAI's "completed" means only that no row is left, and "in_progress" may be waiting. */
function describe({ status, waiting, request_counts: { completed, failed } }) {
  if (status === "failed") return ["bad", "Failed"];
  if (status === "completed" && !completed) return ["bad", "Every row failed"];
  if (status === "completed") return failed ? ["warm", "Finished with failures"] : ["good", "Finished"];
  if (status === "cancelled") return ["", "Cancelled"];
  if (status === "cancelling") return ["", "Cancelling"];
  return waiting ? ["warm", "Waiting"] : ["accent", status === "validating" ? "Starting" : "Running"];
}

function Causes({ causes, failed }) {
  if (!causes.length) return null;
  const others = failed - causes.reduce((sum, { count }) => sum + count, 0);
  return html`
    <${Notice} tone="warm">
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

function Deletion({ id, name, onDeleted, onClose }) {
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
