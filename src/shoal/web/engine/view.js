// The engine view: plots of a model's last minute, and a timeline for each request.

import { Button, Empty, Notice, Page } from "../shared/components.js";
import { duration, figure, number, percent } from "../shared/format.js";
import { link } from "../shared/route.js";
import { html, useState } from "../shared/ui.js";
import { Plot } from "./plot.js";
import { ratio, record, SECONDS, samplesOf } from "./samples.js";
import { Timelines } from "./timelines.js";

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
