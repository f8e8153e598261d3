// The engine view: a model's totals, plots of its last minute, and a timeline for each request.

import { Button, Empty, Notice, Page } from "../shared/components.js";
import { counted, decimal, duration, number, percent } from "../shared/format.js";
import { html, link, useLayoutEffect, useRef, useState } from "../shared/ui.js";
import uPlot from "../vendor/uplot.js";

/** Makes a `read` for a gauge: its value in the later sample. */
const gauge = (key) => (_, sample) => sample[key];

// `read(from, to)` gives a plot's value for the time between two samples. The headline is the latest value, or with
// `sinceLoad` the value of the model's totals, which are those of /metrics. The vertical axis reaches at least `top`.
const metricsOf = (model) => [
  { title: "Decode", read: ratio("generated_tokens", "now"), format: decimal, unit: "tokens/s" },
  { title: "Prefill", read: ratio("prefilled_tokens", "now"), format: decimal, unit: "tokens/s", tone: "warning" },
  { title: "Batch", read: gauge("running"), format: number, unit: `of ${number(model.parallel)}`, top: model.parallel },
  { title: "Queue", read: gauge("waiting"), format: number, unit: "waiting" },
  { title: "First token", read: ratio("first_token_seconds", "first_tokens"), format: duration, unit: "on average", tone: "warning", sinceLoad: true },
  { title: "Cache hits", read: share("cached_tokens", "prompt_tokens"), format: percent, unit: "of prompt tokens", top: 1, tone: "good", sinceLoad: true },
  { title: "Drafts", read: share("accepted_drafts", "drafted_tokens"), format: percent, unit: "accepted", top: 1, tone: "good", sinceLoad: true },
  { title: "KV in use", read: gauge("kv_used"), format: number, unit: `of ${number(model.kv_tokens)}` },
];

export function Engine({ state, isActive }) {
  const [chosen, choose] = useState();
  const { models, now } = state;
  recordSamples(state);
  const busiest = useBusiest(models);
  if (!isActive) return null;
  const model = models.find((each) => each.name === chosen) ?? busiest;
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
    <select aria-label="Model to watch" value=${model.name} onChange=${({ target }) => choose(target.value)}>
      ${models.map(({ name }) => html`<option key=${name} value=${name}>${name}</option>`)}
    </select>`;
  return html`
    <${Page} title="Engine" actions=${chooser}>
      <${Notice}>${model.outage}<//>
      <p id="totals" class="muted">
        Since it loaded, ${duration(Math.ceil(model.age))} ago: ${counted(model.prompt_tokens, "prompt token")} and ${number(model.generated_tokens)} generated.
        First token, Cache hits and Drafts cover that time too.
      </p>
      <div id="plots">${metricsOf(model).map((metric) => html`<${Metric} ...${metric} samples=${samplesByModel.get(model.name)} now=${now} />`)}</div>
      <${Timelines} requests=${model.requests} now=${now} />
    <//>`;
}

/** The model that has requests now, or else had the latest. One that is shown stays for as long as it is busy. */
function useBusiest(models) {
  const shown = useRef();
  const isBusy = ({ running, waiting }) => running + waiting > 0;
  const lastUse = ({ requests }) => Math.max(0, ...requests.map(({ submitted, ended }) => ended || submitted));
  const busy = models.filter(isBusy);
  const model = busy.find(({ name }) => name === shown.current) ?? busy[0] ?? models.toSorted((a, b) => lastUse(b) - lastUse(a))[0];
  shown.current = model?.name;
  return model;
}

function Metric({ title, read, format, unit, top = 0, tone = "accent", sinceLoad, samples, now }) {
  const values = samples.map((sample, index) => read(samples[index - 1] ?? sample, sample));
  const headline = sinceLoad ? read(atLoad(samples.at(-1)), samples.at(-1)) : values.at(-1);
  const peak = Math.max(0, ...values);
  return html`
    <figure class="plot card">
      <figcaption>
        <span class="muted">${title}</span>
        <strong>${headline === null ? "–" : format(headline)} <span class="muted">${headline === null && sinceLoad ? "none yet" : unit}</span></strong>
      </figcaption>
      <div class=${tone}><${Plot} ages=${samples.map((sample) => now - sample.now)} values=${values} top=${Math.max(peak, top) || 1} /></div>
      <div class="row muted"><span>${HISTORY_SECONDS} s</span>${peak > 0 && html`<span>peak ${format(peak)}</span>`}</div>
    </figure>`;
}

const HISTORY_SECONDS = 60;

const samplesByModel = new Map(); // by model name: its counters at each poll, oldest first

/** The sample that a model would have given as it loaded, when each of its counts was 0. */
const atLoad = (sample) =>
  ({ ...Object.fromEntries(Object.keys(sample).map((key) => [key, 0])), loaded_at: sample.loaded_at, now: sample.now - sample.age });

