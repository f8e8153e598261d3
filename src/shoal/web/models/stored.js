// The models on the server's disk: chat, load, unload and delete.

import { toast, useAction } from "../shared/actions.js";
import { Badge, Button, Dialog, Notice } from "../shared/components.js";
import { bytes, counted } from "../shared/format.js";
import { html, useEffect, useState } from "../shared/ui.js";
import { ChatButton, command } from "./commands.js";

const SOURCES = { operator: "named when the server started", ollama: "from Ollama" };

export function Stored({ state, overview: { stored, unfinished }, onLookUp }) {
  const isListed = (name) => [...stored, ...state.downloads].some((each) => each.name === name);
  const models = [...stored, ...state.loading.filter((name) => !isListed(name)).map((name) => ({ name }))];
  return models.length + unfinished.length > 0 && html`
    <section class="stack" id="stored">
      <h2>Your models</h2>
      <ul class="card rows">
        ${models.map((model) => html`<${Model} key=${model.name} model=${model} state=${state} />`)}
        ${unfinished.map((each) => html`<${Unfinished} key="unfinished ${each.name}" ...${each} onLookUp=${onLookUp} />`)}
      </ul>
    </section>`;
}

function Model({ model: { name, source, family, parameters, format, size, generates, can_delete }, state }) {
  const { run, clear, error, isBusy } = useAction((verb) => command(verb, name));
  const loaded = state.models.find((each) => each.name === name);
  const waits = state.unloading.find((each) => each.name === name);
  const isLoading = !loaded && (isBusy || state.loading.includes(name));
  useEffect(clear, [Boolean(loaded)]);
  const [tone, status] = waits ? ["warm", "Unloading"] : loaded ? ["good", "Loaded"] : isLoading ? ["warm", "Loading"] : [];
  const [verb, text] = waits ? ["load", "Keep loaded"] : loaded ? ["unload", "Unload"] : ["load", "Load"];
  const facts = [family, parameters, format, size && bytes(size), generates === false && "embeds or reranks", SOURCES[source]];
  return html`
    <li>
      <div class="about">
        <div class="buttons"><h3>${name}</h3>${status && html`<${Badge} tone=${tone}>${status}<//>`}</div>
        <p class="quiet">${facts.filter(Boolean).join(" · ")}</p>
      </div>
      <div class="buttons">
        ${generates && html`<${ChatButton} name=${name} kind=${loaded ? "primary" : ""} />`}
        <${Button} kind="small" icon="power" label="${text} ${name}" aria-disabled=${isLoading} onClick=${() => isLoading || run(verb)}>${text}<//>
        ${can_delete && html`
          <${Delete} name=${name} isLoaded=${Boolean(loaded)} work=${async () => {
            if (loaded) await command("unload", name);
            await command("delete", name);
          }}>
            ${loaded && "It will be unloaded first. "}This deletes ${name.includes(":") ? "its file" : "its repository's files"} from the
            Hugging Face cache, which other programs share, and frees ${bytes(size)}. Your chats stay.
          <//>`}
      </div>
      ${waits && html`<${Notice} tone="warm">It unloads when it is idle, and waits for ${waitsFor(waits)}.<//>`}
      <${Notice}>${error && html`<div class="row">${error}<${Button} kind="small plain" icon="x" label="Dismiss the error" onClick=${clear} /></div>`}<//>
    </li>`;
}

const waitsFor = ({ requests, rows }) =>
  [requests > 0 && counted(requests, "request"), rows > 0 && `${counted(rows, "row")} of a job`].filter(Boolean).join(" and ");

const Unfinished = ({ name, size, onLookUp }) => html`
  <li>
    <div class="about">
      <div class="buttons"><h3>${name}</h3><${Badge}>Unfinished<//></div>
      <p class="quiet">${bytes(size)} so far · downloading it again goes on from there</p>
    </div>
    <div class="buttons">
      <${Button} kind="small" icon="search" label="Look up ${name}" onClick=${() => onLookUp(name)}>Look up<//>
      <${Delete} name="the unfinished ${name}" work=${() => command("delete-unfinished", name)}>
        This frees ${bytes(size)}. The repository's complete models stay.
      <//>
    </div>
  </li>`;

function Delete({ name, isLoaded, work, children }) {
  const [isOpen, setOpen] = useState(false);
  const { run, clear, error, isBusy } = useAction(async () => {
    await work();
    setOpen(false);
    toast(`Deleted ${name}.`);
    document.querySelector("#models-view .page").focus({ preventScroll: true }); // since its row is about to go
  });
  useEffect(clear, [isOpen, isLoaded]);
  const close = () => setOpen(false);
  return html`
    <${Button} kind="small plain" icon="trash" label="Delete ${name}" onClick=${() => setOpen(true)} />
    ${isOpen && html`
      <${Dialog} title="Delete ${name}?" onClose=${close}>
        <p>${children}</p>
        <${Notice}>${error}<//>
        <div class="buttons">
          <${Button} kind="danger" icon="trash" aria-disabled=${isBusy} onClick=${() => isBusy || run()}>Delete<//>
          <${Button} autofocus onClick=${close}>Keep it<//>
        </div>
      <//>`}`;
}
