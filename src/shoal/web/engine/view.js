// The engine view: plots of a model's last minute, and a timeline for each request.

import { Button, Empty, Notice, Page } from "../shared/components.js";
import { duration, figure, number, percent } from "../shared/format.js";
import { html, link, useLayoutEffect, useRef, useState } from "../shared/ui.js";
import uPlot from "../vendor/uplot.js";

const level = (key) => (_, sample) => sample[key];

// `read` gives the value between two samples. The headline is its latest, or with `overMinute` that of the whole minute.
const measures = (model) => [
  { title: "Decode", read: ratio("generated_tokens", "now"), show: figure, unit: "tokens/s" },
  { title: "Prefill", read: ratio("prefilled_tokens", "now"), show: figure, unit: "tokens/s", tone: "warm" },
  { title: "Batch", read: level("running"), show: number, unit: `of ${number(model.parallel)}`, top: model.parallel },
  { title: "Queue", read: level("waiting"), show: number, unit: "waiting" },
  { title: "First token", read: ratio("first_token_seconds", "first_tokens"), show: duration, unit: "on average", tone: "warm", overMinute: true },
  { title: "Cache hits", read: ratio("cached_tokens", "prompt_tokens"), show: percent, unit: "of prompt tokens", top: 1, tone: "good", overMinute: true },
  { title: "Drafts", read: ratio("accepted_drafts", "drafted_tokens"), show: percent, unit: "accepted", top: 1, tone: "good", overMinute: true },
  { title: "KV in use", read: level("kv_used"), show: number, unit: `of ${number(model.kv_tokens)}` },
];

export function Engine({ state, isActive }) {
  const [watched, watch] = useState();
  record(state);
  if (!isActive) return null;
  const { models, now } = state;
  const model = models.find((each) => each.name === watched) ?? models[0];
  if (!model) {
    return html`
      <${Page} title="Engine">
        <${Empty} icon="activity" title="No model is loaded">
          <p>Once one is, this page shows its speed, its queue, its cache and each request as it runs.</p>
          <${Button} kind="primary" href=${link("models")}>Choose a model<//>
        <//>
      <//>`;
  }
  const chooser = html`
    <select aria-label="Model to watch" value=${model.name} onChange=${({ target }) => watch(target.value)}>
      ${models.map(({ name }) => html`<option key=${name} value=${name}>${name}</option>`)}
    </select>`;
  return html`
    <${Page} title="Engine" actions=${chooser}>
      <${Notice}>${model.outage}<//>
      <div id="plots">${measures(model).map((measure) => html`<${Measure} ...${measure} samples=${samplesOf(model.name)} now=${now} />`)}</div>
      <${Timelines} requests=${model.requests} now=${now} />
    <//>`;
}

function Measure({ title, read, show, unit, top = 0, tone = "accent", overMinute, samples, now }) {
  const values = samples.map((sample, index) => read(samples[index - 1] ?? sample, sample));
  const headline = overMinute ? read(samples[0], samples.at(-1)) : values.at(-1);
  const peak = Math.max(0, ...values);
  return html`
    <figure class="plot card">
      <figcaption>
        <span class="quiet">${title}</span>
        <strong>${headline === null ? "–" : show(headline)} <span class="quiet">${headline === null && overMinute ? "none lately" : unit}</span></strong>
      </figcaption>
      <div class=${tone}><${Plot} ages=${samples.map((sample) => now - sample.now)} values=${values} top=${Math.max(peak, top) || 1} /></div>
      <div class="row quiet"><span>${SECONDS} s</span>${peak > 0 && html`<span>peak ${show(peak)}</span>`}</div>
    </figure>`;
}

// The last minute of each model's counters, from which the plots take their rates.

const SECONDS = 60;

const samples = new Map(); // by model, oldest first

/** Adds the server's latest state, once. A model that has loaded again, here or on a new server, starts afresh. */
function record({ models, now }) {
  for (const name of samples.keys()) if (!models.some((model) => model.name === name)) samples.delete(name);
  for (const { requests, ...model } of models) {
    const kept = (samples.get(model.name) ?? []).filter((each) => each.loaded_at === model.loaded_at && now - each.now < SECONDS + 2);
    if (!kept.length || now > kept.at(-1).now) samples.set(model.name, [...kept, { ...model, now }]);
  }
}