/**
 * Adds a sample for each model, unless this state was recorded before. A model that was reloaded loses its older samples.
 * One that has just loaded starts from zero, since the requests that loaded it ran before the first poll saw it.
 */
function recordSamples({ models, now }) {
  for (const name of samplesByModel.keys()) if (!models.some((model) => model.name === name)) samplesByModel.delete(name);
  for (const { requests, ...model } of models) {
    const sample = { ...model, now };
    const earlier = (samplesByModel.get(model.name) ?? []).filter((each) => each.loaded_at === model.loaded_at);
    if (earlier.at(-1)?.now >= now) continue;
    const kept = (earlier.length ? earlier : [atLoad(sample)]).filter((each) => now - each.now < HISTORY_SECONDS + 2);
    samplesByModel.set(model.name, [...kept, sample]);
  }
}

/** Makes a `read` that divides one counter's growth by another's. It gives null if the denominator didn't grow. */
const ratio = (numerator, denominator) => (from, to) =>
  (to[denominator] > from[denominator] ? (to[numerator] - from[numerator]) / (to[denominator] - from[denominator]) : null);

/** A `ratio` of a part to its whole. A poll during a step sees its drafts, and only the next poll those that were accepted. */
const share = (part, whole) => (from, to) => {
  const value = ratio(part, whole)(from, to);
  return value && Math.min(value, 1);
};

const PLOT_HEIGHT = 76;

/** An area plot of `values` at `ages`, which are seconds before now. Its colours come from the element's CSS. */
function Plot({ ages, values, top }) {
  const [element, plot] = [useRef(), useRef()];
  useLayoutEffect(() => {
    const style = getComputedStyle(element.current);
    const points = { show: ({ data }) => data[1].filter(Number.isFinite).length === 1, fill: () => style.color }; // a single value is drawn as a point
    const line = { width: 2, spanGaps: true, stroke: () => style.color, fill: () => style.outlineColor, points };
    const options = { width: element.current.clientWidth, height: PLOT_HEIGHT, padding: [2, 0, 2, 0], series: [{}, line] };
    const hidden = { show: false };
    const scales = { x: { time: false, range: [-HISTORY_SECONDS, 0] }, y: { auto: false } };
    plot.current = new uPlot({ ...options, scales, axes: [hidden, hidden], legend: hidden, cursor: hidden }, [[], []], element.current);
    const observer = new ResizeObserver(([{ contentRect }]) => plot.current.setSize({ width: contentRect.width, height: PLOT_HEIGHT }));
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

const PHASES = { wait: "submitted", prefill: "began", decode: "first_token" }; // the request's field with each phase's start time

/** A bar for each request of the last minute, divided into its wait, its prefill and its decode. */
function Timelines({ requests, now }) {
  const recent = requests.filter((each) => !each.ended || now - each.ended < HISTORY_SECONDS).reverse();
  const span = Math.min(HISTORY_SECONDS, Math.max(5, ...recent.map((each) => now - each.submitted)));
  return html`
    <section class="card stack tight" id="timelines">
      <div class="row wrap">
        <h2>Requests</h2>
        <span class="legend muted">${Object.keys(PHASES).map((phase) => html`<span><i class=${phase} />${phase}</span>`)}</span>
      </div>
      ${recent.length ? html`
        <div class="muted">
          <div class="timeline"><span>tokens in → out</span><div class="row"><span>${number(span)} s ago</span>now</div></div>
          ${recent.map((request) => html`<${Timeline} key=${request.number} request=${request} now=${now} span=${span} />`)}
        </div>` : html`<p class="muted">No request in the last minute. Each will show here as it waits, reads its prompt and answers.</p>`}
    </section>`;
}

function Timeline({ request, now, span }) {
  const starts = Object.entries(PHASES).map(([phase, key]) => [phase, request[key]]).filter(([, time]) => time);
  const phases = starts.map(([phase, from], index) => ({ phase, from, to: starts[index + 1]?.[1] ?? (request.ended || now) }));
  const summary = phases.map(({ phase, from, to }) => `${phase} ${duration(to - from)}`).join(", ");
  const percentAt = (time) => 100 * Math.max(0, 1 - (now - time) / span);
  return html`
    <div class="timeline" title=${summary}>
      <span>#${request.number} · ${number(request.prompt_tokens)} → ${number(request.generated_tokens)} ${request.outcome !== "done" && request.outcome} ${request.key_name}</span>
      <div class="track" role="img" aria-label=${summary}>
        ${phases.filter(({ to }) => to > now - span).map(({ phase, from, to }) =>
          html`<i class=${phase} style=${{ left: `${percentAt(from)}%`, width: `${percentAt(to) - percentAt(from)}%` }} />`)}
      </div>
    </div>`;
}
