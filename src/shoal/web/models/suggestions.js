// The catalogue: a few models to start with.

import { Button } from "../shared/components.js";
import { bytes } from "../shared/format.js";
import { html } from "../shared/ui.js";
import { GetButton, Standing } from "./commands.js";

export const Suggestions = ({ state, overview, onLookUp }) => html`
  <ul id="suggestions" aria-label="Suggested models">
    ${overview.suggestions.map(({ name, title, summary, size, memory, file, fits }) => {
      const model = { name, file, fits, state, overview };
      const [repository, tag] = name.split(":");
      return html`
        <li key=${name} class="card stack tight">
          <div class="row"><h3>${title}</h3><${Standing} ...${model} isEstimate /></div>
          <p>${summary}</p>
          <p class="quiet">${bytes(size)} to download<br />About ${bytes(memory)} of memory</p>
          <p class="quiet id">${state.allows_downloads ? name : html`<code>shoal pull ${name}</code>`}</p>
          <div class="buttons">
            <${GetButton} ...${model} />
            ${state.allows_downloads && html`
              <${Button} kind="small plain" label="${tag ? "Other files" : "Details"} of ${title}" onClick=${() => onLookUp(repository)}>
                ${tag ? "Other files" : "Details"}
              <//>`}
          </div>
        </li>`;
    })}
  </ul>`;
