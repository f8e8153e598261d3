import { Badge, Progress } from "../shared/components.js";
import { bytes, counted, duration, percent } from "../shared/format.js";
import { html } from "../shared/ui.js";
import { TONES } from "./drawing.js";

/** A machine's card: its memory, and its part of each model. */
export function Node({ node }) {
  const runtime = node.backend === "cpu" ? "cpu" : `${node.backend} on ${node.device}`;
  return html`
    <section class="node card stack tight">
      <div class="row"><h2>${node.label}</h2><${Badge} tone=${TONES[node.activity]}>${node.activity}<//></div>
      <p class="quiet">${node.name}${node.is_head && " (head)"} · ${runtime} · ${counted(node.threads, "thread")}</p>
      ${node.activity !== "gone" && html`
        <div class="row"><span>Memory</span><span class="quiet">${bytes(node.memory_used)} of ${bytes(node.memory)}</span></div>
        <${Progress} label="Memory" done=${node.memory_used} total=${node.memory} />`}
      ${node.stages.map((stage) => html`<${Stage} key=${stage.chain} ...${stage} />`)}
    </section>`;
}

function Stage({ model, layers: [start, stop], model_layers, rank, share, activity, download_done, download_total, steps, step_seconds }) {
  const extent = { marginLeft: percent(start / model_layers), width: percent((stop - start) / model_layers), height: percent(share) };
  return html`
    <div class="stage stack tight">
      <h3>${model}</h3>
      <p>${rank === null ? "Layers" : `${percent(share)} of layers`} ${start}–${stop - 1} of ${model_layers}</p>
      <div class="layers"><div style=${extent} /></div>
      ${activity === "fetching" && html`
        <p class="quiet">Weights ${bytes(download_done)} of ${bytes(download_total)}</p>
        <${Progress} label="Weights" done=${download_done} total=${download_total} />`}
      ${steps > 0 && html`<p class="quiet">${counted(steps, "step")} · the latest took ${duration(step_seconds)}</p>`}
    </div>`;
}