const samplesOf = (name) => samples.get(name);

/** How much one counter grew for each unit of another between two samples, or null if that other stood still. */
const ratio = (top, bottom) => (from, to) => (to[bottom] > from[bottom] ? (to[top] - from[top]) / (to[bottom] - from[bottom]) : null);

const HEIGHT = 76;

/** An area plot of `values` at `ages`, which are seconds before now. Its colours are the element's own. */
function Plot({ ages, values, top }) {
  const [element, plot] = [useRef(), useRef()];
  useLayoutEffect(() => {
    const style = getComputedStyle(element.current);
    const points = { show: ({ data }) => data[1].filter(Number.isFinite).length === 1, fill: () => style.color }; // too few for a line
    const line = { width: 2, spanGaps: true, stroke: () => style.color, fill: () => style.outlineColor, points };
    const options = { width: element.current.clientWidth, height: HEIGHT, padding: [2, 0, 2, 0], series: [{}, line] };
    const hidden = { show: false };
    const scales = { x: { time: false, range: [-SECONDS, 0] }, y: { auto: false } };
    plot.current = new uPlot({ ...options, scales, axes: [hidden, hidden], legend: hidden, cursor: hidden }, [[], []], element.current);
    const observer = new ResizeObserver(([{ contentRect }]) => plot.current.setSize({ width: contentRect.width, height: HEIGHT }));
    observer.observe(element.current);
    return () => (observer.disconnect(), plot.current.destroy());
  }, []);
  useLayoutEffect(() => {
    plot.current.batch(() => {
      plot.current.setData([ages.map((age) => -age), values]);
      plot.current.setScale("y", { min: 0, max: top });
    });
  });
  return html`<div class="canvas" ref=${element} aria-hidden="true" />`;
}

// A bar for each request of the last minute, divided into its wait, its prefill and its decode.

const PHASES = { wait: "submitted", prefill: "began", decode: "first_token" }; // and the time at which each starts

function Timelines({ requests, now }) {
  const recent = requests.filter((each) => !each.ended || now - each.ended < SECONDS).reverse();
  const span = Math.min(SECONDS, Math.max(5, ...recent.map((each) => now - each.submitted)));
  return html`
    <section class="card stack tight" id="timelines">
      <div class="row wrap">
        <h2>Requests</h2>
        <span class="legend quiet">${Object.keys(PHASES).map((phase) => html`<span><i class=${phase} />${phase}</span>`)}</span>
      </div>
      ${recent.length ? html`
        <div class="quiet">
          <div class="timeline"><span>tokens in → out</span><div class="row"><span>${number(span)} s ago</span>now</div></div>
          ${recent.map((request) => html`<${Timeline} key=${request.number} request=${request} now=${now} span=${span} />`)}
        </div>` : html`<p class="quiet">No request in the last minute. Each will show here as it waits, reads its prompt and answers.</p>`}
    </section>`;
}

function Timeline({ request, now, span }) {
  const starts = Object.entries(PHASES).map(([phase, key]) => [phase, request[key]]).filter(([, time]) => time);
  const phases = starts.map(([phase, from], index) => ({ phase, from, to: starts[index + 1]?.[1] ?? (request.ended || now) }));
  const summary = phases.map(({ phase, from, to }) => `${phase} ${duration(to - from)}`).join(", ");
  const place = (time) => 100 * Math.max(0, 1 - (now - time) / span);
  return html`
    <div class="timeline" title=${summary}>
      <span>#${request.number} · ${number(request.prompt_tokens)} → ${number(request.generated_tokens)} ${request.outcome !== "done" && request.outcome}</span>
      <div class="track" role="img" aria-label=${summary}>
        ${phases.filter(({ to }) => to > now - span).map(({ phase, from, to }) =>
          html`<i class=${phase} style=${{ left: `${place(from)}%`, width: `${place(to) - place(from)}%` }} />`)}
      </div>
    </div>`;
}
