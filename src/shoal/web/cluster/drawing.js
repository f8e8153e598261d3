// The nodes on a ring, each with its share of a model, and the links between them.

import { Icon } from "../shared/components.js";
import { duration, figure, percent } from "../shared/format.js";
import { html } from "../shared/ui.js";

const MOST_LABELLED_LINKS = 6;

export const TONES = { computing: "good", fetching: "warm", loading: "warm", gone: "bad" }; // by activity

export const linkSpeed = (bandwidth) => (bandwidth >= 125e6 ? `${figure(bandwidth / 125e6)} Gbit/s` : `${figure(bandwidth / 125e3)} Mbit/s`);

const shareOf = ({ layers: [start, stop], model_layers, share }) => (share * (stop - start)) / model_layers;

/** Percentages of the drawing's width and height. The head is at the left, or with more nodes at the top. */
function position(index, count) {
  if (count === 1) return { x: 50, y: 44 };
  const angle = 2 * Math.PI * (index / count - (count === 2 ? 0.5 : 0.25));
  return { x: 50 + 34 * Math.cos(angle), y: (count === 3 ? 52 : 46) + 32 * Math.sin(angle) };
}

/** Whether a model's steps cross a link: between a pipeline's neighbours, its two ends, or any ranks of a tensor group. */
function carries(one, other) {
  const follows = (a, b) => a.layers[1] % a.model_layers === b.layers[0];
  return one.some((a) => other.some((b) => a.chain === b.chain && (follows(a, b) || follows(b, a))));
}

/** Each node has a `label`, and as its `stages` only those of the model to draw. */
export function Drawing({ nodes, links }) {
  const placed = new Map(nodes.map((node, index) => [node.id, { ...node, ...position(index, nodes.length) }]));
  const lines = links.filter((link) => link.nodes.every((id) => placed.has(id))).map((link) => {
    const [a, b] = link.nodes.map((id) => placed.get(id));
    return { ...link, a, b, kind: link.delay === null ? "broken" : carries(a.stages, b.stages) ? "used" : "" };
  });
  const at = ({ x, y }) => ({ left: `${x}%`, top: `${y}%` });
  // The two diagonals of four nodes cross at their middles.
  const along = (a, b, part = nodes.length === 4 && Math.abs(a.x + b.x - 100) < 1 ? 0.36 : 0.5) => ({ x: a.x + (b.x - a.x) * part, y: a.y + (b.y - a.y) * part });
  return html`
    <div id="drawing" class=${nodes.length > 2 ? "tall" : ""} aria-hidden="true">
      <svg>${lines.map(({ a, b, kind }) => html`<line class=${kind} x1="${a.x}%" y1="${a.y}%" x2="${b.x}%" y2="${b.y}%" />`)}</svg>
      ${lines.length <= MOST_LABELLED_LINKS && lines.map(({ a, b, delay, bandwidth }) => html`
        <span class="link" style=${at(along(a, b))}>${delay === null ? "no route" : html`${duration(delay)}<br />${linkSpeed(bandwidth)}`}</span>`)}
      ${[...placed.values()].map((node) => html`<${Dial} key=${node.id} node=${node} style=${at(node)} />`)}
    </div>`;
}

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
