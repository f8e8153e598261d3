// The cluster view: a drawing of the nodes, why each model is split as it is, and each node's and link's figures.

import { Badge, Icon, Notice, Page, Progress, Table } from "../shared/components.js";
import { bytes, counted, decimal, duration, percent } from "../shared/format.js";
import { html, useState } from "../shared/ui.js";

const GONE_SECONDS = 60; // a node that has left is drawn for this long
const seen = new Map(); // by id: the node, and when it was first and last seen

/** The live nodes, plus those that left recently and haven't rejoined. Each gets a `label`, numbered if nodes share an address. */
function withDeparted({ nodes, now }) {
  for (const node of nodes) seen.set(node.id, { first: now, ...seen.get(node.id), node, last: now });
  for (const [id, { node, last }] of seen) {
    const isBack = nodes.some((each) => each.address === node.address && seen.get(each.id).first > last);
    if (last > now || now - last > GONE_SECONDS || isBack) seen.delete(id);
  }
  const all = [...seen.values()].map(({ node, last }) => (last < now ? { ...node, activity: "gone", stages: [] } : node));
  return all.map((node) => {
    const sharing = all.filter((each) => each.address === node.address);
    return { ...node, label: sharing.length > 1 ? `${node.address} #${sharing.indexOf(node) + 1}` : node.address };
  });
}

export function Cluster({ state, isActive }) {
  const [chosen, choose] = useState();
  const nodes = withDeparted(state);
  if (!isActive) return null;
  const { links, placements } = state;
  const models = [...new Set(nodes.flatMap((node) => node.stages.map((stage) => stage.model)))];
  const model = models.includes(chosen) ? chosen : models[0];
  const label = (id) => nodes.find((node) => node.id === id)?.label ?? id;
  const chooser = model && html`
    <select aria-label="Model to draw" value=${model} onChange=${({ target }) => choose(target.value)}>
      ${models.map((name) => html`<option key=${name} value=${name}>${name}</option>`)}
    </select>`;
  return html`
    <${Page} title="Cluster" actions=${chooser}>
      ${state.models.map(({ name, outage }) => html`<${Notice} key=${name}>${outage}<//>`)}
      <section class="card">
        <div class="row wrap">
          <h2 id="node-count">${counted(state.nodes.length, "node")}</h2>
          ${model && html`<span class="muted">A ring shows a node's share of the model.</span>`}
        </div>
        <${Drawing} links=${links} nodes=${nodes.map((node) => ({ ...node, stages: node.stages.filter((stage) => stage.model === model) }))} />
        ${state.nodes[0]?.id === "local" && html`
          <${Notice} tone="accent">To add machines, start the server with <code>--cluster</code> and run <code>shoal join</code> on each.<//>`}
      </section>
      <div class="grid">${nodes.map((node) => html`<${NodeCard} key=${node.id} node=${node} />`)}</div>
      ${placements.filter((each) => each.model === model).map((placement) => html`<${Placement} ...${placement} label=${label} />`)}
      ${links.length > 0 && html`
        <section class="card stack tight">
          <h2>Links</h2>
          <${Table} label="Links" columns=${["Between", "Delay, one way", "Bandwidth"]} numeric=${[1, 2]}
            rows=${links.map(({ nodes, delay, bandwidth }) =>
              [nodes.map(label).join(" and "), ...(delay === null ? ["no route", ""] : [duration(delay), linkSpeed(bandwidth)])])} />
        </section>`}
    <//>`;
}

const Placement = ({ split, reason, load, predictions, label }) => html`
  <section class="card stack tight" id="placement">
    <div class="row"><h2>Split</h2><${Badge} tone="accent">${split}<//></div>
    <p>${reason}</p>
    ${predictions.length > 0 && html`
      <${Table} label="Predicted speeds" columns=${["Predicted tokens/s", "Nodes", "One request", `${load} at once`]} numeric=${[2, 3]}
        rows=${predictions.map((each) => [each.split, each.nodes.map(label).join(", "), decimal(each.one_request), decimal(each.under_load)])} />`}
  </section>`;

const MAX_LABELLED_LINKS = 6;

const TONES = { computing: "good", fetching: "warning", loading: "warning", gone: "bad" }; // by activity

const linkSpeed = (bandwidth) => (bandwidth >= 125e6 ? `${decimal(bandwidth / 125e6)} Gbit/s` : `${decimal(bandwidth / 125e3)} Mbit/s`);

const shareOf = ({ layers: [start, stop], model_layers, share }) => (share * (stop - start)) / model_layers;

