// The jobs view: the list of jobs, or the sheet that the address names.

import { html, useRef } from "../shared/ui.js";
import { JobList } from "./list.js";
import { SheetPage } from "./sheet.js";

export function Jobs({ state, isActive, rest }) {
  const id = useRef("");
  if (isActive) id.current = rest;
  return html`
    <div class="jobs-page" hidden=${Boolean(id.current)}><${JobList} state=${state} isActive=${isActive && !id.current} /></div>
    ${id.current && html`<${SheetPage} key=${id.current} id=${id.current} state=${state} isActive=${isActive} />`}`;
}
