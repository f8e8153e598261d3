// One sheet: its first rows, the form that says what to ask of each, and the results.

import { useAction } from "../shared/actions.js";
import { Badge, Button, Empty, Notice, Page, Table } from "../shared/components.js";
import { counted, number, percent } from "../shared/format.js";
import { get, usePolled } from "../shared/server.js";
import { html, link, useEffect, useLayoutEffect, useRef, useState } from "../shared/ui.js";
import { DeleteSheet, download, isRunning, Notices, PauseOrGo, replaceFile, rowsDone, rowsLeft, SHEET_TYPES, sheetPath, Stage, Standing, start } from "./sheet.js";
import { TaskForm, useDraft } from "./task-form.js";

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

// A sheet's progress, its labels' shares, and its rows to look through.

const PAGE_SIZE = 20;

function Results({ sheet, onChange }) {
  const action = useAction(async (work) => {
    const changed = await work();
    if (changed) onChange(changed);
  });
  useEffect(action.clear, [sheet.run]);
  const [label, setLabel] = useState(null);
  const { labels, completed } = sheet.progress;
  const chosen = label !== null && Object.hasOwn(labels, label) ? label : null;
  const canRead = !isRunning(sheet) && rowsDone(sheet) > 0;
  if (!sheet.task) {
    return html`
      <section id="results" class="card">
        <${Empty} icon="flask-conical" title="Try a few rows first">
          <p>Their answers will appear here, with an estimate of the time for the rest.</p>
        <//>
      </section>`;
  }
  return html`
    <section id="results" class="card stack" aria-label="Results">
      <div class="row"><h2>Results</h2><span role="status"><${Stage} sheet=${sheet} /></span></div>
      <${Standing} sheet=${sheet} />
      <div class="buttons">
        <${PauseOrGo} kind="primary" sheet=${sheet} act=${action.run} />
        ${canRead && [sheet.suffix, sheet.suffix === ".csv" ? ".xlsx" : ".csv"].map((suffix, index) => html`
          <${Button} key=${suffix} icon="download" kind=${index || rowsLeft(sheet) ? "" : "primary"} aria-disabled=${action.isBusy}
            onClick=${() => action.isBusy || action.run(() => download(sheet, suffix))}>Download ${suffix === ".csv" ? "CSV" : "xlsx"}<//>`)}
      </div>
      <${Notices} sheet=${sheet} />
      <${Notice}>${action.error}<//>
      ${completed > 0 && sheet.task.choices.length > 0 && html`
        <div id="shares" role="group" aria-label="Show one label">
          ${sheet.task.choices.map((name) => html`
            <button key=${name} type="button" aria-pressed=${name === chosen} disabled=${!canRead} onClick=${() => setLabel(name === chosen ? null : name)}>
              <span>${name}</span>
              <span class="bar"><i style=${{ width: percent(labels[name] / completed) }} /></span>
              <span class="quiet">${number(labels[name])} · ${percent(labels[name] / completed)}</span>
            </button>`)}
        </div>`}
      ${canRead
        ? html`<${Rows} sheet=${sheet} label=${chosen} act=${action.run} />`
        : isRunning(sheet) && !sheet.limit && html`<p class="quiet">The job goes on if you close this page. Pause it to look through the rows so far.</p>`}
    </section>`;
}

function Rows({ sheet, label, act }) {
  const { completed, failed, cut_off } = sheet.progress;
  const hasLabels = sheet.task.choices.length > 0;
  const selections = [
    ["all", "In order", true],
    ["doubtful", "Least confident", hasLabels && completed],
    ["failed", `Failed (${number(failed)})`, failed],
    ["cut_off", `Cut off (${number(cut_off)})`, cut_off],
  ].filter(([, , exists]) => exists);
  const [asked, setAsked] = useState({ which: "all", offset: 0 });
  const which = selections.some(([name]) => name === asked.which) ? asked.which : "all";
  const only = which === "failed" ? null : label;
  const offset = asked.which === which && asked.only === only ? asked.offset : 0;
  const show = (which, offset) => setAsked({ which, offset, only });

  const [page, setPage] = useState();
  const loading = useAction(async (signal) => {
    const query = new URLSearchParams({ which, offset, limit: PAGE_SIZE, ...(only !== null && { label: only }) });
    setPage({ ...(await get(`${sheetPath(sheet.id)}/rows?${query}`, { signal })), which, offset });
  });
  useEffect(() => {
    const request = new AbortController();
    loading.run(request.signal);
    return () => request.abort();
  }, [which, only, offset, sheet.run, completed, failed]);

  const answer = (row) => (row.error ? html`<span class="bad">${row.error}</span>`
    : hasLabels ? html`<span class="label">${row.output}</span>`
    : html`<div class="cell">${row.output} ${row.cut_off && html`<${Badge} tone="warm">cut off<//>`}</div>`);
  const added = page?.which === "failed" ? ["Cause"] : hasLabels ? ["Label", "Confidence"] : ["Answer"];
  const cells = (row) => [
    row.line,
    ...row.cells.map((text) => html`<div class="cell">${text}</div>`),
    answer(row),
    ...(added.includes("Confidence") ? [row.confidence === null ? "" : percent(row.confidence)] : []),
  ];
  return html`
    <div class="buttons" role="group" aria-label="Rows to show">
      ${selections.map(([name, text]) => html`<${Button} key=${name} kind="small" aria-pressed=${name === which} onClick=${() => show(name, 0)}>${text}<//>`)}
    </div>
    ${which === "doubtful" && html`<p class="quiet">Confidence ranks the rows by doubt. It is not the chance that a label is right.</p>`}
    ${which === "cut_off" && html`<p class="quiet">To finish these, raise “Most tokens”. The other answers are kept.</p>`}
    ${which === "failed" && html`<${Retry} sheet=${sheet} act=${act} />`}
    <${Notice}>${loading.error}<//>
    ${page && html`
      <${Table} label="Answers" columns=${["Line", ...page.columns, ...added]}
        rows=${page.rows.map(cells)} numeric=${[0, page.columns.length + 2]} />
      ${page.count === 0 && html`<p class="quiet">No row has this label.</p>`}
      ${page.count > PAGE_SIZE && html`
        <nav class="row" aria-label="Pages of rows">
          <${Button} kind="small" icon="chevron-left" label="Previous rows" aria-disabled=${offset === 0} onClick=${() => show(which, Math.max(0, offset - PAGE_SIZE))} />
          <span class="quiet">${number(page.offset + 1)}–${number(page.offset + page.rows.length)} of ${number(page.count)}</span>
          <${Button} kind="small" icon="chevron-right" label="Next rows" aria-disabled=${offset + PAGE_SIZE >= page.count}
            onClick=${() => offset + PAGE_SIZE < page.count && show(which, offset + PAGE_SIZE)} />
        </nav>`}`}`;
}

function Retry({ sheet, act }) {
  const input = useRef();
  const retry = () => start(sheet, { limit: rowsLeft(sheet) ? sheet.limit : null, retry_failed: true });
  function choose({ target }) {
    const [file] = target.files;
    if (file) act(() => replaceFile(sheet, file).then(retry));
    target.value = "";
  }
  return html`
    <p class="quiet">If a row is at fault, put it right in your file and upload that. Keep every row on its line, and the answers so far stay.</p>
    <div class="buttons">
      <${Button} kind="small" icon="rotate-ccw" onClick=${() => act(retry)}>Retry the failed rows<//>
      <${Button} kind="small" icon="upload" onClick=${() => input.current.click()}>Upload a mended file<//>
      <input ref=${input} type="file" hidden accept=${SHEET_TYPES} onChange=${choose} />
    </div>`;
}
