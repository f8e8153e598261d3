// The engine view: plots of the last minute, and a lane for each request.

import { $, make, number, offer, show, stretch } from "./dom.js";

const SECONDS = 60;
const samples = new Map(); // by model

export function update({ models, now }) {
  for (const model of models) {
    const own = (samples.get(model.name) ?? []).filter((each) => now - SECONDS <= each.now && each.now < now);
    const last = own.at(-1);
    const speed = last ? Math.max(0, (model.generated_tokens - last.generated_tokens) / (now - last.now)) : 0;
    samples.set(model.name, [...own, { ...model, requests: null, now, speed }]);
  }
  offer($("#watched"), models.map((model) => model.name));
  const model = models.find((each) => each.name === $("#watched").value);
  $("#watched").hidden = !model;
  const plot = (title, key, unit, most) => figure(title, unit, most, samples.get(model.name).map((each) => [now - each.now, each[key]]));
  show($("#plots"), model ? [
    plot("Throughput", "speed", "tokens/s"),
    plot("Batch size", "running", `of ${number(model.parallel)}`, model.parallel),
    plot("Queue", "waiting", "waiting"),
    plot("KV in use", "kv_used", `of ${number(model.kv_tokens)} tokens`),
  ] : make("p.empty", {}, "No model is loaded."));
  lanes(model?.requests ?? [], now);
}

/** `points` are [seconds ago, value]. */
function figure(title, unit, least, points) {
  const peak = Math.max(...points.map(([, value]) => value));
  const top = Math.max(peak, least ?? 1);
  const line = points.map(([age, value]) => `${(SECONDS - age).toFixed(2)},${(1 - value / top).toFixed(3)}`).join(" ");
  return make(
    "figure.plot.card", {},
    make("figcaption", {}, title, make("strong", {}, number(points.at(-1)[1]), " ", make("span.quiet", {}, unit))),
    make(
      "svg", { viewBox: `0 0 ${SECONDS} 1`, preserveAspectRatio: "none", "aria-hidden": "true" },
      make("polygon", { points: `${SECONDS - points[0][0]},1 ${line} ${SECONDS},1` }),
      make("polyline", { points: line }),
    ),
    make("div.row.quiet", {}, make("span", {}, `last ${SECONDS} s`), make("span", {}, `peak ${number(peak)}`)),
  );
}

function lanes(requests, now) {
  const recent = requests.filter((each) => !each.ended || now - each.ended < SECONDS);
  const span = Math.min(SECONDS, Math.max(5, ...recent.map((each) => now - each.submitted)));
  const share = (time) => Math.max(0, 1 - (now - time) / span);
  const lane = (each) => {
    const starts = [["wait", each.submitted], ["prefill", each.began], ["decode", each.first_token]].filter(([, time]) => time);
    const ends = [...starts.slice(1).map(([, time]) => time), each.ended || now];
    const told = starts.map(([kind, time], index) => `${kind} ${(ends[index] - time).toFixed(2)} s`).join(", ");
    const outcome = each.outcome === "done" ? "" : each.outcome;
    return make(
      "div.lane.quiet", { title: told },
      make("span", {}, `#${each.number} · ${number(each.prompt_tokens)} → ${number(each.generated_tokens)} ${outcome}`),
      make("div.track", { role: "img", "aria-label": told }, starts.map(([kind, time], index) => ends[index] > now - span && stretch(kind, share(time), share(ends[index])))),
    );
  };
  const axis = make("div.lane.quiet", {}, make("span", {}, "tokens in → out"), make("div.row", {}, make("span", {}, `${number(span)} s ago`), "now"));
  show($("#lanes"), recent.length ? [axis, recent.reverse().map(lane)] : make("p.empty", {}, "No request in the last minute."));
}
