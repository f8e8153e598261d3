// A sheet job's page: the file's first rows, the task form, and the results.

import { useAction } from "../shared/actions.js";
import { Badge, Button, Empty, Notice, Page, Table } from "../shared/components.js";
import { counted, number, percent } from "../shared/format.js";
import { callJson, usePolled } from "../shared/server.js";
import { html, link, useEffect, useLayoutEffect, useRef, useState } from "../shared/ui.js";
import { ENCODINGS, FirstRows, SEPARATORS, usePreview } from "./preview.js";
import { DeleteSheet, download, isRunning, PauseOrResume, replaceFile, rowsDone, rowsLeft, SHEET_TYPES, SheetNotices, sheetPath, SheetProgress, start, StatusBadge, WhichTask } from "./sheet.js";
import { startDraft, TaskForm } from "./task-form.js";
import { changesTo, storedDraft, useDraft } from "./task.js";

export function SheetPage({ id, state, isActive }) {
  const cache = useRef({}); // the file's tables, one for each worksheet, which change only between runs
  async function load() {
    const sheet = await callJson(sheetPath(id));
    if (cache.current.run !== sheet.run) cache.current = { run: sheet.run, tables: (await callJson(`${sheetPath(id)}/tables`)).data };
    return sheet;
  }
  // Poll once more after the job stops, since the server may record its last rows after a pause.
  const wasRunning = useRef();
  function isChanging(sheet) {
    const result = isRunning(sheet) || wasRunning.current;
    wasRunning.current = isRunning(sheet);
    return result;
  }
  const { value: sheet, error, set } = usePolled(load, { state, isActive, isChanging });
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
        ${sheet && !error && html`<${Workspace} sheet=${sheet} tables=${cache.current.tables} state=${state} onChange=${set} />`}
      <//>
    </div>`;
}

function Workspace({ sheet, tables, state, onChange }) {
  const form = useDraft(sheet, state, tables[0].reading.sheet);
  const preview = usePreview(sheet, tables, form.draft);
  return html`
    <div id="sheet">
      <${FirstRows} sheet=${sheet} tables=${tables} preview=${preview} draft=${form.draft} change=${form.change} />
      <${TaskForm} sheet=${sheet} preview=${preview} form=${form} state=${state} onChange=${onChange} />
      <${Results} sheet=${sheet} form=${form} onChange=${onChange} />
    </div>`;
}

/** The task that made the results, whatever the form shows now. */
function TaskUsed({ task, changes }) {
  const reading = [
    task.sheet, task.header_row !== null && (task.header_row ? `header on line ${task.header_row}` : "no header"),
    SEPARATORS[task.separator] ?? task.separator, ENCODINGS[task.encoding] ?? task.encoding,
  ];
  const facts = [
    ["Prompt", task.template],
    ["System message", task.system],
    ["Labels", task.choices.join(" · ")],
    ["Max tokens", task.max_tokens],
    ["Temperature", task.temperature],
    ["Model", task.model],
    ["File", reading.filter(Boolean).join(" · ")],
  ].filter(([, value]) => value !== null && value !== "");
  return html`
    <dl id="task-used" tabindex="0" aria-label="The task of these results">
      ${facts.map(([name, value]) => html`<dt key=${name} class="muted">${name}</dt><dd>${value}</dd>`)}
    </dl>
    <${Notice} tone="accent">${changes.kind !== "same" && `These results don't use your changes to ${changes.names}.`}<//>`;
}

/** What a download would lack, in words. Empty if every row has its whole answer. */
function shortfall(sheet) {
  const { total, cut_off } = sheet.progress, unanswered = total - rowsDone(sheet);
  return [
    unanswered > 0 && `This job is partial: ${counted(unanswered, "row")} of ${number(total)} not answered yet. A download marks them in its error column.`,
    cut_off > 0 && `${counted(cut_off, "answer")} cut off by the length limit. A download marks them in its cut_off column.`,
  ].filter(Boolean).join(" ");
}

const PAGE_SIZE = 20;

