// The cluster view: a drawing of the nodes, why each model is split as it is, and each node's and link's figures.

import { Badge, Notice, Page, Table } from "../shared/components.js";
import { counted, duration, figure } from "../shared/format.js";
import { html, useState } from "../shared/ui.js";
import { Drawing, linkSpeed } from "./drawing.js";
import { Node } from "./node.js";

const GONE_SECONDS = 60; // for which a node that has left is still drawn
const seen = new Map(); // by id: the node, and when it was first and last seen

/** The live nodes, and those that have just left and not come back. Labels tell apart the nodes of one address. */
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
          ${model && html`<span class="quiet">A ring shows a node's share of the model.</span>`}
        </div>
        <${Drawing} links=${links} nodes=${nodes.map((node) => ({ ...node, stages: node.stages.filter((stage) => stage.model === model) }))} />
        ${state.nodes[0]?.id === "local" && html`
          <${Notice} tone="accent">To add machines, start the server with <code>--cluster</code> and run <code>shoal join</code> on each.<//>`}
      </section>
      <div class="grid">${nodes.map((node) => html`<${Node} key=${node.id} node=${node} />`)}</div>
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
        rows=${predictions.map((each) => [each.split, each.nodes.map(label).join(", "), figure(each.one_request), figure(each.under_load)])} />`}
  </section>`;
