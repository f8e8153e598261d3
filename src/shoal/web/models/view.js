// The models view: downloads, the models on the server's disk, looking up a Hugging Face repository, and suggested models.

import { toast, useAction } from "../shared/actions.js";
import { Badge, Button, Dialog, Notice, Page, Progress } from "../shared/components.js";
import { bytes, counted, duration, number, percent } from "../shared/format.js";
import { call, callJson, readEvents, refresh } from "../shared/server.js";
import { html, link, useEffect, useRef, useState } from "../shared/ui.js";

/** The body of /dashboard/models. That route reads files, so it is fetched only when the catalog, a download or a node changes. */
function useOverview({ catalog, downloads, nodes }, isActive) {
  const [overview, setOverview] = useState();
  const lastStarted = useRef(0);
  const { run, error } = useAction(async () => {
    const serial = ++lastStarted.current;
    const answer = await callJson("dashboard/models");
    if (serial === lastStarted.current) setOverview(answer);
  });
  useEffect(() => {
    if (isActive) run();
  }, [isActive, catalog, nodes.length, downloads.map(({ name, phase }) => name + phase).join()]);
  return { overview, error };
}

export function Models({ state, isActive }) {
  const { overview, error } = useOverview(state, isActive);
  const lookUp = useLookUp();
  const room = overview?.room;
  const memory = room && html`
    <span class="muted" title="Idle models are unloaded to make room.">
      ${bytes(room.memory)} of memory for a model on ${room.nodes ? counted(room.nodes, "node") : "this machine"}
    </span>`;
  return html`
    <${Page} title="Models" actions=${memory}>
      <${Notice}>${error}<//>
      <${Downloads} downloads=${state.downloads} />
      ${overview ? html`
        <${StoredModels} state=${state} overview=${overview} onLookUp=${lookUp.show} />
        <section class="stack" id="get-models">
          <h2>${overview.stored.length ? "Get another model" : "Get your first model"}</h2>
          ${state.allows_downloads ? html`<${LookUp} ...${lookUp} state=${state} overview=${overview} />` : !state.is_admin ? html`
            <p class="muted">Only an admin's key may download, unload and delete models.</p>` : html`
            <${Notice} tone="accent">
              Downloads are off. Start the server with <code>--allow-downloads</code> to download and delete models here,
              or run <code>shoal pull</code> with a model's name on its machine.
            <//>`}
          <${Suggestions} state=${state} overview=${overview} onLookUp=${lookUp.show} />
        </section>` : !error && html`<p class="muted">Reading the models on the disk…</p>`}
    <//>`;
}

// Commands to the server, and the buttons and badges that several sections share.

async function command(verb, name) {
  await call(`dashboard/models/${verb}`, { json: { name } });
  await refresh();
}

/** For a button that has no room for an error message beside it. */
const commandOrToast = (verb, name) => command(verb, name).catch((error) => toast(error.message));

/** The hub ignores letter case, in a repository's name and in a tag. */
const isSame = (a, b) => a?.toLowerCase() === b?.toLowerCase();

const downloadOf = (name, { downloads }) => downloads.find((each) => isSame(each.name, name));

const isInProgress = (download) => download?.phase === "checking" || download?.phase === "downloading";

/** Opens a chat and starts loading the model. A failure to load is ignored here: the chat reports it with the first message. */
const ChatButton = ({ name, kind = "" }) => html`
  <${Button} kind="small ${kind}" icon="message-square" href=${link("chat", name)} label="Chat with ${name}"
    onClick=${() => command("load", name).catch(() => {})}>Chat<//>`;

/** Download, Cancel or Chat, for a model on the hub. Download and Cancel are the same element, so that it keeps the focus. */
function HubModelButton({ name, file, fits, state, overview }) {
  const stored = file && overview.stored.find((each) => isSame(each.file, file));
  if (stored) return stored.generates ? html`<${ChatButton} name=${stored.name} kind="primary" />` : null;
  if (!state.allows_downloads) return null;
  const download = downloadOf(name, state);
  if (isInProgress(download)) {
    return html`
      <${Button} kind="small" icon="x" label="Cancel ${name}" onClick=${() => commandOrToast("cancel", download.name)}>
        Cancel${download.total > 0 && ` at ${percent(download.done / download.total)}`}
      <//>`;
  }
  return html`
    <${Button} kind="small ${fits ? "primary" : ""}" icon="download" label="Download ${name}" onClick=${() => commandOrToast("download", name)}>Download<//>`;
}

