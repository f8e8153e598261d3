// One sheet: its first rows, the form that says what to ask of each, and the results.

import { get } from "../shared/api.js";
import { Button, Notice, Page, Table } from "../shared/components.js";
import { counted } from "../shared/format.js";
import { link } from "../shared/route.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "../shared/ui.js";
import { useDraft } from "./draft.js";
import { usePolled } from "./polled.js";
import { Results } from "./results.js";
import { sheetPath } from "./sheet-api.js";
import { DeleteSheet, isRunning } from "./status.js";
import { TaskForm } from "./task-form.js";

export function SheetPage({ id, state, isActive }) {
  const known = useRef({}); // the tables, which change only between runs
  async function load() {
    const sheet = await get(sheetPath(id));
    if (known.current.run !== sheet.run) known.current = { run: sheet.run, tables: (await get(`${sheetPath(id)}/tables`)).data };
    return sheet;
  }
  // After a pause, the last rows may still be on their way to the record.
  const last = useRef();
  function isMoving(sheet) {
    const wasRunning = last.current;
    return (last.current = isRunning(sheet)) || wasRunning;
  }
  const { value: sheet, error, set } = usePolled(load, { state, isActive, isMoving });
  const root = useRef();
  useLayoutEffect(() => Object.assign(root.current.querySelector("h1"), { tabIndex: -1 }).focus(), []);
  const actions = html`
    <div class="buttons">
      <${Button} icon="arrow-left" href=${link("jobs")}>All jobs<//>
      ${sheet && !error && html`<${DeleteSheet} sheet=${sheet} onDeleted=${() => location.replace(link("jobs"))} />`}
    </div>`;
  return html`
    <div class="jobs-page" ref=${root}>
      <${Page} title=${sheet?.name ?? "Job"} actions=${actions}>
        <${Notice}>${error}<//>
        ${sheet && !error && html`<${Workspace} sheet=${sheet} tables=${known.current.tables} state=${state} onChange=${set} />`}
      <//>
    </div>`;
}

function Workspace({ sheet, tables, state, onChange }) {
  const [draft, change] = useDraft(sheet, state);
  const table = tables.find((each) => each.sheet === draft.sheet) ?? tables[0];
  return html`
    <div id="sheet">
      <${FirstRows} tables=${tables} table=${table} hasStarted=${Boolean(sheet.task)} onSheet=${(name) => change({ sheet: name })} />
      <${TaskForm} sheet=${sheet} table=${table} draft=${draft} change=${change} state=${state} onChange=${onChange} />
      <${Results} sheet=${sheet} onChange=${onChange} />
    </div>`;
}

function FirstRows({ tables, table, hasStarted, onSheet }) {
  const [isOpen, setOpen] = useState(!hasStarted);
  useEffect(() => setOpen(!hasStarted), [hasStarted]);
  return html`
    <details id="first-rows" class="card" open=${isOpen} onToggle=${({ target }) => setOpen(target.open)}>
      <summary>
        <strong>${table.sheet ?? "Your sheet"}</strong> <span class="quiet">${counted(table.rows, "row")}, ${counted(table.columns.length, "column")}</span>
      </summary>
      <div class="stack">
        ${tables.length > 1 && html`
          <div class="buttons" role="group" aria-label="Sheet">
            ${tables.map((each) => html`
              <${Button} key=${each.sheet} kind="small" aria-pressed=${each === table} onClick=${() => onSheet(each.sheet)}>${each.sheet}<//>`)}
          </div>`}
        <${Table} label="First rows" columns=${table.columns.map((name) => name || "(no name)")} rows=${table.first_rows} />
      </div>
    </details>`;
}
