// Any repository of the hub: each of its models' size and fit, read from their headers.

import { useAction } from "../shared/actions.js";
import { call, events } from "../shared/api.js";
import { Badge, Button, Notice } from "../shared/components.js";
import { bytes, number } from "../shared/format.js";
import { html, useRef, useState } from "../shared/ui.js";
import { GetButton, Standing } from "./commands.js";

/** An id, from one that was typed or from the address of a repository's page or file. */
function idOf(text) {
  const [, path] = text.trim().match(/^(?:https?:\/\/)?(?:www\.)?(?:huggingface|hf)\.co\/([^?#]+)/i) ?? [];
  if (!path) return text.trim();
  const [owner, name, ...rest] = path.split("/");
  const [, file] = rest.at(-1)?.match(/^(.+?)(?:-\d{5}-of-\d{5})?\.gguf$/) ?? [];
  return [owner, name].filter(Boolean).join("/") + (file ? `:${file}` : "");
}

export function useLookUp() {
  const [text, setText] = useState("");
  const [found, setFound] = useState(); // {id, models}, where a model has only its name until its headers are read
  const [input, request] = [useRef(), useRef()];
  const action = useAction(async (id) => {
    request.current?.abort();
    const { signal } = (request.current = new AbortController());
    let models = [];
    setFound({ id, models });
    try {
      for await (const event of events(await call("dashboard/models/look-up", { json: { name: id }, signal }))) {
        models = event.names?.map((name) => ({ name })) ?? models.map((each) => (each.name === event.name ? event : each));
        setFound({ id, models });
      }
    } catch (error) {
      if (!signal.aborted) setFound(null);
      throw error;
    }
  });
  return {
    text, found, input,
    error: !found && action.error,
    type(next) {
      setText(next);
      action.clear();
    },
    show(id) {
      setText(id);
      input.current.focus();
      action.run(id);
    },
    close() {
      request.current.abort();
      setFound(null);
      input.current.focus();
    },
  };
}

export function LookUp({ text, found, input, error, type, show, close, state, overview }) {
  function submit(event) {
    event.preventDefault();
    show(idOf(text));
  }
  return html`
    <label for="repository-id" class="quiet">Any Hugging Face repository, by name or address</label>
    <form class="row" onSubmit=${submit}>
      <input id="repository-id" ref=${input} placeholder="OWNER/NAME"
        value=${text} onInput=${({ target }) => type(target.value)} required pattern=".*\\S.*" autocapitalize="off" spellcheck=${false} />
      <${Button} type="submit" icon="search">Look up<//>
    </form>
    <${Notice}>${error}<//>
    ${found && html`<${Repository} ...${found} onClose=${close} state=${state} overview=${overview} />`}`;
}

function Repository({ id, models, onClose, state, overview }) {
  const [first, read] = [models.find((each) => each.family), models.filter((each) => each.file).length];
  const facts = first ? [first.family, first.parameters, `context of ${number(first.context)}`, first.abilities.join(", ")] : [];
  const progress = !models.length ? "Asking the hub…" : read < models.length && `Read ${read} of ${models.length} headers…`;
  // Rows keep their places until all are read, so that none moves under the pointer more than once.
  const rows = progress ? models : models.toSorted((a, b) => (a.size ?? Infinity) - (b.size ?? Infinity));
  return html`
    <div class="card" id="repository">
      <div class="row">
        <div><h3>${id}</h3><p class="quiet" role="status">${[...facts, progress].filter(Boolean).join(" · ")}</p></div>
        <${Button} kind="small plain" icon="x" label="Close ${id}" onClick=${onClose} />
      </div>
      <ul class="rows">
        ${rows.map(({ name, file, refusal, size, memory, fits }) => html`
          <li key=${name}>
            <div class="about">
              <strong>${name.split(":")[1] ?? "Safetensors"}</strong>
              <p class="quiet">${refusal ?? (file ? `${bytes(size)} · needs ${bytes(memory)} of memory` : "Reading…")}</p>
            </div>
            ${refusal ? html`<${Badge} tone="bad">Can't run<//>` : file && html`
              <div class="buttons">
                <${Standing} ...${{ name, file, fits, state, overview }} isEstimate=${overview.room.nodes > 0} />
                <${GetButton} ...${{ name, file, fits, state, overview }} />
              </div>`}
          </li>`)}
      </ul>
    </div>`;
}