/** Says whether a model on the hub is downloaded or fits. It also shows a failed download, whose own row may be out of view. */
function HubModelBadge({ name, file, fits, isEstimate, state, overview }) {
  if (file && overview.stored.some((each) => isSame(each.file, file))) return html`<${Badge} tone="accent">Downloaded<//>`;
  if (downloadOf(name, state)?.phase === "failed") return html`<${Badge} tone="bad">Failed, see above<//>`;
  return html`<${Badge} tone=${fits ? "good" : "warning"}>${fits ? (isEstimate ? "Should fit" : "Fits") : "Too large"}<//>`;
}

// Downloads that are in progress, and those that failed or were cancelled.

const RATE_MS = 10_000; // a download's speed is averaged over this long

const Downloads = ({ downloads }) => downloads.length > 0 && html`
  <section class="stack" id="downloads">
    <h2>Downloads</h2>
    <ul class="card rows">${downloads.map((download) => html`<${Download} key=${download.name} download=${download} />`)}</ul>
  </section>`;

/** Bytes a second, or 0 until that is known. */
function useRate({ phase, done }) {
  const samples = useRef([]);
  const now = performance.now();
  samples.current = phase === "downloading" ? [...samples.current.filter(({ at }) => now - at < RATE_MS), { at: now, done }] : [];
  const [first] = samples.current;
  return first && now - first.at > 500 ? (1000 * (done - first.done)) / (now - first.at) : 0;
}