/** A node's position, in percent of the drawing's size. The head is on the left of two nodes, and at the top of three or more. */
function position(index, count) {
  if (count === 1) return { x: 50, y: 44 };
  const angle = 2 * Math.PI * (index / count - (count === 2 ? 0.5 : 0.25));
  return { x: 50 + 34 * Math.cos(angle), y: (count === 3 ? 52 : 46) + 32 * Math.sin(angle) };
}

/**
 * Whether the stages of two nodes exchange data in a step. That holds for neighbours in a pipeline, for its last and first
 * stages, and for any two ranks of a tensor group.
 */
function exchangeData(stages, otherStages) {
  const follows = (a, b) => a.layers[1] % a.model_layers === b.layers[0];
  return stages.some((a) => otherStages.some((b) => a.chain === b.chain && (follows(a, b) || follows(b, a))));
}

/** Draws the nodes in a circle, with the links between them. Each node's `stages` must be only those of the model to draw. */
function Drawing({ nodes, links }) {
  const placed = new Map(nodes.map((node, index) => [node.id, { ...node, ...position(index, nodes.length) }]));
  const lines = links.filter((link) => link.nodes.every((id) => placed.has(id))).map((link) => {
    const [a, b] = link.nodes.map((id) => placed.get(id));
    return { ...link, a, b, kind: link.delay === null ? "broken" : exchangeData(a.stages, b.stages) ? "used" : "" };
  });
  const styleAt = ({ x, y }) => ({ left: `${x}%`, top: `${y}%` });
  function labelPosition(a, b) {
    // The diagonals of four nodes cross at their midpoints, where their labels would overlap.
    const part = nodes.length === 4 && Math.abs(a.x + b.x - 100) < 1 ? 0.36 : 0.5;
    return { x: a.x + (b.x - a.x) * part, y: a.y + (b.y - a.y) * part };
  }
  return html`
    <div id="drawing" class=${nodes.length > 2 ? "tall" : ""} aria-hidden="true">
      <svg>${lines.map(({ a, b, kind }) => html`<line class=${kind} x1="${a.x}%" y1="${a.y}%" x2="${b.x}%" y2="${b.y}%" />`)}</svg>
      ${lines.length <= MAX_LABELLED_LINKS && lines.map(({ a, b, delay, bandwidth }) => html`
        <span class="link" style=${styleAt(labelPosition(a, b))}>${delay === null ? "no route" : html`${duration(delay)}<br />${linkSpeed(bandwidth)}`}</span>`)}
      ${[...placed.values()].map((node) => html`<${Dial} key=${node.id} node=${node} style=${styleAt(node)} />`)}
    </div>`;
}

/** A node in the drawing. Its ring is filled to its share of the model. */
function Dial({ node, style }) {
  const share = Math.min(1, node.stages.reduce((sum, stage) => sum + shareOf(stage), 0));
  return html`
    <div class="dial ${TONES[node.activity] ?? "accent"} ${node.activity}" style=${style}>
      <svg viewBox="0 0 40 40">
        <circle cx="20" cy="20" r="17" pathLength="100" />
        ${share > 0 && html`<circle class="share" cx="20" cy="20" r="17" pathLength="100" stroke-dasharray="${100 * share} 100" />`}
      </svg>
      <strong>${share ? percent(share) : html`<${Icon} name=${node.activity === "gone" ? "unplug" : "server"} />`}</strong>
      <span>${node.label}</span>
    </div>`;
}

/** A node's memory, and its part of each model. */
function NodeCard({ node }) {
  const runtime = node.backend === "cpu" ? "cpu" : `${node.backend} on ${node.device}`;
  return html`
    <section class="node card stack tight">
      <div class="row"><h2>${node.label}</h2><${Badge} tone=${TONES[node.activity]}>${node.activity}<//></div>
      <p class="muted">${node.name}${node.is_head && " (head)"} · ${runtime} · ${counted(node.threads, "thread")}</p>
      ${node.activity !== "gone" && html`
        <div class="row"><span>Memory</span><span class="muted">${bytes(node.memory_used)} of ${bytes(node.memory)}</span></div>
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
        <p class="muted">Weights ${bytes(download_done)} of ${bytes(download_total)}</p>
        <${Progress} label="Weights" done=${download_done} total=${download_total} />`}
      ${steps > 0 && html`<p class="muted">${counted(steps, "step")} · the latest took ${duration(step_seconds)}</p>`}
    </div>`;
}
