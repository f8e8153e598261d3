// The engine view: plots of the last minute, and a timeline for each request.

import { $, make, number, setOptions, show, segment } from "./dom.js";

const SECONDS = 60;
const samples = new Map(); // by model

export function update({ models, now }) {
  for (const model of models) {
    const kept = (samples.get(model.name) ?? []).filter((each) => now - SECONDS <= each.now && each.now < now);
    const last = kept.at(-1);
    const speed = last ? Math.max(0, (model.generated_tokens - last.generated_tokens) / (now - last.now)) : 0;
    samples.set(model.name, [...kept, { ...model, requests: null, now, speed }]);
  }
  setOptions($("#watched"), models.map((model) => model.name));
  const model = models.find((each) => each.name === $("#watched").value);
  $("#watched").hidden = !model;
  const plot = (title, key, unit, axisMax) => figure(title, unit, axisMax, samples.get(model.name).map((each) => [now - each.now, each[key]]));
  show($("#plots"), model ? [
    plot("Throughput", "speed", "tokens/s"),
    plot("Batch size", "running", `of ${number(model.parallel)}`, model.parallel),
    plot("Queue", "waiting", "waiting"),
    plot("KV in use", "kv_used", `of ${number(model.kv_tokens)} tokens`),
  ] : make("p.empty", {}, "No model is loaded."));
  timelines(model?.requests ?? [], now);
}

/** `points` are [seconds ago, value]. The axis grows beyond `axisMax` if a value does. */
function figure(title, unit, axisMax, points) {
  const peak = Math.max(...points.map(([, value]) => value));
  const top = Math.max(peak, axisMax ?? 1);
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

function timelines(requests, now) {
  const recent = requests.filter((each) => !each.ended || now - each.ended < SECONDS);
  const span = Math.min(SECONDS, Math.max(5, ...recent.map((each) => now - each.submitted)));
  const fraction = (time) => Math.max(0, 1 - (now - time) / span);
  const timeline = (each) => {
    const starts = [["wait", each.submitted], ["prefill", each.began], ["decode", each.first_token]].filter(([, time]) => time);
    const ends = [...starts.slice(1).map(([, time]) => time), each.ended || now];
    const summary = starts.map(([kind, time], index) => `${kind} ${(ends[index] - time).toFixed(2)} s`).join(", ");
    const outcome = each.outcome === "done" ? "" : each.outcome;
    return make(
      "div.timeline.quiet", { title: summary },
      make("span", {}, `#${each.number} · ${number(each.prompt_tokens)} → ${number(each.generated_tokens)} ${outcome}`),
      make("div.track", { role: "img", "aria-label": summary }, starts.map(([kind, time], index) => ends[index] > now - span && segment(kind, fraction(time), fraction(ends[index])))),
    );
  };
  const axis = make("div.timeline.quiet", {}, make("span", {}, "tokens in → out"), make("div.row", {}, make("span", {}, `${number(span)} s ago`), "now"));
  show($("#timelines"), recent.length ? [axis, recent.reverse().map(timeline)] : make("p.empty", {}, "No request in the last minute."));
}
