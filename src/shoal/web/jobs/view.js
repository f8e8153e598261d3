// The jobs view: the list of jobs, or the sheet that the address names.

import { useAction } from "../shared/actions.js";
import { Button, Empty, Icon, Notice, Page } from "../shared/components.js";
import { counted } from "../shared/format.js";
import { get, usePolled } from "../shared/server.js";
import { html, link, useEffect, useRef, useState } from "../shared/ui.js";
import { BatchCard, startBatch } from "./batch.js";
import { SheetPage } from "./sheet-page.js";
import { DeleteSheet, download, isRunning, Notices, PauseOrGo, rowsDone, SHEET_TYPES, Stage, Standing, upload } from "./sheet.js";

export function Jobs({ state, isActive, rest }) {
  const id = useRef("");
  if (isActive) id.current = rest;
  return html`
    <div class="jobs-page" hidden=${Boolean(id.current)}><${JobList} state=${state} isActive=${isActive && !id.current} /></div>
    ${id.current && html`<${SheetPage} key=${id.current} id=${id.current} state=${state} isActive=${isActive} />`}`;
}

// Where a file is dropped, and the jobs of both kinds, a page at a time.

const PAGE_SIZE = 10;
const isSheet = (job) => job.id.startsWith("sheet_");
const isMoving = (job) => (isSheet(job) ? isRunning(job) : !["completed", "failed", "cancelled"].includes(job.status));

async function loadPage(before) {
  const query = new URLSearchParams({ limit: PAGE_SIZE, ...(before && { before }) });
  const lists = await Promise.all(["sheets", "batches"].map((kind) => get(`dashboard/${kind}?${query}`)));
  const all = lists.flatMap((list) => list.data).sort((a, b) => b.created_at - a.created_at);
  return { jobs: all.slice(0, PAGE_SIZE), hasMore: all.length > PAGE_SIZE || lists.some((list) => list.has_more) };
}

function JobList({ state, isActive }) {
  const [starts, setStarts] = useState([]); // of each page after the first, up to the one that is shown
  const before = starts.at(-1);
  const list = usePolled(() => loadPage(before), { key: before, state, isActive, isMoving: ({ jobs }) => jobs.some(isMoving) });
  const { jobs, hasMore } = list.value ?? {};
  useEffect(() => {
    if (jobs?.length === 0 && before) setStarts(starts.slice(0, -1));
  }, [jobs]);

  const [reading, setReading] = useState("");
  const adding = useAction(async ([file, ...others]) => {
    if (others.length) throw new Error("Drop one file at a time.");
    setReading(file.name);
    if (/\.(jsonl|ndjson|json)$/i.test(file.name)) {
      await startBatch(file);
      if (before) setStarts([]);
      else await list.reload();
    } else {
      location.hash = link("jobs", (await upload(file)).id);
      setStarts([]);
    }
  });
  const older = () => hasMore && jobs.at(-1).created_at !== before && setStarts([...starts, jobs.at(-1).created_at]);
  return html`
    <${Page} title="Jobs">
      <${DropZone} onFiles=${adding.run} reading=${adding.isBusy && reading} isActive=${isActive} />
      <${Notice}>${adding.error ?? list.error}<//>
      ${jobs?.length === 0 && html`
        <${Empty} icon="tag" title="No jobs yet">
          <p>Sort tickets, rate reviews or summarise notes: write one prompt, try it on a few rows, and run the rest. A job goes on when you close this page.</p>
        <//>`}
      <div id="job-list" class="stack">
        ${jobs?.map((job) => (isSheet(job)
          ? html`<${SheetCard} key=${job.id} sheet=${job} onChange=${list.reload} />`
          : html`<${BatchCard} key=${job.id} batch=${job} onChange=${list.reload} />`))}
      </div>
      ${(before || hasMore) && html`
        <nav class="row" aria-label="Pages of jobs">
          <${Button} icon="chevron-left" aria-disabled=${!before} onClick=${() => setStarts(starts.slice(0, -1))}>Newer<//>
          <span class="quiet">Page ${starts.length + 1}</span>
          <${Button} aria-disabled=${!hasMore} onClick=${older}>Older<${Icon} name="chevron-right" /><//>
        </nav>`}
    <//>`;
}

/** A file may be dropped anywhere in the window. */
function DropZone({ onFiles, reading, isActive }) {
  const [isOver, setOver] = useState(false);
  useEffect(() => {
    if (!isActive) return;
    const listening = new AbortController();
    for (const type of ["dragover", "dragleave", "drop"]) {
      addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        setOver(type === "dragover");
        if (type === "drop" && event.dataTransfer.files.length) onFiles([...event.dataTransfer.files]);
      }, { signal: listening.signal });
    }
    return () => listening.abort();
  }, [isActive, onFiles]);
  function choose({ target }) {
    if (target.files.length) onFiles([...target.files]);
    target.value = "";
  }
  return html`
    <label id="drop-zone" class=${isOver ? "over" : ""}>
      <input class="unseen" type="file" accept="${SHEET_TYPES},.jsonl" onChange=${choose} />
      <${Icon} name="upload" />
      <strong aria-live="polite">${reading ? `Reading ${reading}…` : "Drop a sheet here, or choose a file"}</strong>
      <span class="quiet">CSV, TSV or xlsx to label its rows, or an OpenAI Batch .jsonl</span>
    </label>`;
}

function SheetCard({ sheet, onChange }) {
  const action = useAction(async (work) => {
    await work();
    await onChange();
  });
  const when = new Date(sheet.created_at * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return html`
    <article class="card stack sheet-card">
      <div>
        <div class="row"><h2><a href=${link("jobs", sheet.id)}>${sheet.name}</a></h2><${Stage} sheet=${sheet} /></div>
        <p class="quiet">${sheet.task?.model ?? counted(sheet.progress.total, "row")} · ${when}</p>
      </div>
      ${sheet.task && html`<${Standing} sheet=${sheet} />`}
      <div class="row">
        <div class="buttons">
          <${Button} kind="small" href=${link("jobs", sheet.id)}>${sheet.task ? "Open" : "Write the prompt"}<//>
          <${PauseOrGo} kind="small" sheet=${sheet} act=${action.run} />
          ${!isRunning(sheet) && rowsDone(sheet) > 0 && html`
            <${Button} kind="small" icon="download" onClick=${() => action.run(() => download(sheet, sheet.suffix))}>Download<//>`}
        </div>
        <${DeleteSheet} kind="small plain" sheet=${sheet} onDeleted=${onChange} />
      </div>
      <${Notices} sheet=${sheet} />
      <${Notice}>${action.error}<//>
    </article>`;
}
