// The models view: downloads under way, the models on the disk, and where to get more.

import { get } from "../shared/api.js";
import { useAction } from "../shared/actions.js";
import { Notice, Page } from "../shared/components.js";
import { bytes, counted } from "../shared/format.js";
import { html, useEffect, useRef, useState } from "../shared/ui.js";
import { Downloads } from "./downloads.js";
import { LookUp, useLookUp } from "./look-up.js";
import { Stored } from "./stored.js";
import { Suggestions } from "./suggestions.js";

/** /dashboard/models reads files, so it is asked only when the list of models is, or when a download or a node comes or goes. */
function useOverview({ catalog, downloads, nodes }, isActive) {
  const [overview, setOverview] = useState();
  const asked = useRef(0);
  const { run, error } = useAction(async () => {
    const turn = ++asked.current;
    const answer = await get("dashboard/models");
    if (turn === asked.current) setOverview(answer);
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
    <span id="room" class="quiet" title="Idle models are unloaded to make room.">
      ${bytes(room.memory)} of memory for a model on ${room.nodes ? counted(room.nodes, "node") : "this machine"}
    </span>`;
  return html`
    <${Page} title="Models" actions=${memory}>
      <${Notice}>${error}<//>
      <${Downloads} downloads=${state.downloads} />
      ${overview ? html`
        <${Stored} state=${state} overview=${overview} onLookUp=${lookUp.show} />
        <section class="stack" id="get-models">
          <h2>${overview.stored.length ? "Get another model" : "Get your first model"}</h2>
          ${state.allows_downloads ? html`<${LookUp} ...${lookUp} state=${state} overview=${overview} />` : html`
            <${Notice} tone="accent">
              Downloads are off. Start the server with <code>--allow-downloads</code> to download and delete models here,
              or run <code>shoal pull</code> with a model's name on its machine.
            <//>`}
          <${Suggestions} state=${state} overview=${overview} onLookUp=${lookUp.show} />
        </section>` : !error && html`<p class="quiet">Reading the models on the disk…</p>`}
    <//>`;
}
