// The first rows of a sheet job's file, with the controls that correct how it is read.

import { useAction } from "../shared/actions.js";
import { Button, Field, Notice, Table } from "../shared/components.js";
import { counted } from "../shared/format.js";
import { callJson } from "../shared/server.js";
import { html, useEffect, useState } from "../shared/ui.js";
import { sheetPath } from "./sheet.js";
import { readingOf } from "./task.js";

export const SEPARATORS = { ",": "Comma", ";": "Semicolon", "\t": "Tab", "|": "Bar", none: "None: one column" };
// By Python's names for them, as the server reports them.
export const ENCODINGS = {
  "utf-8": "UTF-8", "utf-8-sig": "UTF-8 with a BOM", "utf-16": "UTF-16 with a BOM", "utf-16-le": "UTF-16 LE", "utf-16-be": "UTF-16 BE",
  cp1252: "Western (Windows-1252)", "mac-roman": "Western (Mac)", cp1250: "Central European (Windows-1250)", cp1257: "Baltic (Windows-1257)",
  cp1251: "Cyrillic (Windows-1251)", cp1253: "Greek (Windows-1253)", cp1254: "Turkish (Windows-1254)", cp1255: "Hebrew (Windows-1255)",
  cp1256: "Arabic (Windows-1256)", cp874: "Thai (Windows-874)", cp1258: "Vietnamese (Windows-1258)", gb18030: "Simplified Chinese (GBK)",
  big5hkscs: "Traditional Chinese (Big5)", cp932: "Japanese (Shift-JIS)", cp949: "Korean (EUC-KR)",
};

/**
 * The file's table under the draft's reading, as `{table, error, isCurrent}`. `tables` are those that the server found by itself.
 * Until a corrected reading has loaded, or if it is refused, `table` is the last one that did.
 */
export function usePreview(sheet, tables, draft) {
  const reading = readingOf(draft), key = JSON.stringify(reading);
  const found = tables.find((each) => each.reading.sheet === reading.sheet) ?? tables[0];
  const isAsFound = Object.entries(reading).every(([name, value]) => value === null || value === found.reading[name]);
  const [loaded, setLoaded] = useState({});
  const loading = useAction(async (signal) => {
    const { data } = await callJson(`${sheetPath(sheet.id)}/preview`, { json: reading, signal });
    setLoaded({ key, table: data[0] });
  });
  useEffect(() => {
    if (isAsFound) return;
    const request = new AbortController();
    loading.run(request.signal);
    return () => request.abort();
  }, [key, isAsFound, tables]);
  if (isAsFound) return { table: found, isCurrent: true };
  const table = loaded.table?.reading.sheet === found.reading.sheet ? loaded.table : found;
  return { table, error: loading.error, isCurrent: loaded.key === key };
}

export function FirstRows({ sheet, tables, preview: { table, error, isCurrent }, draft, change }) {
  const hasStarted = Boolean(sheet.task);
  const [isOpen, setOpen] = useState(!hasStarted);
  useEffect(() => setOpen(!hasStarted), [hasStarted]);
  const { reading } = table;
  const chooseWorksheet = (name) => change(readingOf(name === sheet.task?.sheet ? sheet.task : { sheet: name }));
  const [typed, setTyped] = useState(null); // the header line while it is being typed, when it may not be a number yet
  function typeHeaderLine({ target }) {
    setTyped(target.value);
    if (target.value && target.validity.valid) change({ header_row: target.valueAsNumber });
  }
  function select(name, options) {
    const value = draft[name] ?? reading[name];
    return html`
      <select value=${value} onChange=${({ target }) => change({ [name]: target.value })}>
        ${Object.entries({ [value]: value, ...options }).map(([each, text]) => html`<option key=${each} value=${each}>${text}</option>`)}
      </select>`;
  }
  return html`
    <details id="first-rows" class="card" open=${isOpen} onToggle=${({ target }) => setOpen(target.open)}>
      <summary>
        <strong>${reading.sheet ?? "Your sheet"}</strong> <span class="muted">${counted(table.rows, "row")}, ${counted(table.columns.length, "column")}</span>
      </summary>
      <div class="stack" aria-busy=${!isCurrent && !error}>
        ${tables.length > 1 && html`
          <div class="buttons" role="group" aria-label="Sheet">
            ${tables.map(({ reading: { sheet: name } }) => html`
              <${Button} key=${name} kind="small" aria-pressed=${name === reading.sheet} onClick=${() => chooseWorksheet(name)}>${name}<//>`)}
          </div>`}
        <div id="reading" role="group" aria-label="How the file is read">
          <${Field} label="Header line" hint="0 if there is none.">
            <input type="number" min="0" value=${typed ?? draft.header_row ?? reading.header_row} onInput=${typeHeaderLine} onBlur=${() => setTyped(null)} />
          <//>
          ${reading.encoding && html`
            <${Field} label="Separator">${select("separator", SEPARATORS)}<//>
            <${Field} label="Encoding" hint=${reading.sample && `As in: ${reading.sample}`}>${select("encoding", ENCODINGS)}<//>`}
        </div>
        <${Notice}>${error}<//>
        ${!error && html`
          <${Table} label="First rows" columns=${table.columns.map((name) => name || "(no name)")} rows=${table.first_rows} />
          <p id="lines" class="muted">${table.lines}.</p>
          <${Notice} tone="warning">${table.faults > 0 && `${counted(table.faults, "row")} can't be read. The first is on ${table.first_fault}.`}<//>`}
      </div>
    </details>`;
}
