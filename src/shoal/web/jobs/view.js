// The jobs view: a drop zone and the list of sheet jobs and batches, or the page of the sheet job that the route names.

import { useAction } from "../shared/actions.js";
import { Button, Empty, Icon, Notice, Page } from "../shared/components.js";
import { counted, dateTime } from "../shared/format.js";
import { callJson, usePolled } from "../shared/server.js";
import { html, link, useEffect, useLayoutEffect, useRef, useState } from "../shared/ui.js";
import { BatchCard, hasEnded, startBatch } from "./batch.js";
import { SheetPage } from "./sheet-page.js";
import { DeleteSheet, download, isRunning, PauseOrResume, rowsDone, SHEET_TYPES, SheetNotices, SheetProgress, start, StatusBadge, upload, WhichTask } from "./sheet.js";
import { changesTo } from "./task.js";

export function Jobs({ state, isActive, param }) {
  const id = useRef("");
  if (isActive) id.current = param;
  return html`
    <div class="jobs-page" hidden=${Boolean(id.current)}><${JobList} state=${state} isActive=${isActive && !id.current} /></div>
    ${id.current && html`<${SheetPage} key=${id.current} id=${id.current} state=${state} isActive=${isActive} />`}`;
}

const PAGE_SIZE = 10;
const isSheet = (job) => job.id.startsWith("sheet_");
const isChanging = (job) => (isSheet(job) ? isRunning(job) : !hasEnded(job));

async function loadPage(before) {
  const query = new URLSearchParams({ limit: PAGE_SIZE, ...(before && { before }) });
  const lists = await Promise.all(["sheets", "batches"].map((kind) => callJson(`dashboard/${kind}?${query}`)));
  const all = lists.flatMap((list) => list.data).sort((a, b) => b.created_at - a.created_at);
  return { jobs: all.slice(0, PAGE_SIZE), hasMore: all.length > PAGE_SIZE || lists.some((list) => list.has_more) };
}

/**
 * Returns a ref for the list of cards. Cards grow and shrink as their jobs run, which moves the cards below them. So when a
 * redraw moves the button that is under the pointer, this moves it back, until the pointer leaves the list.
 */
function useHoveredButtonInPlace() {
  const ref = useRef();
  const button = ref.current?.querySelector(".button:hover");
  const topBefore = button?.getBoundingClientRect().top; // the DOM hasn't been updated yet
  useLayoutEffect(() => {
    const list = ref.current, content = list.parentElement, page = list.closest(".page");
    if (!list.matches(":hover")) list.style.marginTop = content.style.minHeight = "";
    if (!button?.isConnected) return;
    // A margin moves the list down. Scrolling moves it up, and for that the page may have to be made taller.
    const margin = parseFloat(list.style.marginTop || 0) + topBefore - button.getBoundingClientRect().top;
    const scroll = Math.max(0, Math.ceil(-margin)), scrollTop = page.scrollTop + scroll;
    list.style.marginTop = `${margin + scroll}px`;
    if (!scroll) return;
    content.style.minHeight = `${scrollTop + page.clientHeight}px`;
    page.scrollTop = scrollTop;
  });
  return ref;
}

