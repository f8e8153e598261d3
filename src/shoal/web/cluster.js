// The cluster view: each replica of a model as a chain of nodes.

import { $, bytes, counted, make, number, progress, show, segment } from "./dom.js";

const GONE_SECONDS = 60; // for which a node that has left is still drawn
const seen = new Map(); // by address

export function update({ nodes, downloads, now }) {
  for (const node of nodes) seen.set(node.address, { node, now });
  const gone = [...seen.values()].filter((each) => each.now < now && now - each.now < GONE_SECONDS);
  const stages = nodes.flatMap((node) => node.stages.map((stage) => ({ node, stage })));
  stages.sort((a, b) => a.stage.chain - b.stage.chain || a.stage.layers[0] - b.stage.layers[0] || a.stage.rank - b.stage.rank);
  const chains = [...Map.groupBy(stages, ({ stage }) => stage.chain).values()];
  const arrow = (stage) => make("span.arrow", { "aria-hidden": "true" }, isRank(stage) ? "+" : "→");
  $("#node-count").textContent = counted(nodes.length, "node");
  show(
    $("#chains"),
    downloads.map(download),
    chains.map((chain) => group(chain[0].stage.model, chain.map(({ node, stage }, index) => [index > 0 && arrow(stage), box(node, stage)]))),
    group("No model", nodes.filter((node) => !node.stages.length).map((node) => box(node))),
    group("Left", gone.map(({ node }) => make("div.node.card.gone", {}, title(node, "gone"), make("p.quiet", {}, node.name)))),
    nodes[0]?.id === "local" && make("p.quiet", {}, "To add machines, start the server with --cluster and run shoal join on each."),
  );
}

export const download = ({ name, done, total }) =>
  make("div.card", {}, make("p", {}, `Downloading ${name}: ${bytes(done)} of ${bytes(total)}`), progress("Download", done, total));

const isRank = (stage) => Number.isInteger(stage.rank);

const group = (name, boxes) => boxes.length > 0 && make("div", {}, make("h3", {}, name), make("div.chain", {}, boxes));

const title = (node, activity) => make("div.row", {}, make("strong", {}, node.address), make("span.badge", {}, activity));

function box(node, stage) {
  const { activity } = stage ?? node;
  const [first, end] = stage?.layers ?? [];
  return make(
    `div.node.card.${activity}`, {},
    title(node, activity),
    make("p.quiet", {}, `${node.name}${node.is_head ? " (head)" : ""} · ${node.backend === "cpu" ? "cpu" : `${node.backend} on ${node.device}`} · ${counted(node.threads, "thread")}`),
    stage && [
      make("p", {}, `${isRank(stage) ? `${Math.round(100 * stage.share)}% of layers` : "Layers"} ${first}–${end - 1} of ${stage.model_layers}`),
      make("div.track", {}, segment("decode", first / stage.model_layers, end / stage.model_layers)),
    ],
    make("p", {}, `Memory ${bytes(node.memory_used)} of ${bytes(node.memory)}`),
    make("div.track", {}, segment("prefill", 0, Math.min(1, node.memory_used / node.memory))),
    activity === "fetching" && stage && [
      make("p", {}, `Weights ${bytes(stage.download_done)} of ${bytes(stage.download_total)}`),
      progress("Weights", stage.download_done, stage.download_total),
    ],
    stage?.steps > 0 && make("p.quiet", {}, `${counted(stage.steps, "step")} · the latest took ${number(stage.step_seconds * 1000)} ms`),
  );
}