/** The job's progress, each label's share of the answers, and the answered rows. */
function Results({ sheet, form, onChange }) {
  const action = useAction(async (work) => {
    const changed = await work();
    if (changed) onChange(changed);
  });
  useEffect(action.clear, [sheet.run]);
  const changes = changesTo(sheet, form.draft);
  const [toAsk, setToAsk] = useState(null); // a run that waits for the user's choice, as `{options, prepare}`
  // `prepare` does whatever must come before the run, and resolves to the job.
  const runUnchanged = ({ options, prepare }) => action.run(async () => start(await prepare(), options));
  const runChanged = ({ options, prepare }) => action.run(async () => {
    const prepared = await prepare(); // a corrected file may be read in another way
    return startDraft(prepared, { ...form, draft: storedDraft(prepared) }, changes.kind === "longer" ? options : { restart: true, limit: options.limit });
  });
  const resume = (options, prepare = () => sheet) => (changes.kind === "same" ? runUnchanged : setToAsk)({ options, prepare });
  const [label, setLabel] = useState(null);
  const { labels, completed } = sheet.progress;
  const chosenLabel = label !== null && Object.hasOwn(labels, label) ? label : null;
  const canBrowse = !isRunning(sheet) && rowsDone(sheet) > 0;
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
      <div class="row"><h2>Results</h2><span role="status"><${StatusBadge} sheet=${sheet} /></span></div>
      <${SheetProgress} sheet=${sheet} />
      <div class="buttons">
        <${PauseOrResume} kind="primary" sheet=${sheet} runAction=${action.run} onResume=${resume} />
        ${canBrowse && [sheet.suffix, sheet.suffix === ".csv" ? ".xlsx" : ".csv"].map((suffix, index) => html`
          <${Button} key=${suffix} icon="download" kind=${index || rowsLeft(sheet) ? "" : "primary"} aria-disabled=${action.isBusy}
            onClick=${() => action.isBusy || action.run(() => download(sheet, suffix))}>Download ${suffix === ".csv" ? "CSV" : "xlsx"}<//>`)}
      </div>
      <${SheetNotices} sheet=${sheet} />
      <${Notice}>${action.error}<//>
      <${Notice} tone="warning">${canBrowse && shortfall(sheet)}<//>
      <${TaskUsed} task=${sheet.task} changes=${changes} />
      ${toAsk && html`
        <${WhichTask} sheet=${sheet} changes=${changes} action=${changes.kind === "longer" ? "Continue with my changes" : "Start again with my changes"}
          onChanged=${() => runChanged(toAsk)} onUnchanged=${() => runUnchanged(toAsk)} onClose=${() => setToAsk(null)} />`}
      ${completed > 0 && sheet.task.choices.length > 0 && html`
        <div id="shares" role="group" aria-label="Show one label">
          ${sheet.task.choices.map((name) => html`
            <button key=${name} type="button" aria-pressed=${name === chosenLabel} disabled=${!canBrowse} onClick=${() => setLabel(name === chosenLabel ? null : name)}>
              <span>${name}</span>
              <span class="bar"><i style=${{ width: percent(labels[name] / completed) }} /></span>
              <span class="muted">${number(labels[name])} · ${percent(labels[name] / completed)}</span>
            </button>`)}
        </div>`}
      ${canBrowse
        ? html`<${Rows} sheet=${sheet} label=${chosenLabel} resume=${resume} />`
        : isRunning(sheet) && !sheet.limit && html`<p class="muted">The job keeps running if you close this page. Pause it to look through the rows so far.</p>`}
    </section>`;
}

function Rows({ sheet, label, resume }) {
  const { completed, failed, cut_off } = sheet.progress;
  const hasLabels = sheet.task.choices.length > 0;
  const filters = [
    ["all", "In order", true],
    ["doubtful", "Least confident", hasLabels && completed],
    ["failed", `Failed (${number(failed)})`, failed],
    ["cut_off", `Cut off (${number(cut_off)})`, cut_off],
  ].filter(([, , exists]) => exists);
  const [requested, setRequested] = useState({ which: "all", offset: 0 });
  const which = filters.some(([name]) => name === requested.which) ? requested.which : "all";
  const onlyLabel = which === "failed" ? null : label;
  const offset = requested.which === which && requested.onlyLabel === onlyLabel ? requested.offset : 0;
  const show = (which, offset) => setRequested({ which, offset, onlyLabel });

  const [page, setPage] = useState();
  const loading = useAction(async (signal) => {
    const query = new URLSearchParams({ which, offset, limit: PAGE_SIZE, ...(onlyLabel !== null && { label: onlyLabel }) });
    setPage({ ...(await callJson(`${sheetPath(sheet.id)}/rows?${query}`, { signal })), which, offset });
  });
  useEffect(() => {
    const request = new AbortController();
    loading.run(request.signal);
    return () => request.abort();
  }, [which, onlyLabel, offset, sheet.run, completed, failed, cut_off, sheet.progress.to_finish]);

  const answer = (row) => (row.error ? html`<span class="bad">${row.error}</span>`
    : hasLabels ? html`<span class="label">${row.output}</span>`
    : html`<div class="cell">${row.output} ${row.cut_off && html`<${Badge} tone="warning">cut off<//>`}</div>`);
  const resultColumns = page?.which === "failed" ? ["Cause"] : hasLabels ? ["Label", "Confidence"] : ["Answer"];
  const cells = (row) => [
    row.line,
    ...row.cells.map((text) => html`<div class="cell">${text}</div>`),
    answer(row),
    ...(resultColumns.includes("Confidence") ? [row.confidence === null ? "" : percent(row.confidence)] : []),
  ];
  return html`
    <div class="buttons" role="group" aria-label="Rows to show">
      ${filters.map(([name, text]) => html`<${Button} key=${name} kind="small" aria-pressed=${name === which} onClick=${() => show(name, 0)}>${text}<//>`)}
    </div>
    ${which === "doubtful" && html`<p class="muted">Confidence shows which rows to check first. It is not the probability that a label is right.</p>`}
    ${which === "cut_off" && html`<p class="muted">To finish these, raise “Max tokens”. The other answers are kept.</p>`}
    ${which === "failed" && html`<${Retry} sheet=${sheet} resume=${resume} />`}
    <${Notice}>${loading.error}<//>
    ${page && html`
      <div class=${resultColumns.includes("Confidence") ? "labelled" : undefined}>
        <${Table} label="Answers" columns=${["Line", ...page.columns, ...resultColumns]}
          rows=${page.rows.map(cells)} numeric=${[0, page.columns.length + 2]} />
      </div>
      ${page.count === 0 && html`<p class="muted">No row has this label.</p>`}
      ${page.count > PAGE_SIZE && html`
        <nav class="row" aria-label="Pages of rows">
          <${Button} kind="small" icon="chevron-left" label="Previous rows" aria-disabled=${offset === 0} onClick=${() => show(which, Math.max(0, offset - PAGE_SIZE))} />
          <span class="muted">${number(page.offset + 1)}–${number(page.offset + page.rows.length)} of ${number(page.count)}</span>
          <${Button} kind="small" icon="chevron-right" label="Next rows" aria-disabled=${offset + PAGE_SIZE >= page.count}
            onClick=${() => offset + PAGE_SIZE < page.count && show(which, offset + PAGE_SIZE)} />
        </nav>`}`}`;
}

function Retry({ sheet, resume }) {
  const input = useRef();
  const options = { limit: rowsLeft(sheet) ? sheet.limit : null, retry_failed: true };
  function choose({ target }) {
    const [file] = target.files;
    if (file) resume(options, () => replaceFile(sheet, file));
    target.value = "";
  }
  return html`
    <p class="muted">If a row is at fault, correct it in your file and upload the file again. The answers so far are kept if every row stays on its line.</p>
    <div class="buttons">
      <${Button} kind="small" icon="rotate-ccw" onClick=${() => resume(options)}>Retry the failed rows<//>
      <${Button} kind="small" icon="upload" onClick=${() => input.current.click()}>Upload a corrected file<//>
      <input ref=${input} type="file" hidden accept=${SHEET_TYPES} onChange=${choose} />
    </div>`;
}