function JobList({ state, isActive }) {
  const [cursors, setCursors] = useState([]); // the `before` of each page from the second to the one that is shown
  const before = cursors.at(-1);
  const list = usePolled(() => loadPage(before), { key: before, state, isActive, isChanging: ({ jobs }) => jobs.some(isChanging) });
  const { jobs, hasMore } = list.value ?? {};
  useEffect(() => {
    if (jobs?.length === 0 && before) setCursors(cursors.slice(0, -1));
  }, [jobs]);

  const [uploadingName, setUploadingName] = useState("");
  const adding = useAction(async ([file, ...others]) => {
    if (others.length) throw new Error("Drop one file at a time.");
    setUploadingName(file.name);
    if (/\.(jsonl|ndjson|json)$/i.test(file.name)) {
      await startBatch(file);
      if (before) setCursors([]);
      else await list.reload();
    } else {
      location.hash = link("jobs", (await upload(file)).id);
      setCursors([]);
    }
  });
  const cards = useHoveredButtonInPlace();
  const showOlder = () => hasMore && jobs.at(-1).created_at !== before && setCursors([...cursors, jobs.at(-1).created_at]);
  return html`
    <${Page} title="Jobs">
      <${DropZone} onFiles=${adding.run} uploadingName=${adding.isBusy && uploadingName} isActive=${isActive} />
      <${Notice}>${adding.error ?? list.error}<//>
      ${jobs?.length === 0 && html`
        <${Empty} icon="tag" title="No jobs yet">
          <p>Sort tickets, rate reviews or summarise notes: write one prompt, try it on a few rows, and run the rest. A job keeps running when you close this page.</p>
        <//>`}
      <div ref=${cards} id="job-list" class="stack">
        ${jobs?.map((job) => (isSheet(job)
          ? html`<${SheetCard} key=${job.id} sheet=${job} onChange=${list.reload} />`
          : html`<${BatchCard} key=${job.id} batch=${job} onChange=${list.reload} />`))}
      </div>
      ${(before || hasMore) && html`
        <nav class="row" aria-label="Pages of jobs">
          <${Button} icon="chevron-left" aria-disabled=${!before} onClick=${() => setCursors(cursors.slice(0, -1))}>Newer<//>
          <span class="muted">Page ${cursors.length + 1}</span>
          <${Button} aria-disabled=${!hasMore} onClick=${showOlder}>Older<${Icon} name="chevron-right" /><//>
        </nav>`}
    <//>`;
}

/** A file may be dropped anywhere in the window. */
function DropZone({ onFiles, uploadingName, isActive }) {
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
      <input class="visually-hidden" type="file" accept="${SHEET_TYPES},.jsonl" onChange=${choose} />
      <${Icon} name="upload" />
      <strong aria-live="polite">${uploadingName ? `Reading ${uploadingName}…` : "Drop a sheet here, or choose a file"}</strong>
      <span class="muted">CSV, TSV or xlsx to label its rows, or an OpenAI Batch .jsonl</span>
    </label>`;
}

function SheetCard({ sheet, onChange }) {
  const action = useAction(async (work) => {
    await work();
    await onChange();
  });
  const [toAsk, setToAsk] = useState(null); // the options of a run that waits for the user's choice
  const resume = (options) => action.run(() => start(sheet, options));
  return html`
    <article class="card stack sheet-card">
      <div>
        <div class="row"><h2><a href=${link("jobs", sheet.id)}>${sheet.name}</a></h2><${StatusBadge} sheet=${sheet} /></div>
        <p class="muted">${sheet.task?.model ?? counted(sheet.progress.total, "row")} · ${dateTime(sheet.created_at)}</p>
      </div>
      ${sheet.task && html`<${SheetProgress} sheet=${sheet} />`}
      <div class="row">
        <div class="buttons">
          <${Button} kind="small" href=${link("jobs", sheet.id)}>${sheet.task ? "Open" : "Write the prompt"}<//>
          <${PauseOrResume} kind="small" sheet=${sheet} runAction=${action.run}
            onResume=${(options) => (changesTo(sheet).kind === "same" ? resume : setToAsk)(options)} />
          ${!isRunning(sheet) && rowsDone(sheet) > 0 && html`
            <${Button} kind="small" icon="download" onClick=${() => action.run(() => download(sheet, sheet.suffix))}>Download<//>`}
        </div>
        <${DeleteSheet} kind="small plain" sheet=${sheet} onDeleted=${onChange} />
      </div>
      <${SheetNotices} sheet=${sheet} />
      <${Notice}>${action.error}<//>
      ${toAsk && html`
        <${WhichTask} sheet=${sheet} changes=${changesTo(sheet)} action="Review my changes" onClose=${() => setToAsk(null)}
          onChanged=${() => (location.hash = link("jobs", sheet.id))} onUnchanged=${() => resume(toAsk)} />`}
    </article>`;
}