function Download({ download }) {
  const { name, phase, done, total, error, can_cancel } = download;
  const [rate, isRunning] = [useRate(download), isInProgress(download)];
  const facts = phase === "checking" ? ["Checking that it can run here"] : [
    total > 0 && `${bytes(done)} of ${bytes(total)}`,
    ...(rate > 0 ? [`${bytes(rate)}/s`, `${duration(Math.ceil((total - done) / rate))} left`] : []),
  ];
  const [verb, icon, text] = isRunning ? ["cancel", "x", "Cancel"] : ["download", "rotate-ccw", phase === "failed" ? "Try again" : "Resume"];
  return html`
    <li>
      <div class="about">
        <div class="buttons">
          <h3>${name}</h3>
          ${!isRunning && html`<${Badge} tone=${error ? "bad" : ""}>${error ? "Failed" : "Cancelled"}<//>`}
        </div>
        <p class="muted">${facts.filter(Boolean).join(" · ")}</p>
      </div>
      ${can_cancel && html`
        <div class="buttons">
          <${Button} kind="small" icon=${icon} label="${text}: ${name}" onClick=${() => commandOrToast(verb, name)}>${text}<//>
          ${!isRunning && html`<${Button} kind="small plain" label="Dismiss ${name}" onClick=${() => commandOrToast("dismiss", name)}>Dismiss<//>`}
        </div>`}
      ${isRunning && html`<${Progress} label="Download of ${name}" done=${done} total=${total} />`}
      <${Notice}>${error}<//>
    </li>`;
}

// The models on the server's disk: chat, load, unload and delete.

const SOURCES = { operator: "named when the server started", ollama: "from Ollama" };

function StoredModels({ state, overview: { stored, damaged, unfinished }, onLookUp }) {
  const isListed = (name) => [...stored, ...state.downloads].some((each) => each.name === name);
  const models = [...stored, ...state.loading.filter((name) => !isListed(name)).map((name) => ({ name }))];
  return models.length + damaged.length + unfinished.length > 0 && html`
    <section class="stack" id="stored">
      <h2>Your models</h2>
      <ul class="card rows">
        ${models.map((model) => html`<${StoredModel} key=${model.name} model=${model} state=${state} />`)}
        ${damaged.map((each) => html`<${DamagedModel} key="damaged ${each.name}" ...${each} state=${state} />`)}
        ${unfinished.map((each) => html`<${UnfinishedDownload} key="unfinished ${each.name}" ...${each} onLookUp=${onLookUp} />`)}
      </ul>
    </section>`;
}

function StoredModel({ model: { name, source, family, parameters, format, size, generates, can_delete }, state }) {
  const { run, clear, error, isBusy } = useAction((verb) => command(verb, name));
  const loaded = state.models.find((each) => each.name === name);
  const unloading = state.unloading.find((each) => each.name === name);
  const isLoading = !loaded && (isBusy || state.loading.includes(name));
  useEffect(clear, [Boolean(loaded)]);
  const [tone, status] = unloading ? ["warning", "Unloading"] : loaded ? ["good", "Loaded"] : isLoading ? ["warning", "Loading"] : [];
  const [verb, text] = unloading ? ["load", "Keep loaded"] : loaded ? ["unload", "Unload"] : ["load", "Load"];
  const facts = [family, parameters, format, size && bytes(size), generates === false && "embeds or reranks", SOURCES[source]];
  return html`
    <li>
      <div class="about">
        <div class="buttons"><h3>${name}</h3>${status && html`<${Badge} tone=${tone}>${status}<//>`}</div>
        <p class="muted">${facts.filter(Boolean).join(" · ")}</p>
      </div>
      <div class="buttons">
        ${generates && html`<${ChatButton} name=${name} kind=${loaded ? "primary" : ""} />`}
        ${(state.is_admin || !(loaded || unloading)) && html`
          <${Button} kind="small" icon="power" label="${text} ${name}" aria-disabled=${isLoading} onClick=${() => isLoading || isBusy || run(verb)}>${text}<//>`}
        ${can_delete && html`
          <${DeleteButton} name=${name} work=${() => command("delete", name)}>
            ${loaded && "It will be unloaded first. "}${describeDeletion(name, size)}
          <//>`}
      </div>
      ${unloading && html`<${Notice} tone="warning">It will unload once it is idle. It is waiting for ${describeWork(unloading)}.<//>`}
      <${Notice}>${error && html`<div class="row">${error}<${Button} kind="small plain" icon="x" label="Dismiss the error" onClick=${clear} /></div>`}<//>
    </li>`;
}

const describeWork = ({ requests, rows }) =>
  [requests > 0 && counted(requests, "request"), rows > 0 && `${counted(rows, "row")} of a job`].filter(Boolean).join(" and ");

const describeDeletion = (name, size) => `This deletes ${name.includes(":") ? "its file" : "its repository's files"} from the
  Hugging Face cache, which other programs share, and frees ${bytes(size)}. Your chats stay.`;

const DamagedModel = ({ name, files, size, state }) => html`
  <li>
    <div class="about">
      <div class="buttons"><h3>${name}</h3><${Badge} tone="bad">Damaged<//></div>
      <p class="muted">
        Can't read ${files.join(", ")}.
        ${!state.allows_downloads && html` Fetch it again with <code>shoal pull</code>, or delete it with <code>shoal rm</code>.`}
      </p>
    </div>
    ${state.allows_downloads && html`
      <div class="buttons">
        <${Button} kind="small" icon="download" label="Download ${name} again" onClick=${() => commandOrToast("download", name)}>Download again<//>
        <${DeleteButton} name=${name} work=${() => command("delete", name)}>${describeDeletion(name, size)}<//>
      </div>`}
  </li>`;

const UnfinishedDownload = ({ name, size, onLookUp }) => html`
  <li>
    <div class="about">
      <div class="buttons"><h3>${name}</h3><${Badge}>Unfinished<//></div>
      <p class="muted">${bytes(size)} so far · downloading it again resumes from there</p>
    </div>
    <div class="buttons">
      <${Button} kind="small" icon="search" label="Look up ${name}" onClick=${() => onLookUp(name)}>Look up<//>
      <${DeleteButton} name="the unfinished ${name}" work=${() => command("delete-unfinished", name)}>
        This frees ${bytes(size)}. The repository's complete models stay.
      <//>
    </div>
  </li>`;

function DeleteButton({ name, work, children }) {
  const [isOpen, setOpen] = useState(false);
  const { run, clear, error, isBusy } = useAction(async () => {
    await work();
    setOpen(false);
    toast(`Deleted ${name}.`);
    document.querySelector("#models-view .page").focus({ preventScroll: true }); // the model's row, which has the focus, is about to be removed
  });
  useEffect(clear, [isOpen]);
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

// Looking up a repository on the hub. The server reads the headers of its models to tell their sizes and whether they fit.

/** The model id in `text`, which is either an id or the URL of a repository's page or file. */
function parseModelId(text) {
  const [, path] = text.trim().match(/^(?:https?:\/\/)?(?:www\.)?(?:huggingface|hf)\.co\/([^?#]+)/i) ?? [];
  if (!path) return text.trim();
  const [owner, name, ...rest] = path.split("/");
  const [, file] = rest.at(-1)?.match(/^(.+?)(?:-\d{5}-of-\d{5})?\.gguf$/) ?? [];
  return [owner, name].filter(Boolean).join("/") + (file ? `:${file}` : "");
}

function useLookUp() {
  const [text, setText] = useState("");
  const [found, setFound] = useState(); // {id, models}, where a model has only its name until its headers are read
  const [input, request] = [useRef(), useRef()];
  const action = useAction(async (id) => {
    request.current?.abort();
    const { signal } = (request.current = new AbortController());
    let models = [];
    setFound({ id, models });
    try {
      for await (const event of readEvents(await call("dashboard/models/look-up", { json: { name: id }, signal }))) {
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

function LookUp({ text, found, input, error, type, show, close, state, overview }) {
  function submit(event) {
    event.preventDefault();
    show(parseModelId(text));
  }
  return html`
    <label for="repository-id" class="muted">Any Hugging Face repository, by name or address</label>
    <form class="row" onSubmit=${submit}>
      <input id="repository-id" ref=${input} placeholder="OWNER/NAME"
        value=${text} onInput=${({ target }) => type(target.value)} required pattern=".*\\S.*" autocapitalize="off" spellcheck=${false} />
      <${Button} type="submit" icon="search">Look up<//>
    </form>
    <${Notice}>${error}<//>
    ${found && html`<${Repository} ...${found} onClose=${close} state=${state} overview=${overview} />`}`;
}

function Repository({ id, models, onClose, state, overview }) {
  const [first, readCount] = [models.find((each) => each.family), models.filter((each) => each.file).length];
  const facts = first ? [first.family, first.parameters, `context of ${number(first.context)}`, first.abilities.join(", ")] : [];
  const progress = !models.length ? "Asking the hub…" : readCount < models.length && `Read ${readCount} of ${models.length} headers…`;
  // The rows are sorted only after every header is read, so that they move just once.
  const rows = progress ? models : models.toSorted((a, b) => (a.size ?? Infinity) - (b.size ?? Infinity));
  return html`
    <div class="card" id="repository">
      <div class="row">
        <div><h3>${id}</h3><p class="muted" role="status">${[...facts, progress].filter(Boolean).join(" · ")}</p></div>
        <${Button} kind="small plain" icon="x" label="Close ${id}" onClick=${onClose} />
      </div>
      <ul class="rows">
        ${rows.map(({ name, file, refusal, size, memory, fits }) => html`
          <li key=${name}>
            <div class="about">
              <strong>${name.split(":")[1] ?? "Safetensors"}</strong>
              <p class="muted">${refusal ?? (file ? `${bytes(size)} · needs ${bytes(memory)} of memory` : "Reading…")}</p>
            </div>
            ${refusal ? html`<${Badge} tone="bad">Can't run<//>` : file && html`
              <div class="buttons">
                <${HubModelBadge} ...${{ name, file, fits, state, overview }} isEstimate=${overview.room.nodes > 0} />
                <${HubModelButton} ...${{ name, file, fits, state, overview }} />
              </div>`}
          </li>`)}
      </ul>
    </div>`;
}

// A few suggested models to start with.

const Suggestions = ({ state, overview, onLookUp }) => html`
  <ul id="suggestions" aria-label="Suggested models">
    ${overview.suggestions.map(({ name, title, summary, size, memory, file, fits }) => {
      const model = { name, file, fits, state, overview };
      const [repository, tag] = name.split(":");
      return html`
        <li key=${name} class="card stack tight">
          <div class="row"><h3>${title}</h3><${HubModelBadge} ...${model} isEstimate /></div>
          <p>${summary}</p>
          <p class="muted">${bytes(size)} to download<br />About ${bytes(memory)} of memory</p>
          <p class="muted id">${state.allows_downloads ? name : html`<code>shoal pull ${name}</code>`}</p>
          <div class="buttons">
            <${HubModelButton} ...${model} />
            ${state.allows_downloads && html`
              <${Button} kind="small plain" label="${tag ? "Other files" : "Details"} of ${title}" onClick=${() => onLookUp(repository)}>
                ${tag ? "Other files" : "Details"}
              <//>`}
          </div>
        </li>`;
    })}
  </ul>`;
